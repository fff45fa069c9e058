"""Calls from threads and from forked and spawned workers; prints "ok" if all is well."""

import multiprocessing
from concurrent.futures import ThreadPoolExecutor

import numpy as np

import rtkernels


def work(_=None):
    random = np.random.default_rng(0)
    shapes = (1, 75, 2, 32), (1, 4000, 2, 2, 4, 2), (1, 4000, 2, 2, 4)
    value, locations, weights = (random.random(shape, np.float32) for shape in shapes)
    return rtkernels.ms_deform_attn(value, [(7, 9), (4, 3)], locations, weights).tobytes()


if __name__ == "__main__":
    import torch

    torch.set_num_threads(3)
    expected = work()
    assert torch.get_num_threads() == 3
    assert multiprocessing.get_start_method(allow_none=True) is None
    with ThreadPoolExecutor(4) as threads:
        assert set(threads.map(work, range(40))) == {expected}
    for method in ("fork", "spawn"):
        with multiprocessing.get_context(method).Pool(1) as workers:
            assert workers.apply_async(work).get(120) == expected
    print("ok")
