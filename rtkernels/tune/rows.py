"""What the benchmark's rows share: their names, and finding the peers that are installed."""

from __future__ import annotations

import importlib
import warnings
from collections.abc import Callable, Mapping
from functools import cache, partial
from typing import Any

import torch

from rtkernels.tune.timing import Contest, Timing
from rtkernels.verify.calls import Call

# By name, how to build each row's inputs and contenders; or to take timings that are no contest.
Rows = Mapping[str, Callable[[], Contest | list[Timing]]]
PASSES = {"forward": False, "forward+backward": True}


def each_pass(
    workloads: Mapping[str, Callable[[], Call]], contest: Callable[[str, Call, bool], Contest], device: str
) -> Rows:
    """`contest` is given a workload's name, its call on the device, and whether to time backward too."""

    def build(name: str, dtype: torch.dtype, training: bool) -> Contest:
        return contest(name, workloads[name]().on(device, dtype), training)

    dtypes = {"": torch.float32} if device == "cpu" else {"": torch.float32, " bfloat16": torch.bfloat16}
    return {
        f"{name}{suffix} {label}": partial(build, name, dtype, training)
        for name in workloads
        for suffix, dtype in dtypes.items()
        for label, training in PASSES.items()
    }


def tolerance(training: bool) -> float:
    """A sample that rounds to the other side of a pixel centre has another slope, so gradients agree less."""
    return 1e-2 if training else 1e-4


@cache
def optional(name: str) -> Any:
    """A module, or None if it is missing or was built for another torch."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return importlib.import_module(name)
    except Exception:
        return None


def compiled_mmcv() -> Any:
    """`mmcv.ops`, unless it is mmcv-lite or runs on our stand-in."""
    return optional("mmcv.ops") if getattr(optional("mmcv._ext"), "__file__", None) else None
