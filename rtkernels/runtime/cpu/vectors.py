"""The vector width and register blocking that kernels get on this CPU."""

from __future__ import annotations

import os
import platform
from typing import NamedTuple

import llvmlite.binding
from numba.core import config


class Vectors(NamedTuple):
    name: str
    size: int  # bytes in a vector
    block: int  # vectors of a row that a kernel holds at once: half the registers


KINDS = {
    kind.name: kind for kind in (Vectors("avx512", 64, 16), Vectors("avx2", 32, 8), Vectors("neon", 16, 16))
}
IS_ARM = platform.machine().lower() in ("aarch64", "arm64")


def has_feature(name: str) -> bool:
    """Of the CPU that Numba compiles for, which its own settings can make less than the real one."""
    features = config.CPU_FEATURES
    if features is None:
        features = llvmlite.binding.get_host_cpu_features().flatten() if config.ENABLE_AVX else ""
    return f"+{name}" in features.split(",")


def _choose() -> Vectors:
    """Any kind runs on any CPU, since LLVM splits vectors that are too wide."""
    native = "neon" if IS_ARM else "avx512" if has_feature("avx512vl") else "avx2"
    name = os.environ.get("RTKERNELS_VECTORS") or native
    if name not in KINDS:
        raise ValueError(f"RTKERNELS_VECTORS is {name!r}; expected one of {', '.join(KINDS)}")
    return KINDS[name]


VECTORS = _choose()
