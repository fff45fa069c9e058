import os

import pytest
import torch

import rtkernels
from rtkernels.torch import replay

# Or JAX would take three quarters of a GPU's memory from the other tests.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")


def pytest_collection_modifyitems(items):
    if not torch.cuda.is_available():
        for item in items:
            if item.get_closest_marker("gpu"):
                item.add_marker(pytest.mark.skip(reason="needs a GPU"))


@pytest.fixture(params=["cpu", "emulator", pytest.param("cuda", marks=pytest.mark.gpu)])
def backend(request):
    """Runs the test on each backend."""
    with rtkernels.backend("emulator" if request.param == "emulator" else "auto"):
        yield request.param


@pytest.fixture
def device(backend):
    """Runs the test on each backend, and says where its tensors belong."""
    return "cuda" if backend == "cuda" else "cpu"


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def _no_replays_from_other_tests():
    """They were planned without this test's patches."""
    replay.forget()
