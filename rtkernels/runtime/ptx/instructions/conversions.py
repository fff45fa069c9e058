"""Conversions between types, comparisons and selections."""

from __future__ import annotations

import operator

from rtkernels.runtime.ptx.instructions import floats, integers, rounding
from rtkernels.runtime.ptx.instructions.floats import is_float
from rtkernels.runtime.ptx.instructions.rounding import DIRECTIONS, HALVES
from rtkernels.runtime.ptx.instructions.step import Step, Table
from rtkernels.runtime.ptx.llvm import Value
from rtkernels.runtime.ptx.registers import kind_of
from rtkernels.runtime.ptx.syntax import bits_of

_TO_A_WHOLE_NUMBER = {"rni": "rint", "rzi": "trunc", "rmi": "floor", "rpi": "ceil"}
_RELATIONS = ("eq", "ne", "lt", "le", "gt", "ge")
_UNSIGNED_RELATIONS = {"lo": "ult", "ls": "ule", "hi": "ugt", "hs": "uge"}
_FLOAT_RELATIONS = {name: f"o{name}" for name in _RELATIONS} | {f"{name}u": f"u{name}" for name in _RELATIONS}
_FLOAT_RELATIONS |= {"num": "ord", "nan": "uno"}
_LOGIC = {"and": operator.and_, "or": operator.or_, "xor": operator.xor}
_ONES = {"f16": 0x3C00, "bf16": 0x3F80, "f32": 0x3F800000}


def _convert(step: Step) -> None:
    if len(step.kinds) != 2 or step.has("pack"):
        raise step.lacks()
    target = step.kinds[0].removesuffix("x2")
    step.has("rn")
    results = [_converted(step, position, target) for position in reversed(range(len(step.sources)))]
    step.write(floats.packed(results), signed=target[0] == "s")


def _converted(step: Step, position: int, target: str) -> Value:
    x, flushes = step.read(position), step.has("ftz")
    if not is_float(step.kind):
        if is_float(target):
            return _float_of_integer(step, x, target)
        if step.has("sat"):
            return integers.saturated(
                x.resize(2 * max(x.bits, bits_of(target)), step.signed), bits_of(target), target[0] == "s"
            )
        return x.resize(bits_of(target), step.signed)
    x = rounding.flushed(x) if flushes and step.kind == "f32" else x
    x = rounding.widened(x, step.kind) if step.kind in HALVES else x
    whole = _TO_A_WHOLE_NUMBER.get(step.has(*_TO_A_WHOLE_NUMBER))
    if not is_float(target):
        step.has("sat")
        return _integer_of_float(x if whole == "trunc" else x.intrinsic(whole or "rint"), target)
    x, direction = floats.clamped(step, x.intrinsic(whole) if whole else x), step.has(*DIRECTIONS)
    if target == "tf32" and step.has("rna"):
        return (x.intrinsic("fabs") < float("inf")).choose(x.as_integer() + 0x1000 & -0x2000, x.as_integer())
    if target == "tf32":
        raise step.lacks()
    if x.kind == "float" and target in HALVES:
        return rounding.half_of(x, target, direction)
    if x.kind == "double":
        x = rounding.rounded(x, step.code.constant(0, "double"), target, direction)
    return (
        rounding.flushed(x)
        if flushes and target == "f32"
        else x.convert("fpext", "double")
        if target == "f64"
        else x
    )


def _float_of_integer(step: Step, x: Value, target: str) -> Value:
    operation, direction = "sitofp" if step.signed else "uitofp", step.has(*DIRECTIONS)
    if not direction and target not in HALVES:
        return floats.clamped(step, x.convert(operation, kind_of(target)))
    if x.bits <= 32:
        return rounding.rounded(
            x.convert(operation, "double"), step.code.constant(0, "double"), target, direction
        )
    parts = (x & -(2**32)).convert(operation, "double"), (x & 2**32 - 1).convert("sitofp", "double")
    return rounding.rounded(*rounding.exact_sum(*parts), target, direction)


def _integer_of_float(x: Value, target: str) -> Value:
    """It saturates. LLVM has an instruction for that, but takes its vectors apart."""
    bits, signed = bits_of(target), target[0] == "s"
    low, end = (-(2 ** (bits - 1)), 2 ** (bits - 1)) if signed else (0, 2**bits)
    result = x.convert("fptosi" if signed else "fptoui", f"i{bits}")
    result = (x >= end).choose(end - 1, (x <= low).choose(low, result))
    return rounding.is_nan(x).choose(2 ** (bits - 1) if x.kind == "double" or bits == 64 else 0, result)


def _comparisons(step: Step) -> list[Value]:
    """One, or two for pairs of halves."""
    if is_float(step.kind):
        relation = _FLOAT_RELATIONS[step.has(*_FLOAT_RELATIONS)]
        return [
            a.compare(relation, b) for a, b in zip(*[floats.operands(step, n) for n in (0, 1)], strict=True)
        ]
    relation = step.has(*_RELATIONS, *_UNSIGNED_RELATIONS)
    prefix = "" if relation in ("eq", "ne") else "s" if step.signed else "u"
    step.has("ftz")
    return [step.read(0).compare(_UNSIGNED_RELATIONS.get(relation, prefix + relation), step.read(1))]


def _combined(step: Step, truth: Value) -> Value:
    logic = _LOGIC.get(step.has(*_LOGIC))
    return logic(truth, step.read(2, "pred")) if logic else truth


def _set_predicates(step: Step) -> None:
    truths = _comparisons(step)
    if len(truths) < step.instruction.results:
        truths.append(~truths[0])
    for position, truth in enumerate([_combined(step, each) for each in truths]):
        step.write(truth, position)


def _set(step: Step) -> None:
    truths, target = _comparisons(step), step.kinds[0]
    kind = f"i{bits_of(target) // len(truths)}"
    yes = step.code.constant(_ONES.get(target.removesuffix("x2"), -1), kind)
    step.write(floats.packed([_combined(step, truth).choose(yes, 0) for truth in truths]))


def _select_by_sign(step: Step) -> None:
    sign = floats.operands(step, 2)[0] if is_float(step.kind) else step.read(2)
    step.write((sign >= 0).choose(step.read(0, step.kinds[0]), step.read(1, step.kinds[0])))


TABLE: Table = {
    "cvt": _convert,
    "setp": _set_predicates,
    "set": _set,
    "selp": lambda step: step.write(step.read(2, "pred").choose(step.read(0), step.read(1))),
    "slct": _select_by_sign,
}
