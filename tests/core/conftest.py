import math

import pytest
import torch

from rtkernels.torch import memory


@pytest.fixture(autouse=True)
def _poisoned_allocations(monkeypatch):
    """Whatever a kernel leaves unwritten, or reads before writing, shows as NaN."""
    allocate = memory.allocate

    def poisoned(*arguments):
        tensor = allocate(*arguments)
        return tensor.fill_(math.nan) if tensor.is_floating_point() and tensor.numel() < 2**26 else tensor

    monkeypatch.setattr(memory, "allocate", poisoned)


@pytest.fixture
def deterministic():
    # Not torch.use_deterministic_algorithms, which takes seconds to import the compiler.
    torch._C._set_deterministic_algorithms(True)
    yield
    torch._C._set_deterministic_algorithms(False)


@pytest.fixture
def threads():
    """Gives torch.set_num_threads, and puts the count back afterwards."""
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)
