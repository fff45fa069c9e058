"""Arithmetic and logic on integers and predicates."""

from __future__ import annotations

import operator
from collections.abc import Callable
from functools import reduce

from rtkernels.runtime.ptx.instructions.step import Step, Table
from rtkernels.runtime.ptx.llvm import Value
from rtkernels.runtime.ptx.state import Fault


def _of(function: Callable[..., Value], *kinds: str) -> Callable[[Step], None]:
    """An entry from `function(step, *sources)`. `kinds` are the sources' types, "" for the instruction's."""

    def lower(step: Step) -> None:
        if "x2" in step.kind or len(step.sources) != len(kinds):
            raise step.lacks()
        step.write(function(step, *[step.read(n, kind) for n, kind in enumerate(kinds)]))

    return lower


def _plain(function: Callable[..., Value], count: int) -> Callable[[Step], None]:
    return _of(lambda _, *sources: function(*sources), *[""] * count)


def _wide(step: Step, value: Value) -> Value:
    return value.resize(2 * value.bits, step.signed)


def saturated(value: Value, bits: int, signed: bool) -> Value:
    """From a wider, signed integer."""
    low, high = (-(2 ** (bits - 1)), 2 ** (bits - 1) - 1) if signed else (0, 2**bits - 1)
    return value.intrinsic("smax", low).intrinsic("smin", high).resize(bits)


def _sum(step: Step, a: Value, b: Value, subtracts: bool = False) -> Value:
    """With the carry in and out that `addc` and `.cc` ask for, and with `.sat`."""
    function, carries_in = operator.sub if subtracts else operator.add, step.instruction.name[-1] == "c"
    if step.has("sat"):
        return saturated(function(_wide(step, a), _wide(step, b)), a.bits, True)
    if not step.has("cc") and not carries_in:
        return function(a, b)
    total = function(a.resize(2 * a.bits), b.resize(2 * a.bits))
    if carries_in:
        total = function(total, step.read(-1, "pred").resize(total.bits))
    step.write((total >> a.bits).resize(1), 1)
    return total.resize(a.bits)


def _add(step: Step) -> None:
    if "x2" in step.kind:
        raise step.lacks()
    step.write(_sum(step, step.read(0), step.read(1), step.instruction.name.startswith("sub")))


def _product(step: Step) -> Value:
    a, b, part = step.read(0), step.read(1), step.has("lo", "hi", "wide")
    if "24" in step.instruction.name:
        a, b = (each.resize(24).resize(64, step.signed) for each in (a, b))
        return (a * b >> (16 if part == "hi" else 0)).resize(32)
    if part == "lo":
        return a * b
    whole = _wide(step, a) * _wide(step, b)
    return whole if part == "wide" else (whole >> a.bits).resize(a.bits)


def _multiply_add(step: Step) -> None:
    product = _product(step)
    step.write(_sum(step, product, step.read(2, f"b{product.bits}")))


def _divide(step: Step, a: Value, b: Value) -> Value:
    """A division by zero gives all ones, as GPUs do, and the checker reports it. Nothing may trap."""
    by_zero, remainder = b.equals(0), step.instruction.name == "rem"
    if step.thread.mode.checked:
        step.thread.fail(Fault.DIVISION_BY_ZERO, by_zero)
    by_minus_one = b.equals(-1) if step.signed else step.code.constant(0, "i1")
    safe, prefix = (by_zero | by_minus_one).choose(1, b), "s" if step.signed else "u"
    if (a.width or b.width) and a.bits <= 32:  # vector units divide only floats, and a double is exact here
        exact = a.convert(f"{prefix}itofp", "double") / safe.convert(f"{prefix}itofp", "double")
        quotient = exact.convert(f"fpto{prefix}i", a.kind)
    else:
        quotient = a.apply(f"{prefix}div", safe)
    return by_zero.choose(-1, a - quotient * safe if remainder else by_minus_one.choose(-a, quotient))


def _shifted(value: Value, amount: Value, operation: str) -> Value:
    """By any amount, where LLVM allows only less than the width."""
    limited = amount.intrinsic("umin", value.bits - 1).resize(value.bits)
    result = value.apply(operation, limited)
    return result if operation == "ashr" else amount.compare("ult", value.bits).choose(result, 0)


def _shift(step: Step) -> None:
    operation = "shl" if step.instruction.name == "shl" else "ashr" if step.signed else "lshr"
    if isinstance(amount := step.sources[1], int) and 0 <= amount < step.bits:
        step.write(step.read(0).apply(operation, amount))
    else:
        step.write(_shifted(step.read(0), step.read(1, "u32"), operation))


def _low_ones(step: Step, count: Value) -> Value:
    return ~_shifted(step.code.constant(-1, f"i{step.bits}"), count, "shl")


def _limited(step: Step, amount: Value) -> Value:
    return amount.intrinsic("umin", 32) if step.has("clamp", "wrap") == "clamp" else amount & 31


def _extended(step: Step, field: Value, length: Value) -> Value:
    """The lowest `length` bits, and above them the highest of those if the type is signed."""
    kept = _low_ones(step, length)
    if not step.signed:
        return field & kept
    negative = _shifted(field, length - 1, "ashr").resize(1) & length.differs(0)
    return negative.choose(field | ~kept, field & kept)


