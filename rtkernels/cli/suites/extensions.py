"""Loading an extension: from an edit to its result, with the cache empty and filled, and one call."""

from __future__ import annotations

import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any
from unittest import mock

import torch

import rtkernels
from rtkernels.tune import rows
from rtkernels.tune.timing import Contest, Timing
from rtkernels.verify import backends

_DECLARED = "void scale(torch::Tensor x, torch::Tensor y);"
_CUDA = """__global__ void scale_kernel(const float* x, float* y, int n) {
  int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i < n) y[i] = x[i] * float(FACTOR);
}
void scale(torch::Tensor x, torch::Tensor y) {
  TORCH_CHECK(x.is_cuda() && y.is_cuda(), "expected CUDA tensors");
  scale_kernel<<<(x.numel() + 63) / 64, 64>>>(x.data_ptr<float>(), y.data_ptr<float>(), x.numel());
}"""
_EDITS = 5
# PointNet++'s operators, as mmcv-lite ships them.
_POINT_FILES = ("ball_query", "group_points", "furthest_point_sample", "three_interpolate")
_LOAD = """
import sys, time, torch
start = time.perf_counter()
from rtkernels.cpp_extension.loading import load_recipe
from rtkernels.cpp_extension.recipe import Recipe
imported, (common, *sources) = time.perf_counter(), sys.argv[1:]
load_recipe(Recipe("points", sources, include_paths=[common, common + "/cuda"], partial=True))
print(imported - start, time.perf_counter() - imported)
"""


def _scaler(load_inline: Callable[..., Any], factor: float, **options: Any) -> Callable[..., None]:
    return load_inline(
        "scaler", _DECLARED, _CUDA.replace("FACTOR", repr(factor)), functions=["scale"], **options
    ).scale


def _edit(load_inline: Callable[..., Any], device: str | None, **options: Any) -> float:
    """Milliseconds, with a constant that no cache has seen. With no device, it is only built."""
    factor, x = 1 + random.SystemRandom().random(), torch.ones(64, device=device)
    start = time.perf_counter()
    scale = _scaler(load_inline, factor, **options)
    if device:
        scale(x, x)
        torch.testing.assert_close(x[0].item(), factor, atol=1e-6, rtol=0)
    return 1e3 * (time.perf_counter() - start)


def _edits(device: str) -> list[Timing]:
    from torch.utils import cpp_extension as theirs

    from rtkernels.cpp_extension import load_inline

    ours = statistics.median([_edit(load_inline, device) for _ in range(1 + _EDITS)][1:])
    timings = [Timing("rtkernels", ours, 1.0)]
    if theirs.CUDA_HOME and theirs.is_ninja_available():
        # The first build also compiles main.cpp, which an edit of the kernel leaves alone.
        architecture = {} if device == "cuda" else {"TORCH_CUDA_ARCH_LIST": "9.0"}
        with tempfile.TemporaryDirectory() as folder, mock.patch.dict(os.environ, architecture):
            edit = partial(
                _edit, theirs.load_inline, None if device == "cpu" else device, build_directory=folder
            )
            try:
                again = [edit(), edit()][1]
                timings.append(Timing("torch, with nvcc", again, again / ours))
            except (RuntimeError, ImportError, OSError) as error:
                timings.append(Timing("torch, with nvcc", problem=f"failed: {str(error).splitlines()[0]}"))
    return timings


def _loads(csrc: Path) -> list[Timing]:
    names = [name for each in _POINT_FILES for name in (f"{each}.cpp", f"cuda/{each}_cuda.cu")] + [
        "cuda/three_nn_cuda.cu"
    ]
    command = [
        sys.executable,
        "-c",
        _LOAD,
        str(csrc / "common"),
        *(str(csrc / "pytorch" / name) for name in names),
    ]
    with tempfile.TemporaryDirectory() as cache:
        paths = [str(Path(rtkernels.__file__).parents[1]), *filter(None, [os.environ.get("PYTHONPATH")])]
        environment = dict(os.environ, NUMBA_CACHE_DIR=cache, PYTHONPATH=os.pathsep.join(paths))
        cold, *warm = (
            [1e3 * float(x) for x in subprocess.check_output(command, env=environment).split()]
            for _ in range(4)
        )
    imported, loaded = map(statistics.median, zip(*warm, strict=True))
    return [
        Timing("empty cache", cold[1]),
        Timing("filled cache", loaded),
        Timing("importing the loader", imported),
    ]


def _calls(device: str) -> Contest:
    from rtkernels.cpp_extension import load_inline

    scale, x, y = _scaler(load_inline, 2.0), torch.ones(64, device=device), torch.empty(64, device=device)
    return Contest({"rtkernels": lambda: scale(x, y) or y, "torch.add": lambda: torch.add(x, x, out=y)})


def contests(device: str) -> rows.Rows:
    if not backends.status("emulator").works:
        return {}
    found: dict[str, Any] = {
        "extension edit": partial(_edits, device),
        "extension call": partial(_calls, device),
    }
    if (
        (mmcv := find_spec("mmcv"))
        and mmcv.origin
        and (csrc := Path(mmcv.origin).parent / "ops" / "csrc").is_dir()
    ):
        found["extension nine files"] = partial(_loads, csrc)
    return found
