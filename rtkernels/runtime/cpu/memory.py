"""Typed pointers for traced code. Half types are widened on load and rounded on store."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache
from typing import Any

from llvmlite import ir
from numba.core import cgutils

from rtkernels.runtime.arrays import ITEMSIZE, Array
from rtkernels.runtime.cpu import simd, vectors
from rtkernels.runtime.cpu.simd import Value, select

_HALVES = ("float16", "bfloat16")


@cache
def _converts_float16() -> bool:
    """Without the instruction, LLVM calls a library function that Numba's processes lack."""
    return vectors.IS_ARM or vectors.has_feature("f16c")


def _half_type(lanes: int | None) -> Any:
    return ir.HalfType() if lanes is None else ir.VectorType(ir.HalfType(), lanes)


def _widen(bits: Value, dtype: str) -> Value:
    if dtype == "float16" and _converts_float16():
        half = simd.builder.bitcast(bits.ir, _half_type(bits.lanes))
        return Value(simd.builder.fpext(half, simd.llvm_type("float32", bits.lanes)))
    word = bits.to("int32")
    if dtype == "bfloat16":
        return (word << 16).bits_as("float32")
    size = (word & 0x7FFF) << 13
    finite = (size.bits_as("float32") * 2.0**112).bits_as("int32")
    return (select(size >= 0x7C00 << 13, size | 0x7F800000, finite) | (word >> 15 << 31)).bits_as("float32")


def _narrow(x: Value, dtype: str) -> Value:
    """Rounds to nearest, ties to even."""
    if dtype == "float16" and _converts_float16():
        half = simd.builder.fptrunc(x.ir, _half_type(x.lanes))
        return Value(simd.builder.bitcast(half, simd.llvm_type("int16", x.lanes)))
    word = x.bits_as("int32")
    if dtype == "bfloat16":
        return (select(x == x, word + 0x7FFF + (word >> 16 & 1), 0x7FC00000) >> 16).to("int16")
    size = word & 0x7FFFFFFF
    normal = simd.minimum((size - (112 << 23) + 0xFFF + (size >> 13 & 1)) >> 13, 0x7C00)
    subnormal = (abs(x) + 0.5).bits_as("int32") & 0x7FF  # the sum rounds to a multiple of 2^-24
    bits = select(x == x, select(abs(x) < 2.0**-14, subnormal, normal), 0x7E00)
    return (bits | (word >> 16 & 0x8000)).to("int16")


class Pointer:
    """`pointer + n` moves by elements. No alignment is assumed."""

    def __init__(self, address: Any, dtype: str) -> None:
        self.address: Value = address
        self.dtype = dtype

    def __add__(self, elements: Any) -> Pointer:
        step = elements.to("int64") if isinstance(elements, Value) else elements
        return Pointer(self.address + step * ITEMSIZE[self.dtype], self.dtype)

    def _typed(self, kind: Any) -> Any:
        return simd.builder.inttoptr(self.address.ir, kind.as_pointer())

    def load(self, lanes: int | None = None) -> Value:
        kind = simd.llvm_type("int16" if self.dtype in _HALVES else self.dtype, lanes)
        loaded = Value(simd.builder.load(self._typed(kind), align=1))
        return _widen(loaded, self.dtype) if self.dtype in _HALVES else loaded

    def store(self, value: Value, past_cache: bool = False) -> None:
        """`past_cache` spares reading the line first. It needs an aligned vector, and a `fence` later."""
        value = _narrow(value.to("float32"), self.dtype) if self.dtype in _HALVES else value.to(self.dtype)
        align = min(64, (value.lanes or 1) * ITEMSIZE[self.dtype]) if past_cache else 1
        store = simd.builder.store(value.ir, self._typed(value.ir.type), align=align)
        if past_cache:
            store.set_metadata("nontemporal", simd.builder.module.add_metadata([ir.IntType(32)(1)]))

    def __getitem__(self, index: Any) -> Value:
        return (self + index).load()

    def __setitem__(self, index: Any, value: Value) -> None:
        (self + index).store(value)

    def prefetch(self, count: int) -> None:
        """Asks for the cache lines of `count` elements. Any address is safe."""
        byte, word = ir.IntType(8), ir.IntType(32)
        kind = ir.FunctionType(ir.VoidType(), [byte.as_pointer(), word, word, word])
        function = cgutils.get_or_insert_function(simd.builder.module, kind, "llvm.prefetch.p0")
        for offset in range(0, count, 64 // ITEMSIZE[self.dtype]):
            simd.builder.call(function, [(self + offset)._typed(byte), word(0), word(3), word(1)])

    def clear(self, count: Any) -> None:
        size = simd.constant(ITEMSIZE[self.dtype], "int64") * count
        cgutils.memset(simd.builder, self._typed(ir.IntType(8)), size.ir, 0)


def goes_past_cache(results: Sequence[Array], run: int, cached_bytes: int) -> bool:
    """Whether to write these past the cache, in runs of `run` elements.

    They must be too large to stay cached, and the runs must fill cache lines, or such stores are slow.
    """
    large = sum([x.size * x.itemsize for x in results]) > cached_bytes
    return large and all(x.address % 64 == 0 and run * x.itemsize % 64 == 0 for x in results)


def fence() -> None:
    simd.builder.fence("seq_cst")


def on_stack(count: int, dtype: str) -> Pointer:
    """Uninitialised scratch, private to the worker."""
    with simd.builder.goto_entry_block():
        memory = simd.builder.alloca(ir.IntType(8), count * ITEMSIZE[dtype])
        memory.align = 64
    return Pointer(Value(simd.builder.ptrtoint(memory, ir.IntType(64))), dtype)
