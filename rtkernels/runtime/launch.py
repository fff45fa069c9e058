"""Launching a CUDA kernel. The GPU and the emulator share everything here."""

from __future__ import annotations

import operator
import struct
from collections.abc import Callable, Mapping
from functools import cached_property, lru_cache
from typing import TYPE_CHECKING, Any

import numpy as np

from rtkernels.runtime import cuda, source
from rtkernels.runtime.arrays import Array
from rtkernels.runtime.route import BUILT_IN, Variant

if TYPE_CHECKING:
    from rtkernels.runtime.host import Host

Dimensions = int | tuple[int, ...]

_MOST_BLOCKS = (2**31 - 1, 65535, 65535)
_MOST_THREADS = 1024
_NULL = np.uint64(0)


class CompileError(RuntimeError):
    """The compiler's log is the message."""


def blocks_for(items: int, per_block: int) -> int:
    return -(-items // per_block)


def _converter(parameter: source.Parameter) -> Callable[[Any], Any]:
    """Checks one argument and gives it the parameter's exact C type: CuPy does neither."""
    dtype = parameter.dtype

    def pointer(array: Array | None) -> Any:
        if array is None:
            return _NULL
        if not isinstance(array, Array) or (array.dtype != dtype and dtype is not None):
            raise TypeError(f"got {array!r}; expected an array of {dtype}")
        if array.read_only and not parameter.const:
            raise TypeError("got a read-only array for a pointer that is not const")
        return np.uint64(array.address)

    def bfloat16(value: Any) -> Any:
        """NumPy has no such type, so it goes as its bits."""
        bits = int(np.float32(value + 0.0).view(np.uint32))
        return np.uint16((bits + 0x7FFF + (bits >> 16 & 1)) >> 16)

    if dtype == "bfloat16" and not parameter.pointer:
        return bfloat16
    stored: Any = np.dtype("uint64" if parameter.pointer else dtype)
    scalar = stored.type
    low, high = (np.iinfo(stored).min, np.iinfo(stored).max) if stored.kind in "iu" else (0, 1)

    @lru_cache(maxsize=64, typed=True)
    def integer(value: Any) -> Any:
        if not low <= operator.index(value) <= high:
            raise ValueError(f"{value} does not fit in {dtype}")
        return scalar(value)

    def real(value: Any) -> Any:
        return scalar(value + 0.0)  # the sum refuses text

    one = pointer if parameter.pointer else real if stored.kind == "f" else integer
    if parameter.length is None:
        return one
    # CuPy passes a NumPy array of one element by value.
    record = np.dtype([("at", stored, (parameter.length,))])
    pack = struct.Struct(f"{parameter.length}{stored.char}").pack

    def several(values: Any) -> Any:
        if len(values) != parameter.length:
            raise ValueError(f"got {len(values)} values; expected {parameter.length}")
        if parameter.length == 1:
            return one(values[0])
        try:
            return np.frombuffer(pack(*(map(one, values) if parameter.pointer else values)), record)
        except (struct.error, OverflowError):  # the slow way names the fault
            return np.array([([one(value) for value in values],)], record)

    return several


class Kernel:
    """One specialisation of one `extern "C"` kernel, compiled when first launched on a device."""

    def __init__(
        self, file: str, entry: str, macros: Mapping[str, object], variant: Variant = BUILT_IN
    ) -> None:
        self.entry = entry
        self.macros = {**macros, **variant.macros}
        self.text = source.assemble(file, self.macros, variant.sources)
        self.compiled: dict[object, Any] = {}  # by device, or by emulated architecture

    @cached_property
    def parameters(self) -> tuple[source.Parameter, ...]:
        return source.signature(self.text, self.entry, self.macros)

    @cached_property
    def _converters(self) -> list[Callable[[Any], Any]]:
        return [_converter(parameter) for parameter in self.parameters]

    def _convert(self, arguments: tuple[Any, ...]) -> list[Any]:
        if len(arguments) != len(self._converters):
            names = ", ".join(parameter.name for parameter in self.parameters)
            raise TypeError(f"{self.entry}({names}) got {len(arguments)} arguments")
        values: list[Any] = []
        try:
            values.extend(map(operator.call, self._converters, arguments))
        except (TypeError, ValueError) as error:
            raise type(error)(
                f"{self.entry}, argument {self.parameters[len(values)].name}: {error}"
            ) from None
        return values

    def launch(
        self, host: Host, blocks: Dimensions, threads: Dimensions, *arguments: Any, shared_bytes: int = 0
    ) -> None:
        """Pointers take an `Array` or None; a `List<T, N>` takes a sequence."""
        grid = (blocks, 1, 1) if isinstance(blocks, int) else (*blocks, 1, 1)[:3]
        block = (threads, 1, 1) if isinstance(threads, int) else (*threads, 1, 1)[:3]
        values = self._convert(arguments)
        if min(block) < 1 or block[0] * block[1] * block[2] > _MOST_THREADS:
            raise ValueError(f"{self.entry}: a block of {threads} threads; the limit is 1 to {_MOST_THREADS}")
        if min(grid) < 0 or any(map(operator.gt, grid, _MOST_BLOCKS)):
            raise ValueError(f"{self.entry}: a grid of {blocks} blocks; the limit is {_MOST_BLOCKS}")
        if 0 in grid:
            return  # CuPy would launch one block
        if host.backend == "cuda":
            cuda.launch(self, grid, block, values, host.device, host.stream, shared_bytes)
        else:
            from rtkernels.runtime import emulator

            emulator.launch(self, grid, block, values, arguments, shared_bytes)
