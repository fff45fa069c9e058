"""Exact rounding in every direction and to every float type, from a CPU that only rounds to nearest.

An exact result is carried as two doubles: the nearest one, and a tail with the sign of what that leaves out.
"""

from __future__ import annotations

from rtkernels.runtime.ptx.llvm import Value

HALVES = ("f16", "bf16")
DIRECTIONS = ("rz", "rm", "rp")
Exact = tuple[Value, Value]


def is_nan(x: Value) -> Value:
    return x.compare("uno", x)


def flushed(x: Value, kind: str = "f32") -> Value:
    """With zeros of the same sign in place of subnormal numbers."""
    bits = x.as_integer()
    exponent = {"f16": 0x7C00, "bf16": 0x7F80, "f32": 0x7F800000, "f64": 0x7FF << 52}[kind]
    return (bits & exponent).equals(0).choose(bits & 1 << x.bits - 1, bits).as_kind(x.kind)


def widened(bits: Value, kind: str) -> Value:
    """A half's bits as a float. LLVM's own conversion needs instructions that some CPUs lack."""
    word = bits.resize(32)
    if kind == "bf16":
        return (word << 16).as_kind("float")
    shifted = (word & 0x7FFF) << 13
    subnormal = ((shifted + (113 << 23)).as_kind("float") - 2.0**-14).as_integer()
    normal = (shifted >= 31 << 23).choose(shifted | 0x7F800000, shifted + (112 << 23))
    return ((shifted < 1 << 23).choose(subnormal, normal) | (word & 0x8000) << 16).as_kind("float")


def narrowed(x: Value, kind: str) -> Value:
    """The bits of the half that is nearest to a float."""
    word = x.as_integer()
    if kind == "bf16":
        result = word + 0x7FFF + (word >> 16 & 1) >> 16
    else:
        size = word & 0x7FFFFFFF
        subnormal = (size.as_kind("float") + 0.5).as_integer() - (126 << 23)
        normal = (size + (0xFFF - (112 << 23)) + (size >> 13 & 1) >> 13).intrinsic("umin", 0x7C00)
        result = (size < 113 << 23).choose(subnormal, normal) | word >> 16 & 0x8000
    return is_nan(x).choose(0x7FFF, result).resize(16)


def exact_sum(a: Value, b: Value) -> Exact:
    head = a + b
    from_b = head - a
    return head, (a - (head - from_b)) + (b - from_b)


def _scale_for(x: Value) -> Value:
    """A power of two by which to enlarge operands, where the tail of this result would underflow."""
    return (x.intrinsic("fabs") < 2.0**-900).choose(x.code.constant(2.0**537, "double"), 1)


def exact_product(a: Value, b: Value) -> Exact:
    scale = _scale_for(head := a * b)
    return head, (a * scale).intrinsic("fma", b * scale, -head * scale * scale)


def exact_fused(a: Value, b: Value, c: Value) -> Exact:
    """After Boldo and Muller's "Exact and approximated error of the FMA"."""
    head, scale = a.intrinsic("fma", b, c), _scale_for(a * b)
    a, b, c = a * scale, b * scale, c * scale * scale
    product = a * b
    small, smaller = exact_sum(c, a.intrinsic("fma", b, -product))
    large, rest = exact_sum(product, small)
    tail = ((large - head * scale * scale) + rest) + smaller
    # If only the scaling made c infinite, it dwarfs the product, which is then what is left out.
    return head, (is_nan(c - c) & ~is_nan(head - head)).choose(product, tail)


def exact_quotient(a: Value, b: Value) -> Exact:
    head, scale = a / b, _scale_for(a)
    left = (-head * scale).intrinsic("fma", b, a * scale)
    return head, (b < 0).choose(-left, left)


def exact_root(a: Value) -> Exact:
    head, scale = a.intrinsic("sqrt"), _scale_for(a)
    return head, (-head * scale).intrinsic("fma", head * scale, a * scale * scale)


def _stepped(bits: Value, error: Value, direction: str) -> Value:
    """From the nearest number to the one in this direction. `error` is the exact result less the nearest."""
    negative, above, below = bits < 0, error > 0, error < 0
    larger, smaller = negative.choose(below, above), negative.choose(above, below)
    toward_zero = bits - smaller.resize(bits.bits)
    if direction == "odd":  # which lets a later rounding see that something was lost
        return toward_zero | (above | below).resize(bits.bits)
    if direction == "rz":
        return toward_zero
    return (negative if direction == "rm" else ~negative).choose(bits + larger.resize(bits.bits), toward_zero)


def rounded(head: Value, tail: Value, kind: str, direction: str) -> Value:
    """`direction` is "" for the nearest. A half comes as its bits."""
    if kind in HALVES:
        return half_of(rounded(head, tail, "f32", "odd"), kind, direction)
    nearest = head.convert("fptrunc", "float" if kind == "f32" else "double")
    if not direction:
        return nearest
    back = nearest.convert("fpext", "double")
    error = head.equals(back).choose(tail, head - back) if kind == "f32" else tail
    return _stepped(nearest.as_integer(), error, direction).as_kind(nearest.kind)


def fused_near_addend(direction: str, a: Value, b: Value, c: Value) -> Value:
    """`a * b + c` in floats, where that is within a factor of two of c. Their difference is then exact."""
    nearest = a.intrinsic("fma", b, c)
    return _stepped(nearest.as_integer(), a.intrinsic("fma", b, c - nearest), direction).as_kind("float")


def half_of(x: Value, kind: str, direction: str) -> Value:
    bits = narrowed(x, kind)
    return _stepped(bits, x - widened(bits, kind), direction) if direction else bits
