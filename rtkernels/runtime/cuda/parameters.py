"""Checks a CUDA kernel's arguments, and lays them out in memory as the driver wants them."""

from __future__ import annotations

import ctypes
import operator
import struct
import threading
from collections.abc import Callable, Sequence, Sized
from typing import Any, cast

import numpy as np

from rtkernels.runtime.arrays import Array
from rtkernels.runtime.cuda.source import Parameter

_PARTS = {"complex64": "float32", "complex128": "float64"}


def _code(dtype: str) -> str:
    """For `struct`. bfloat16 goes as its bits."""
    return np.dtype("uint16" if dtype == "bfloat16" else dtype).char


def codes(parameter: Parameter) -> str:
    """`struct`'s code for each element that the parameter is passed as. "P" is a pointer."""
    if parameter.pointer:
        return "P" * (parameter.length or 1) + 2 * (parameter.rank or 0) * _code(parameter.index_dtype)
    dtype = str(parameter.dtype)
    return (parameter.length or 1) * (2 * _code(_PARTS[dtype]) if dtype in _PARTS else _code(dtype))


def checker(parameter: Parameter) -> Callable[[Any], list[Any]]:
    """Gives an argument's elements as numbers and `Array`s. The driver itself checks nothing."""
    dtype = parameter.dtype
    stored: Any = np.dtype(codes(parameter)[-1])
    low, high = (int(np.iinfo(stored).min), int(np.iinfo(stored).max)) if stored.kind in "iu" else (0, 1)

    def pointer(array: Array | None) -> Array | int:
        if array is None:
            return 0
        if not isinstance(array, Array) or (dtype and array.dtype not in (dtype, parameter.other_dtype)):
            raise TypeError(f"got {array!r}; expected an array of {dtype}")
        if array.read_only and not parameter.const:
            raise TypeError("got a read-only array for a pointer that is not const")
        return array

    def accessor(array: Array | None) -> list[Any]:
        if not isinstance(array, Array):
            raise TypeError(f"got {array!r}; expected an array of {dtype}")
        if len(array.shape) != parameter.rank:
            raise ValueError(f"got {array!r}; expected an array of rank {parameter.rank}")
        first, end = array.extent()
        if max((end - first) // array.itemsize, *array.shape, *map(abs, array.strides)) > high:
            raise ValueError(f"{array!r} is too large for {stored} indices; use a PackedTensorAccessor64")
        return [pointer(array), *array.shape, *array.strides]

    def integer(value: Any) -> int:
        if not low <= (whole := operator.index(value)) <= high:
            raise ValueError(f"{value} does not fit in {dtype}")
        return whole

    def real(value: Any) -> float:
        return float(stored.type(value + 0.0))  # the sum refuses text

    def bfloat16(value: Any) -> int:
        bits = int(np.float32(value + 0.0).view(np.uint32))
        return (bits + 0x7FFF + (bits >> 16 & 1)) >> 16

    if parameter.rank is not None:
        return accessor
    if dtype in _PARTS and not parameter.pointer:
        return lambda value: [real((value + 0j).real), real((value + 0j).imag)]
    number = bfloat16 if dtype == "bfloat16" else real if stored.kind == "f" else integer
    one: Callable[[Any], Any] = pointer if parameter.pointer else number

    def several(values: Any) -> list[Any]:
        if isinstance(values, complex | np.complex64):  # cuComplex is float2
            values = values.real, values.imag
        if not isinstance(values, Sized):
            raise TypeError(f"got {values!r}; expected {parameter.length} values")
        if len(values) != parameter.length:
            raise ValueError(f"got {len(values)} values; expected {parameter.length}")
        return [*map(one, cast(Any, values))]

    return (lambda value: [one(value)]) if parameter.length is None else several


class Staging(threading.local):
    """Each thread's own memory for a kernel's arguments, which a launch copies before it returns."""

    def __init__(self, parameters: Sequence[Parameter]) -> None:
        written, offsets, self.sizes = "", [], []
        for parameter in parameters:
            own, end = codes(parameter), struct.calcsize(written)
            padding = -end % max(struct.calcsize(own[0]), 1 if parameter.pointer else parameter.alignment)
            written += "x" * padding + own
            offsets.append(end + padding)
            self.sizes.append(struct.calcsize(own))
        layout = struct.Struct(written)
        self.memory = (ctypes.c_int64 * (layout.size // 8 + 1))()
        first = ctypes.addressof(self.memory)
        self._pointers = (ctypes.c_void_p * len(offsets))(*[first + offset for offset in offsets])
        self.table = ctypes.addressof(self._pointers)  # one pointer to each argument
        self.pack_into = layout.pack_into
