name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  everything:
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: .ci/run

  portable:
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-24.04, ubuntu-24.04-arm, windows-2025, macos-15]
        python: ["3.10", "3.13"]
    runs-on: ${{ matrix.os }}
    timeout-minutes: 30
    defaults:
      run:
        shell: bash
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
      - run: python -m pip install -e ".[onnx]" "pytest>=8.2" scipy shapely torchvision
      - if: runner.os != 'macOS'
        run: python -m pip install -e ".[cuda13,lab]"
      - run: rtkernels check cpu
      - if: runner.os != 'macOS'
        run: python -m pytest -q @tests/portable.txt
      # NVIDIA has no NVRTC for macOS.
      - if: runner.os == 'macOS'
        run: >-
          python -m pytest -q @tests/portable.txt -k "not emulator"
          --deselect tests/runtime/test_nvrtc.py --deselect tests/runtime/ptx --deselect tests/cpp_extension
