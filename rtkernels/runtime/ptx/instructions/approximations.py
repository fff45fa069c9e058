"""The functions that a GPU approximates in hardware, as short series that stay in vectors.

Each is at least as close to the truth as the PTX manual promises, though its last bits are not a GPU's.
"""

from __future__ import annotations

from collections.abc import Sequence
from math import factorial, inf, log, nan, pi

from rtkernels.runtime.ptx.llvm import Value

_ROUNDER = 1.5 * 2**23  # adding it leaves a float's nearest integer in the lowest bits


def _series(x: Value, coefficients: Sequence[float]) -> Value:
    total = x.code.constant(coefficients[-1], x.kind)
    for coefficient in coefficients[-2::-1]:
        total = total.intrinsic("fma", x, coefficient)
    return total


def power_of_two(x: Value) -> Value:
    x = (x > 130).choose(130, (x < -152).choose(-152, x))
    shifted = x + _ROUNDER
    whole = shifted.as_integer() - 0x4B400000
    result = _series(x - (shifted - _ROUNDER), [log(2) ** n / factorial(n) for n in range(8)])
    half = whole.apply("ashr", 1)
    for exponent in (half, whole - half):  # in two steps, since neither end of the range is a normal float
        result *= (exponent + 127 << 23).as_kind("float")
    return result


def logarithm(x: Value) -> Value:
    """To base two."""
    tiny = x < 2.0**-126
    bits = tiny.choose(x * 2.0**24, x).as_integer()
    exponent = (bits - 0x3F3504F3).apply("ashr", 23)  # which leaves a factor between √½ and √2
    factor = (bits - (exponent << 23)).as_kind("float")
    ratio = (factor - 1) / (factor + 1)
    whole = tiny.choose(exponent - 24, exponent).convert("sitofp", "float")
    result = ratio.intrinsic("fma", _series(ratio * ratio, [2 / log(2) / n for n in range(1, 11, 2)]), whole)
    return ((x > 0) & (x < inf)).choose(result, x.equals(0).choose(-inf, (x < 0).choose(nan, x)))


def _sine_of_turns(turns: Value) -> Value:
    """For at most a quarter of a turn either way."""
    terms = [(-1) ** (n // 2) * (2 * pi) ** n / factorial(n) for n in range(1, 13, 2)]
    return turns * _series(turns * turns, terms)


def _turns(x: Value) -> Value:
    turns = x * (0.5 / pi)
    return turns - turns.intrinsic("rint")


def sine(x: Value) -> Value:
    turns = _turns(x)
    mirrored = x.code.constant(0.5, "float").intrinsic("copysign", turns) - turns
    return _sine_of_turns((turns.intrinsic("fabs") > 0.25).choose(mirrored, turns))


def cosine(x: Value) -> Value:
    return _sine_of_turns(0.25 - _turns(x).intrinsic("fabs"))


def hyperbolic_tangent(x: Value) -> Value:
    size = x.intrinsic("fabs")
    far = (1 - 2 / (power_of_two(size * (2 / log(2))) + 1)).intrinsic("copysign", x)
    return (size < 0.1).choose(x * _series(x * x, [1, -1 / 3, 2 / 15]), far)
