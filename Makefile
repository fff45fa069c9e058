PYTHON ?= python3
BIN := .venv/bin
# Where the Pythons of other platforms are set up.
EMULATED ?= .venv-emulated

# The operators' behaviour on every backend, and what releases promised.
quick := tests/conformance tests/released

.PHONY: demo quick test lint docs test-windows test-arm

demo: .venv/.installed
	$(BIN)/rtkernels demo

quick: lint
	$(BIN)/pytest -q -n 2 --dist worksteal $(quick)

test: lint .venv/.installed-models
	$(BIN)/pytest -q -n 2 --dist worksteal

# The tests of tests/portable.txt under Wine or qemu. Wine needs pipes in place of a terminal or file.
test-windows test-arm: test-%: $(EMULATED)/%/python
	bash -o pipefail -c '$< -m pytest -q @tests/portable.txt </dev/null 2>&1 | cat'

$(EMULATED)/%/python:
	$(PYTHON) scripts/emulated_python.py $* $(@D)

lint: .venv/.installed-dev docs
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# A broken link or anchor fails the build. ruff, on the PATH, lays out the signatures.
docs: .venv/.installed-dev
	PATH="$(abspath $(BIN)):$$PATH" mkdocs build

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.installed: pyproject.toml | $(BIN)/python
	$(BIN)/pip install -q -e .
	touch $@

.venv/.installed-dev: pyproject.toml | $(BIN)/python
	$(BIN)/pip install -q -e ".[dev]"
	touch $@ .venv/.installed

# The packages that tests/compat runs. Their own requirements would bring an OpenCV that needs a display,
# so the dev extra lists what they use. mmrotate refuses the newest mmdet, which gets a folder of its own.
.venv/.installed-models: Makefile .venv/.installed-dev
	$(BIN)/pip install -q --no-deps mmcv-lite==2.0.1 mmdet==3.1.0 mmrotate==1.0.0rc1 rf-groundingdino==0.3.0
	$(BIN)/pip install -q --no-deps rfdetr==1.13.0 ultralytics==8.4.190
	$(BIN)/pip install -q --no-deps --upgrade --target .venv/newest-mmdet mmcv-lite==2.1.0 mmdet==3.3.0
	touch $@
