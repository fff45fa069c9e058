import pytest

import rtkernels


@pytest.fixture(autouse=True)
def _poisoned(poisoned_allocations):
    pass


@pytest.fixture(params=["cpu", "emulator", "reference", pytest.param("cuda", marks=pytest.mark.gpu)])
def anywhere(request):
    """As `device`, with the reference backend too."""
    with rtkernels.backend(request.param if request.param in ("emulator", "reference") else "auto"):
        yield "cuda" if request.param == "cuda" else "cpu"
