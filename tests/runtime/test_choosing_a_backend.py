import sys

import pytest

import rtkernels
from rtkernels.runtime.cuda import gpu


def test_unknown_backend():
    with pytest.raises(ValueError, match="backend is 'gpu'"):
        rtkernels.backend("gpu")


def test_missing_cupy_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "cupy", None)
    with pytest.raises(RuntimeError, match=r"pip install cupy-cuda1[23]x"):
        gpu.load_cupy.__wrapped__()
