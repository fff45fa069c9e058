"""Strided, converting copies for hosts whose framework has none that we can call."""

from __future__ import annotations

from functools import cache
from typing import Any

import numpy as np

from rtkernels.runtime.arrays import CPU, Array
from rtkernels.runtime.cuda.launch import CudaKernel, Launcher, blocks_for
from rtkernels.runtime.cuda.source import C_TYPES

_THREADS = 256


def _bfloat16_bits(values: Any) -> Any:
    bits = values.astype(np.float32).view(np.uint32)
    rounded = (bits + (0x7FFF + ((bits >> 16) & 1))) >> 16
    return np.where(np.isnan(values), 0x7FC0, rounded)


@cache
def copy_kernel(destination: str, source: str, rank: int) -> CudaKernel:
    macros = {"TO_T": C_TYPES[destination], "FROM_T": C_TYPES[source], "RANK": rank}
    return CudaKernel("copy.cu", "strided_copy", macros)


def copy(host: Launcher, destination: Array, source: Array) -> None:
    if not source.size:
        return
    if host.backend != CPU:
        kernel = copy_kernel(destination.dtype, source.dtype, len(source.shape))
        layout = (source.shape, destination.strides, source.strides)
        kernel.launch(
            host, blocks_for(source.size, _THREADS), _THREADS, destination, source, *layout, source.size
        )
        return
    values = source.numpy()
    if source.dtype != destination.dtype:
        if source.dtype == "bfloat16":
            values = (values.astype(np.uint32) << 16).view(np.float32)
        if destination.dtype == "bfloat16":
            values = _bfloat16_bits(values)
    with np.errstate(over="ignore"):
        destination.numpy()[...] = values
