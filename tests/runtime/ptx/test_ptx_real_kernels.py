"""The benchmark's kernels. With a GPU, the translator's results are held to the card's."""

from functools import partial

import numba
import numpy as np
import pytest
from ptx_kernels import Kernel

from rtkernels.cli.suites.kernels import jobs, loops


def result(name, **settings):
    job = jobs.job(name, shrink=8)
    return job.runner(partial(Kernel(jobs.SOURCE, name), job.blocks, job.threads, **settings))()


@pytest.mark.parametrize("name", jobs.NAMES)
def test_against_a_plain_loop(name):
    expected = jobs.job(name, shrink=8).runner(numba.njit(getattr(loops, name).py_func))()
    for mode in ("fast", "checked"):
        np.testing.assert_allclose(result(name, mode=mode, threads=3), expected, rtol=1e-5, atol=1e-5)


@pytest.mark.gpu
@pytest.mark.parametrize("name", jobs.NAMES)
def test_against_the_card(name):
    """Only the order of atomics, and the card's approximate exponential, may change a bit."""
    tolerance = 1e-5 if name in ("splat", "softmax") else 0
    np.testing.assert_allclose(result(name), result(name, mode="gpu"), rtol=tolerance, atol=tolerance)
