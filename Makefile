PYTHON ?= python3
BIN := .venv/bin

# The operators' behaviour on every backend, and what releases promised.
quick := tests/conformance tests/released

.PHONY: demo quick test lint

demo: .venv/.installed
	$(BIN)/rtkernels demo

quick: lint
	$(BIN)/pytest -q -n 2 --dist worksteal $(quick)

test: lint .venv/.installed-models
	$(BIN)/pytest -q -n 2 --dist worksteal

lint: .venv/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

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
