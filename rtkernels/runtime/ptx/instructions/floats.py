"""Arithmetic on floats, doubles, halves and pairs of halves."""

from __future__ import annotations

import operator
import struct
from collections.abc import Callable, Sequence
from functools import reduce
from math import inf, nan

from rtkernels.runtime.ptx.instructions import approximations, rounding
from rtkernels.runtime.ptx.instructions.rounding import DIRECTIONS, HALVES, Exact, is_nan
from rtkernels.runtime.ptx.instructions.step import Step, Table
from rtkernels.runtime.ptx.llvm import Value
from rtkernels.runtime.ptx.syntax import encoded


def is_float(kind: str) -> bool:
    return "f" in kind


def unpacked(value: Value, kind: str) -> list[Value]:
    """The low half and the high one, if it is a pair."""
    return [value.resize(16), (value >> 16).resize(16)] if kind.endswith("x2") else [value]


def packed(parts: Sequence[Value]) -> Value:
    return parts[0] if len(parts) == 1 else parts[0].resize(32) | parts[1].resize(32) << 16


def operands(step: Step, position: int) -> list[Value]:
    """A source's one or two numbers, each as a float or a double."""
    kind = step.kind.removesuffix("x2")
    parts = unpacked(step.read(position), step.kind)
    if step.has("ftz"):
        parts = [rounding.flushed(part, kind) for part in parts]
    return [rounding.widened(part, kind) if kind in HALVES else part for part in parts]


def clamped(step: Step, x: Value) -> Value:
    """As `.sat` and `.relu` ask. Rounding keeps the order of numbers, so this may come before it or after."""
    if step.has("sat"):
        return (x > 0).choose((x < 1).choose(x, 1), 0)
    return (x <= 0).choose(0, x) if step.has("relu") else x


def _of(plain: Callable[..., Value], exact: Callable[..., Exact] | None = None) -> Callable[[Step], None]:
    """An entry from a function that rounds to nearest, and one that is exact for the other directions."""

    def one(step: Step, kind: str, sources: Sequence[Value]) -> Value:
        direction = step.has(*DIRECTIONS) if exact else ""
        if direction and _adds_a_fraction(step):
            return clamped(step, rounding.fused_near_addend(direction, *sources))
        # A float has enough bits that rounding it again to a half is harmless, but for a fused sum.
        if exact and (direction or (kind in HALVES and len(sources) == 3)):
            result = _exactly(step, exact, kind, direction, sources)
            if kind not in HALVES:
                return clamped(step, result)
            clamps = step.has("sat", "relu")
            return (
                rounding.narrowed(clamped(step, rounding.widened(result, kind)), kind) if clamps else result
            )
        result = clamped(step, plain(step, *sources))
        return rounding.narrowed(result, kind) if kind in HALVES else result

    def lower(step: Step) -> None:
        if len(step.kinds) > 1:
            raise step.lacks()
        step.has("rn", "approx", "full")
        kind, sources = step.kind.removesuffix("x2"), [operands(step, n) for n in range(len(step.sources))]
        results = [one(step, kind, each) for each in zip(*sources, strict=True)]
        step.write(packed([rounding.flushed(x, kind) for x in results] if step.has("ftz") else results))

    return lower


def _adds_a_fraction(step: Step) -> bool:
    """Whether it is `a * b + c` with a from 0 to 1, and constants 1 ≤ b ≤ c / 2. Every `expf` has one."""
    if step.kind != "f32" or len(step.sources) != 3 or step.sources[0] not in step.thread.body.saturated:
        return False
    if not all(isinstance(each, int) for each in step.sources[1:]):
        return False
    b, c = struct.unpack("ff", struct.pack("II", *[encoded(each, "f32") for each in step.sources[1:]]))
    return 1 <= b <= c / 2 < 2.0**100


