from functools import cache
from pathlib import Path

import pytest

from rtkernels.cpp_extension import load

SOURCES = Path(__file__).parent / "sources"


@cache
def _loaded(name):
    return load(f"fixture_{name}", sorted(SOURCES.glob(f"{name}*.c*")), extra_cflags=["-DWITH_CUDA"])


@pytest.fixture
def old():
    """Written as extensions were for torch 1.0."""
    return _loaded("old")


@pytest.fixture
def host():
    """The C++ library, pybind11, and torch's operators."""
    return _loaded("host")


@pytest.fixture
def modern():
    """TORCH_LIBRARY, autograd, halves, and CUDA's runtime."""
    return _loaded("modern")


@pytest.fixture
def algorithms():
    return _loaded("algorithms")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def place(request):
    return request.param
