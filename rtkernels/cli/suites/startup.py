"""How long a first call takes in a new process, with the compile cache empty and filled."""

from __future__ import annotations

import os
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

import rtkernels
from rtkernels.tune.timing import Timing

_PROGRAM = """
import sys, time, numba, torch, rtkernels
from rtkernels.verify.records import workload
name, device = sys.argv[1:]
if device != "cpu":
    import cupy
call = workload(name).on(device)
start = time.perf_counter()
call.run().flatten()[0].item()
print(time.perf_counter() - start)
"""


def _first_call(workload: str, device: str) -> list[Timing]:
    with tempfile.TemporaryDirectory() as cache:
        paths = [str(Path(rtkernels.__file__).parents[1]), *filter(None, [os.environ.get("PYTHONPATH")])]
        environment = dict(
            os.environ, NUMBA_CACHE_DIR=cache, CUPY_CACHE_DIR=cache, PYTHONPATH=os.pathsep.join(paths)
        )
        command = [sys.executable, "-c", _PROGRAM, workload, device]
        cold, *warm = (float(subprocess.check_output(command, env=environment)) * 1e3 for _ in range(4))
    return [Timing("empty cache", cold), Timing("filled cache", statistics.median(warm))]


def contests(device: str) -> dict[str, Callable[[], list[Timing]]]:
    return {f"first-call {name}": partial(_first_call, name, device) for name in ("encoder", "roi-nchw")}