def _extract(step: Step, a: Value, start: Value, length: Value) -> Value:
    return _extended(step, _shifted(a, start & 255, "ashr" if step.signed else "lshr"), length & 255)


def _insert(step: Step, a: Value, b: Value, start: Value, length: Value) -> Value:
    changed = _shifted(_low_ones(step, length & 255), start & 255, "shl")
    return _shifted(a, start & 255, "shl") & changed | b & ~changed


def _funnel(step: Step, low: Value, high: Value, amount: Value) -> Value:
    both, amount = high.resize(64) << 32 | low.resize(64), _limited(step, amount).resize(64)
    return (both << amount >> 32 if step.has("l", "r") == "l" else both >> amount).resize(32)


def _highest_bit(step: Step, a: Value) -> Value:
    a = (a < 0).choose(~a, a) if step.signed else a
    leading = a.intrinsic("ctlz", flag="false").resize(32)
    return a.equals(0).choose(-1, leading if step.has("shiftamt") else a.bits - 1 - leading)


def _nth_set_bit(step: Step, mask: Value, start: Value, count: Value) -> Value:
    down, start = count < 0, start & 31
    left = down.choose(mask.intrinsic("bitreverse") >> (31 - start), mask >> start)
    left, skipped = count.equals(0).choose(left & 1, left), count.intrinsic("abs", flag="false") - 1
    for turn in range(32):
        left = (skipped > turn).choose(left & (left - 1), left)
    distance = left.intrinsic("cttz", flag="false")
    return left.equals(0).choose(-1, down.choose(start - distance, start + distance))


def _permute(step: Step, low: Value, high: Value, selectors: Value) -> Value:
    parts = []
    for n in range(4):
        selector = selectors >> 4 * n
        byte = ((selector & 4).equals(0).choose(low, high) >> ((selector & 3) << 3)).resize(8)
        parts.append((selector & 8).equals(0).choose(byte, byte.apply("ashr", 7)).resize(32) << 8 * n)
    return reduce(operator.or_, parts)


def _any_logic(step: Step) -> None:
    sources, table, result = [step.read(n) for n in range(3)], step.sources[3], step.code.constant(0, "i32")
    for row in (row for row in range(8) if table >> row & 1):
        result |= reduce(operator.and_, [x if row >> 2 - n & 1 else ~x for n, x in enumerate(sources)])
    step.write(result)


def _dot(step: Step, a: Value, b: Value, total: Value) -> Value:
    size = 8 if step.instruction.name == "dp4a" else 16
    b = b >> 16 if step.has("lo", "hi") == "hi" else b
    for n in range(32 // size):
        left = (a >> size * n).resize(size).resize(32, step.kinds[0] == "s32")
        total += left * (b >> 8 * n).resize(8).resize(32, step.signed)
    return total


def extreme(name: str, signed: bool, a: Value, b: Value) -> Value:
    return a.intrinsic(("s" if signed else "u") + name, b)


def _minimum_or_maximum(step: Step, a: Value, b: Value) -> Value:
    result = extreme(step.instruction.name, step.signed, a, b)
    return result.intrinsic("smax", 0) if step.has("relu") else result


def _distance(step: Step, a: Value, b: Value, total: Value) -> Value:
    return total + (extreme("max", step.signed, a, b) - extreme("min", step.signed, a, b))


def _mask(step: Step, start: Value, length: Value) -> Value:
    return _shifted(_low_ones(step, _limited(step, length)), _limited(step, start), "shl")


TABLE: Table = {
    **dict.fromkeys(("add", "addc", "sub", "subc"), _add),
    **dict.fromkeys(("mul", "mul24"), _of(lambda step, *_: _product(step), "", "")),
    **dict.fromkeys(("mad", "madc", "mad24"), _multiply_add),
    **dict.fromkeys(("div", "rem"), _of(_divide, "", "")),
    **dict.fromkeys(("min", "max"), _of(_minimum_or_maximum, "", "")),
    **dict.fromkeys(("shl", "shr"), _shift),
    **dict.fromkeys(("dp2a", "dp4a"), _of(_dot, "", "", "")),
    "abs": _plain(lambda a: a.intrinsic("abs", flag="false"), 1),
    "neg": _plain(operator.neg, 1),
    "sad": _of(_distance, "", "", ""),
    "and": _plain(operator.and_, 2),
    "or": _plain(operator.or_, 2),
    "xor": _plain(operator.xor, 2),
    "not": _plain(operator.invert, 1),
    "cnot": _plain(lambda a: a.equals(0).resize(a.bits), 1),
    "lop3": _any_logic,
    "shf": _of(_funnel, "", "", ""),
    "popc": _plain(lambda a: a.intrinsic("ctpop").resize(32), 1),
    "clz": _plain(lambda a: a.intrinsic("ctlz", flag="false").resize(32), 1),
    "brev": _plain(lambda a: a.intrinsic("bitreverse"), 1),
    "bfind": _of(_highest_bit, ""),
    "fns": _of(_nth_set_bit, "", "", ""),
    "bfe": _of(_extract, "", "u32", "u32"),
    "bfi": _of(_insert, "", "", "u32", "u32"),
    "szext": _of(lambda step, a, length: _extended(step, a, _limited(step, length)), "", "u32"),
    "bmsk": _of(_mask, "", ""),
    "prmt": _of(_permute, "", "", ""),
}