def _exactly(
    step: Step, exact: Callable[..., Exact], kind: str, direction: str, sources: Sequence[Value]
) -> Value:
    wide, name = [each.convert("fpext", "double") for each in sources], step.instruction.name
    if len(wide) == 3 and kind != "f64":  # the product fits a double
        wide, exact = [wide[0] * wide[1], wide[2]], rounding.exact_sum
    head, tail = exact(*wide)
    if direction == "rm" and name in ("add", "sub", "fma", "mad"):  # where terms cancel, zero is negative
        negated = [each if len(wide) == 3 and n == 1 else -each for n, each in enumerate(wide)]
        head = head.equals(0).choose(-exact(*negated)[0], head)
    if kind == "f64":
        sound = [each.intrinsic("fabs") < inf for each in wide] + [wide[-1].differs(0)] * (
            name in ("div", "rcp")
        )
        tail = reduce(operator.and_, sound, head.intrinsic("fabs").equals(inf)).choose(-head, tail)
    return rounding.rounded(head, tail, kind, direction)


def extreme(name: str, a: Value, b: Value) -> Value:
    """It ignores a NaN, and takes -0 to be less than +0."""
    result = (a < b if name == "min" else a > b).choose(a, b)
    tied = (operator.or_ if name == "min" else operator.and_)(a.as_integer(), b.as_integer())
    return is_nan(b).choose(a, a.equals(b).choose(tied.as_kind(a.kind), result))


def _minimum_or_maximum(step: Step, *sources: Value) -> Value:
    result = reduce(lambda a, b: extreme(step.instruction.name, a, b), sources)
    return reduce(operator.or_, map(is_nan, sources)).choose(nan, result) if step.has("NaN") else result


def _quotient(step: Step, a: Value, b: Value) -> Value:
    if step.has("approx"):  # which multiplies by a reciprocal that may have been flushed to zero
        return (b.intrinsic("fabs") > 2.0**126).choose(
            a * b.code.constant(0, "float").intrinsic("copysign", b), a / b
        )
    return a / b


def _reciprocal(step: Step, x: Value) -> Value:
    """Of the root too. The quick forms for doubles keep only the upper word, and the math library knows."""
    coarse = x.kind == "double" and step.has("approx") and step.has("ftz")
    x = (x.as_integer() & -(2**32)).as_kind("double") if coarse else x
    result = 1 / (x.intrinsic("sqrt") if step.instruction.name == "rsqrt" else x)
    return (result.as_integer() & -(2**32)).as_kind("double") if coarse else result


def _classify(step: Step) -> None:
    x = step.read(0)
    size, smallest = x.intrinsic("fabs"), 2.0**-126 if x.kind == "float" else 2.0**-1022
    classes = {
        "finite": lambda: size < inf,
        "infinite": lambda: size.equals(inf),
        "number": lambda: ~is_nan(x),
        "notanumber": lambda: is_nan(x),
        "normal": lambda: (size >= smallest) & (size < inf) | size.equals(0),
        "subnormal": lambda: (size > 0) & (size < smallest),
    }
    step.write(classes[step.has(*classes)]())


def _just(function: Callable[..., Value]) -> Callable[..., Value]:
    return lambda _, *sources: function(*sources)


_FUSED = _of(_just(lambda a, b, c: a.intrinsic("fma", b, c)), rounding.exact_fused)
TABLE: Table = {
    "add": _of(_just(operator.add), rounding.exact_sum),
    "sub": _of(_just(operator.sub), lambda a, b: rounding.exact_sum(a, -b)),
    "mul": _of(_just(operator.mul), rounding.exact_product),
    "fma": _FUSED,
    "mad": _FUSED,
    "div": _of(_quotient, rounding.exact_quotient),
    "rcp": _of(_reciprocal, lambda x: rounding.exact_quotient(x.code.constant(1, "double"), x)),
    "sqrt": _of(_just(lambda x: x.intrinsic("sqrt")), rounding.exact_root),
    "rsqrt": _of(_reciprocal),
    "abs": _of(_just(lambda x: x.intrinsic("fabs"))),
    "neg": _of(_just(operator.neg)),
    "min": _of(_minimum_or_maximum),
    "max": _of(_minimum_or_maximum),
    "copysign": _of(_just(lambda sign, size: size.intrinsic("copysign", sign))),
    "testp": _classify,
    "ex2": _of(_just(approximations.power_of_two)),
    "lg2": _of(_just(approximations.logarithm)),
    "sin": _of(_just(approximations.sine)),
    "cos": _of(_just(approximations.cosine)),
    "tanh": _of(_just(approximations.hyperbolic_tangent)),
}
