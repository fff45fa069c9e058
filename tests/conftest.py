import math
import os
import tempfile

import pytest
import torch

import rtkernels
from rtkernels.ops import tuning_file
from rtkernels.torch import memory, private, replay

# Or JAX would take three quarters of a GPU's memory from the other tests.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
# Up to 2.9, torch refuses deterministic matrix products on a GPU without it.
os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
# No test, nor a process that it starts, may see the user's own tuning.
_tuning_folder = tempfile.TemporaryDirectory(prefix="rtkernels-tests-")
os.environ["RTKERNELS_TUNING"] = os.path.join(_tuning_folder.name, "tuning.json")


def pytest_collection_modifyitems(items):
    if os.name != "posix":
        items[:] = [item for item in items if not item.get_closest_marker("posix")]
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


@pytest.fixture
def tuning_path(tmp_path, monkeypatch):
    """For a test that saves a tuning."""
    monkeypatch.setenv("RTKERNELS_TUNING", str(path := tmp_path / "cache" / "tuning.json"))
    tuning_file.forget()
    yield path
    tuning_file.forget()


@pytest.fixture
def poisoned_allocations(monkeypatch):
    """Whatever a kernel leaves unwritten, or reads before writing, shows as NaN."""
    allocate = memory.allocate

    def poisoned(*arguments):
        tensor = allocate(*arguments)
        return tensor.fill_(math.nan) if tensor.is_floating_point() and tensor.numel() < 2**26 else tensor

    monkeypatch.setattr(memory, "allocate", poisoned)
    monkeypatch.setattr(private, "empty_on_cpu", None)


@pytest.fixture
def deterministic():
    # torch.use_deterministic_algorithms does the same, but takes seconds to import the compiler.
    torch.set_deterministic_debug_mode("error")
    yield
    torch.set_deterministic_debug_mode("default")


@pytest.fixture
def threads():
    """Gives torch.set_num_threads, and puts the count back afterwards."""
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)
