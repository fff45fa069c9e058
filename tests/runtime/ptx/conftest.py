import pytest


@pytest.fixture(params=["fast", "checked", pytest.param("gpu", marks=pytest.mark.gpu)])
def mode(request):
    """With a GPU, the values that judge the translator judge the card too."""
    return request.param


@pytest.fixture(params=["fast", "checked"])
def cpu_mode(request):
    return request.param
