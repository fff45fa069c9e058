"""Checks a CUDA kernel's arguments, and lays them out in memory as the driver wants them."""

from __future__ import annotations

import ctypes
import operator
import struct
import threading
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from rtkernels.runtime.arrays import Array
from rtkernels.runtime.source import Parameter


def _code(parameter: Parameter) -> str:
    """Of one element, for `struct`. bfloat16 goes as its bits."""
    dtype = "uint64" if parameter.pointer else "uint16" if parameter.dtype == "bfloat16" else parameter.dtype
    return np.dtype(dtype).char


def checker(parameter: Parameter) -> Callable[[Any], list[Any]]:
    """Gives an argument's elements as numbers and `Array`s. The driver itself checks nothing."""
    dtype = parameter.dtype
    stored: Any = np.dtype(_code(parameter))
    low, high = (int(np.iinfo(stored).min), int(np.iinfo(stored).max)) if stored.kind in "iu" else (0, 1)

    def pointer(array: Array | None) -> Array | int:
        if array is None:
            return 0
        if not isinstance(array, Array) or (array.dtype != dtype and dtype is not None):
            raise TypeError(f"got {array!r}; expected an array of {dtype}")
        if array.read_only and not parameter.const:
            raise TypeError("got a read-only array for a pointer that is not const")
        return array

    def integer(value: Any) -> int:
        if not low <= (whole := operator.index(value)) <= high:
            raise ValueError(f"{value} does not fit in {dtype}")
        return whole

    def real(value: Any) -> float:
        return float(stored.type(value + 0.0))  # the sum refuses text

    def bfloat16(value: Any) -> int:
        bits = int(np.float32(value + 0.0).view(np.uint32))
        return (bits + 0x7FFF + (bits >> 16 & 1)) >> 16

    number = bfloat16 if dtype == "bfloat16" else real if stored.kind == "f" else integer
    one: Callable[[Any], Any] = pointer if parameter.pointer else number

    def several(values: Any) -> list[Any]:
        if len(values) != parameter.length:
            raise ValueError(f"got {len(values)} values; expected {parameter.length}")
        return [*map(one, values)]

    return (lambda value: [one(value)]) if parameter.length is None else several


class Staging(threading.local):
    """Each thread's own memory for a kernel's arguments, which a launch copies before it returns."""

    def __init__(self, parameters: Sequence[Parameter]) -> None:
        codes = [f"{parameter.length or 1}{_code(parameter)}" for parameter in parameters]
        self.sizes = [*map(struct.calcsize, codes)]
        ends = [struct.calcsize("".join(codes[: index + 1])) for index in range(len(codes))]
        layout = struct.Struct("".join(codes))
        self.memory = (ctypes.c_int64 * (layout.size // 8 + 1))()
        first = ctypes.addressof(self.memory)
        self._pointers = (ctypes.c_void_p * len(codes))(
            *[first + end - size for end, size in zip(ends, self.sizes, strict=True)]
        )
        self.table = ctypes.addressof(self._pointers)  # one pointer to each argument
        self.pack_into = layout.pack_into
