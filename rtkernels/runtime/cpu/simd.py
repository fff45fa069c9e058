"""Explicit vector code for Numba, written as ordinary Python.

A traced function runs once, at compile time, on `Value`s whose operators emit LLVM instructions.
So Python's `if` and `for` specialise and unroll, while `when` and `loop` branch at run time.
The vectors are LLVM's own, so the same code serves AVX2, AVX-512 and NEON.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from llvmlite import ir
from numba.core import cgutils

TYPES = {
    "bool": ir.IntType(1),
    "uint8": ir.IntType(8),
    "int16": ir.IntType(16),
    "int32": ir.IntType(32),
    "int64": ir.IntType(64),
    "float32": ir.FloatType(),
    "float64": ir.DoubleType(),
}
_NAMES = {str(kind): name for name, kind in TYPES.items()}
_RANK = {name: rank for rank, name in enumerate(TYPES)}

# Set while a function is traced, which Numba's compiler lock makes exclusive.
builder: Any = None


@contextmanager
def tracing(target: Any) -> Iterator[None]:
    global builder
    outer, builder = builder, target
    try:
        yield
    finally:
        builder = outer


def llvm_type(dtype: str, lanes: int | None) -> Any:
    return TYPES[dtype] if lanes is None else ir.VectorType(TYPES[dtype], lanes)


def constant(number: Any, dtype: str, lanes: int | None = None) -> Value:
    """One number in every lane, or a list with one per lane."""
    convert = float if dtype.startswith("float") else int
    if lanes is None:
        return Value(ir.Constant(TYPES[dtype], convert(number)))
    numbers = number if isinstance(number, list) else [number] * lanes
    return Value(ir.Constant(llvm_type(dtype, lanes), [convert(n) for n in numbers]))


def _unify(*operands: Any) -> list[Value]:
    """Vectors decide the type where there are any, then other values; Python numbers adapt."""
    values = [x for x in operands if isinstance(x, Value)]
    deciding = [x for x in values if x.lanes] or values
    default = "float64" if any(isinstance(x, float) for x in operands) else "int64"
    dtype = max((x.dtype for x in deciding), key=_RANK.__getitem__, default=default)
    if not dtype.startswith("float") and any(isinstance(x, float) for x in operands):
        raise TypeError("convert the integers with .to() before mixing them with a float")
    lanes = deciding[0].lanes if deciding else None
    return [
        x.to(dtype).spread(lanes) if isinstance(x, Value) else constant(x, dtype, lanes) for x in operands
    ]


def _binary(integer: str | None, real: str | None, swapped: bool = False) -> Callable[[Value, Any], Value]:
    def method(self: Value, other: Any) -> Value:
        a, b = _unify(other, self) if swapped else _unify(self, other)
        instruction = real if a.is_float else integer
        if instruction is None:
            raise TypeError(f"this operator does not take {a.dtype}")
        return Value(getattr(builder, instruction)(a.ir, b.ir))

    return method


def _comparison(symbol: str) -> Callable[[Value, Any], Any]:
    def method(self: Value, other: Any) -> Value:
        a, b = _unify(self, other)
        real = builder.fcmp_unordered if symbol == "!=" else builder.fcmp_ordered
        return Value((real if a.is_float else builder.icmp_signed)(symbol, a.ir, b.ir))

    return method


class Value:
    """A scalar (`lanes` is None) or a vector. `//` and `%` are for non-negative integers."""

    def __init__(self, emitted: Any) -> None:
        self.ir = emitted
        vector = isinstance(emitted.type, ir.VectorType)
        self.lanes: Any = emitted.type.count if vector else None
        self.dtype = _NAMES[str(emitted.type.element if vector else emitted.type)]
        self.is_float = self.dtype.startswith("float")

    __add__, __radd__ = _binary("add", "fadd"), _binary("add", "fadd", True)
    __sub__, __rsub__ = _binary("sub", "fsub"), _binary("sub", "fsub", True)
    __mul__, __rmul__ = _binary("mul", "fmul"), _binary("mul", "fmul", True)
    __truediv__, __rtruediv__ = _binary(None, "fdiv"), _binary(None, "fdiv", True)
    __floordiv__, __mod__ = _binary("udiv", None), _binary("urem", None)
    __and__, __or__ = _binary("and_", None), _binary("or_", None)
    __lshift__, __rshift__ = _binary("shl", None), _binary("lshr", None)
    __lt__, __le__, __gt__, __ge__ = _comparison("<"), _comparison("<="), _comparison(">"), _comparison(">=")
    __eq__, __ne__ = _comparison("=="), _comparison("!=")  # type: ignore[assignment]

    def __bool__(self) -> bool:
        raise TypeError("a traced value is not known yet: use select() or when()")

    def __neg__(self) -> Value:
        return Value(builder.fneg(self.ir)) if self.is_float else 0 - self

    def __invert__(self) -> Value:
        return Value(builder.not_(self.ir))

    def __abs__(self) -> Value:
        return intrinsic("fabs", self)

    def __getitem__(self, lanes: Any) -> Value:
        """One lane, or a vector of the lanes in a slice or list."""
        if isinstance(lanes, int):
            return Value(builder.extract_element(self.ir, constant(lanes, "int32").ir))
        return shuffle(self, self, range(self.lanes)[lanes] if isinstance(lanes, slice) else lanes)

    def below(self, limit: Any) -> Value:
        """0 <= self < limit, in one comparison."""
        a, b = _unify(self, limit)
        return Value(builder.icmp_unsigned("<", a.ir, b.ir))

    def to(self, dtype: str) -> Value:
        """Floats are truncated, and must be known to fit."""
        if dtype == self.dtype:
            return self
        wider, unsigned = _RANK[dtype] > _RANK[self.dtype], self.dtype in ("bool", "uint8")
        if dtype.startswith("float"):
            cast = ("fpext" if wider else "fptrunc") if self.is_float else "uitofp" if unsigned else "sitofp"
        else:
            cast = "fptosi" if self.is_float else "trunc" if not wider else "zext" if unsigned else "sext"
        return Value(getattr(builder, cast)(self.ir, llvm_type(dtype, self.lanes)))

    def bits_as(self, dtype: str) -> Value:
        return Value(builder.bitcast(self.ir, llvm_type(dtype, self.lanes)))

    def spread(self, lanes: int | None) -> Value:
        return self if self.lanes or lanes is None else vector_of([self])[[0] * lanes]

    def padded(self, lanes: int, fill: float = 0) -> Value:
        if lanes == self.lanes:
            return self
        filler = constant(fill, self.dtype, self.lanes)
        return shuffle(self, filler, [min(i, self.lanes) for i in range(lanes)])


def vector_of(scalars: Sequence[Value]) -> Value:
    vector = ir.Constant(llvm_type(scalars[0].dtype, len(scalars)), ir.Undefined)
    for lane, scalar in enumerate(scalars):
        vector = builder.insert_element(vector, scalar.ir, constant(lane, "int32").ir)
    return Value(vector)


def shuffle(first: Value, second: Value, lanes: Sequence[int]) -> Value:
    """Picks from the lanes of `first` followed by those of `second`."""
    return Value(builder.shuffle_vector(first.ir, second.ir, constant(list(lanes), "int32", len(lanes)).ir))


def intrinsic(name: str, *operands: Any) -> Value:
    """An LLVM intrinsic whose operands and result have one type: floor, sqrt, sin, pow..."""
    values = _unify(*operands)
    first = values[0]
    suffix = (f"v{first.lanes}" if first.lanes else "") + f"f{first.dtype[-2:]}"
    kind = ir.FunctionType(first.ir.type, [first.ir.type] * len(values))
    function = cgutils.get_or_insert_function(builder.module, kind, f"llvm.{name}.{suffix}")
    return Value(builder.call(function, [value.ir for value in values]))


def fma(a: Any, b: Any, c: Any) -> Value:
    """The only fused operation, so that results do not depend on what the optimiser chooses."""
    return intrinsic("fmuladd", a, b, c)


def floor(x: Value) -> Value:
    return intrinsic("floor", x)


def ceil(x: Value) -> Value:
    return intrinsic("ceil", x)


def select(condition: Value, if_true: Any, if_false: Any) -> Value:
    a, b = (value.spread(condition.lanes) for value in _unify(if_true, if_false))
    chosen = builder.select(condition.ir, a.ir, b.ir)
    chosen.set_metadata("unpredictable", builder.module.add_metadata([]))  # never turn it into a branch
    return Value(chosen)


def maximum(x: Value, bound: Any) -> Value:
    """`bound` if x is NaN."""
    return select(x > bound, x, bound)


def minimum(x: Value, bound: Any) -> Value:
    """`bound` if x is NaN."""
    return select(x < bound, x, bound)


def clamp(x: Value, low: Any, high: Any) -> Value:
    """`low` if x is NaN."""
    return minimum(maximum(x, low), high)


def is_finite(x: Value) -> Value:
    return abs(x) < math.inf


def fold(vector: Value, combine: Callable[[Value, Value], Value] = operator.add) -> Value:
    """Reduces the lanes to a scalar, pairwise."""
    if vector.lanes == 1:
        return vector[0]
    half = vector.lanes // 2
    result = fold(combine(vector[:half], vector[half : 2 * half]), combine)
    return combine(result, vector[vector.lanes - 1]) if vector.lanes % 2 else result


def exp_of_nonpositive(x: Value) -> Value:
    """LLVM's exp calls libm lane by lane. In float32 this is 2^n times a series, good to 2e-7."""
    if x.dtype == "float64":
        return intrinsic("exp", x)
    whole = floor(fma(maximum(x, -87.0), 1 / math.log(2), 0.5))
    coarse = 0.693359375  # ln 2 to so few bits that its multiples are exact
    rest = fma(whole, coarse - math.log(2), fma(whole, -coarse, x))
    series: Any = 1 / math.factorial(7)
    for power in reversed(range(7)):
        series = fma(rest, series, 1 / math.factorial(power))
    return select(x < -87.0, 0.0, series * ((whole.to("int32") + 127) << 23).bits_as("float32"))


class Variable:
    """Carries a value across `loop` and `when`. It ends up in a register."""

    def __init__(self, initial: Value) -> None:
        with builder.goto_entry_block():
            self._slot = builder.alloca(initial.ir.type)
        self.value = initial

    @property
    def value(self) -> Value:
        return Value(builder.load(self._slot))

    @value.setter
    def value(self, new: Value) -> None:
        builder.store(new.ir, self._slot)


def loop(start: Any, stop: Any, step: Any = 1) -> Iterator[Value]:
    """`range` at run time. Do not break out of it."""
    bounds = [x.to("int64") if isinstance(x, Value) else constant(x, "int64") for x in (start, stop, step)]
    with cgutils.for_range_slice(builder, *(bound.ir for bound in bounds)) as (index, _):
        yield Value(index)


def when(condition: Value) -> Any:
    """`with when(c):` is `if c:` at run time."""
    return builder.if_then(condition.ir)
