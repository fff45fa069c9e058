"""How long it takes from an edit of a small kernel to its result, in a process that has run one before."""

from __future__ import annotations

import importlib.util
import os
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from rtkernels.tune.timing import Timing

_CUDA = """__global__ void soften(const float* x, float* y, int n) {
  int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i < n) y[i] = x[i] / (EDIT + fabsf(x[i]));
}"""
_WARP = """import warp as wp
@wp.kernel(enable_backward=False)
def soften(x: wp.array(dtype=float), y: wp.array(dtype=float)):
    i = wp.tid()
    y[i] = x[i] / (EDIT + wp.abs(x[i]))
"""
_EDITS = 5


def _with_the_lab(number: float, x: Any) -> Any:
    from rtkernels import lab

    lab.Kernel(_CUDA.replace("EDIT", f"{number}f"))(x, y := np.empty_like(x), x.size)
    return y


def _with_warp(number: float, x: Any) -> Any:
    import warp

    with tempfile.TemporaryDirectory() as folder:  # Warp reads a kernel's source from its file
        (path := Path(folder, "edited.py")).write_text(_WARP.replace("EDIT", str(number)))
        found: Any = importlib.util.spec_from_file_location(f"edited_{os.urandom(4).hex()}", path)
        found.loader.exec_module(module := importlib.util.module_from_spec(found))
        arrays = [warp.array(each, device="cpu") for each in (x, x)]
        warp.launch(module.soften, x.size, arrays, device="cpu")
    return arrays[1].numpy()


def _milliseconds(run: Callable[[float, Any], Any]) -> float:
    """With a constant that no cache has seen."""
    number, x = 1 + np.random.default_rng().random(), np.linspace(-3, 3, 1000, dtype=np.float32)
    start = time.perf_counter()
    found = run(number, x)
    elapsed = time.perf_counter() - start
    np.testing.assert_allclose(found, x / (number + abs(x)), rtol=1e-5)
    return 1e3 * elapsed


def timings(with_warp: bool) -> list[Timing]:
    contenders = {"rtkernels": _with_the_lab} | ({"Warp": _with_warp} if with_warp else {})
    _, *rounds = [{name: _milliseconds(run) for name, run in contenders.items()} for _ in range(1 + _EDITS)]
    medians = {name: statistics.median(each[name] for each in rounds) for name in contenders}
    return [Timing(name, median, median / medians["rtkernels"]) for name, median in medians.items()]
