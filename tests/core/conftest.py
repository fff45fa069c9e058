import math

import pytest
import torch

from rtkernels.torch.bridge import TorchHost


@pytest.fixture(autouse=True)
def _poisoned_allocations(monkeypatch):
    """Whatever a kernel leaves unwritten, or reads before writing, shows as NaN."""
    empty = TorchHost.empty

    def poisoned(*arguments):
        array = empty(*arguments)
        if array.owner.is_floating_point() and array.size < 2**26:
            array.owner.fill_(math.nan)
        return array

    monkeypatch.setattr(TorchHost, "empty", poisoned)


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
