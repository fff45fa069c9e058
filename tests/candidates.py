"""Runs tests with the candidate kernels in place of the default ones."""

import pytest

from rtkernels.ops.tuning import defaults, is_switch
from rtkernels.runtime import emulator, route
from rtkernels.tune.sites import key_for

ALL_ON = {name: True for name in defaults() if is_switch(name)}


def launching(launch):
    return route.choose(variant=key_for(launch))


@pytest.fixture(params=["emulator", pytest.param("cuda", marks=pytest.mark.gpu)])
def backend(request):
    """Import it to replace the usual one."""
    with route.choose("emulator" if request.param == "emulator" else "auto", key_for(ALL_ON)):
        yield request.param


def counts(call, launch):
    """By kernel, forward and backward."""
    with route.choose("emulator", key_for(launch)), emulator.counting() as found:
        call.runner(True)()
    return found
