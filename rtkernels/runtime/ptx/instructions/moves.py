"""Moves between registers and memory, and atomics."""

from __future__ import annotations

import operator
from collections.abc import Callable
from functools import partial, reduce

from rtkernels.runtime.ptx import access
from rtkernels.runtime.ptx.access import Access, Address
from rtkernels.runtime.ptx.context import field
from rtkernels.runtime.ptx.gathers import Update
from rtkernels.runtime.ptx.instructions import floats, integers, rounding
from rtkernels.runtime.ptx.instructions.step import Step, Table, listed, nothing
from rtkernels.runtime.ptx.llvm import Value
from rtkernels.runtime.ptx.parser import Memory
from rtkernels.runtime.ptx.registers import kind_of
from rtkernels.runtime.ptx.state import ATOMIC, LAUNCH, WRITES

_ORDERS = ("relaxed", "acquire", "release", "acq_rel")
_CHANGES: dict[str, Callable[..., Value]] = {
    "add": operator.add,
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
    "exch": lambda _, new: new,
    "cas": lambda old, expected, new: old.equals(expected).choose(new, old),
    "inc": lambda old, limit: old.compare("uge", limit).choose(0, old + 1),
    "dec": lambda old, limit: (old.equals(0) | old.compare("ugt", limit)).choose(limit, old - 1),
}


def _move(step: Step) -> None:
    target, source = step.instruction.operands
    size = step.bits // max(len(listed(target)), len(listed(source)))
    if isinstance(source, list):
        parts = [
            part.resize(step.bits) << size * n for n, part in enumerate(step.read_all(source, f"b{size}"))
        ]
        step.write(reduce(operator.or_, parts))
    elif isinstance(target, list):
        whole = step.read(0)
        step.write_all([(whole >> size * n).resize(size) for n in range(len(target))])
    else:
        step.write(step.read(0))


def _convert_address(step: Step) -> None:
    """Only shared addresses differ from generic ones, which are the host's own."""
    address, towards = step.read(0), step.has("to")
    if step.space() == "shared":
        base = step.thread.own("shared").load("i64").resize(address.bits)
        address = address - base if towards else address + base
    step.write(address)


def _is_in_space(step: Step) -> None:
    thread, address, space = step.thread, step.read(0, "u64"), step.space()
    shared, frames = thread.own("shared").load("i64"), thread.own("frames").load("i64")
    end = thread.own("stack_begin").load("i64") + field(thread.launch, LAUNCH, "stack_bytes").load("i64")
    if space not in ("shared", "local", "global"):
        raise step.lacks()
    inside = (address >= (frames if space == "local" else shared)) & (
        address < (frames if space == "shared" else end)
    )
    step.write(~inside if space == "global" else inside)


def address(step: Step, position: int = 0, space: str | None = None) -> Address:
    if type(operand := step.sources[position]) is not Memory:
        raise step.lacks()
    return access.address_of(step.thread, operand, (step.space() if space is None else space) == "shared")


def _count(step: Step) -> int:
    return int(step.has("v2", "v4", "v8")[1:] or 1)


def _fence(step: Step) -> None:
    step.unheeded.clear()
    step.code.line("fence seq_cst")


def _access(step: Step, flags: int) -> Access:
    group = step.thread.neighbours.get(step.instruction)
    return Access(step.thread, address(step), kind_of(step.kind), _count(step), flags, group)


def _load(step: Step) -> None:
    order = step.has(*_ORDERS)
    # A load that skips the first cache is how kernels peek at what atomics are changing. That is no race.
    loading = _access(step, ATOMIC if order or step.has("cg", "cv") else 0)
    step.write_all(loading.load(bool(step.has("volatile") or order)), step.signed)
    if order == "acquire":
        step.code.line("fence acquire")


def _store(step: Step) -> None:
    order, values = step.has(*_ORDERS), step.read_all(step.sources[1])
    if order == "release":
        step.code.line("fence release")
    _access(step, WRITES | (ATOMIC if order else 0)).store(values, bool(step.has("volatile") or order))


def _change_halves(kind: str, change: Callable[..., Value], old: Value, operand: Value) -> Value:
    half = kind.removesuffix("x2")
    parts = [[rounding.widened(part, half) for part in floats.unpacked(x, kind)] for x in (old, operand)]
    return floats.packed([rounding.narrowed(change(a, b), half) for a, b in zip(*parts, strict=True)])


def _atomic(step: Step) -> None:
    step.has(*_ORDERS)
    name, count, is_float = step.has(*_CHANGES, "min", "max"), _count(step), floats.is_float(step.kind)
    change = _CHANGES.get(name) or (
        partial(floats.extreme, name) if is_float else partial(integers.extreme, name, step.signed)
    )
    if is_float and step.kind not in ("f32", "f64"):
        change = partial(_change_halves, step.kind, change)
    operands = [x for source in step.sources[1 : 3 if name == "cas" else 2] for x in step.read_all(source)]
    gives_old = not step.thread.body.read.isdisjoint(step.instruction.written)
    update = Update(
        f"{name}.{step.kind}", kind_of(step.kind), count, len(operands) // count, change, gives_old
    )
    old = _access(step, WRITES | ATOMIC).update(update, operands)
    if gives_old:
        step.write_all(old)


def _copy_asynchronously(step: Step) -> None:
    """It copies at once, which is one of the orders that a GPU may choose."""
    if not step.has("async") or step.has("bulk", "mbarrier"):
        raise step.lacks()
    if step.has("commit_group", "wait_group", "wait_all"):
        return
    thread, size = step.thread, step.sources[2]
    step.has("shared", "shared::cta"), step.has("global")
    target, source = address(step, 0, "shared"), address(step, 1, "global")
    limits = step.sources[3 : len(step.sources) - bool(step.has("L2::cache_hint"))]
    if limits in ([], [size]):
        access.store(thread, target, access.load(thread, source, "i32", size // 4))
        return
    if getattr(limits[0], "kind", "") == "pred":
        length = step.read(3, "pred").choose(0, step.code.constant(size, "i32"))
    else:
        length = step.read(3, "u32")
    # What lies past `length` becomes zero, and must not be read.
    access.store(thread, target, [step.code.constant(0, "i32")] * (size // 4))
    for _ in thread.only_where(length >= size):
        access.store(thread, target, access.load(thread, source, "i32", size // 4))
    for _ in thread.only_where((length > 0) & (length < size)):
        for byte in range(size - 1):
            for _ in thread.only_where(length > byte):
                access.store(thread, target.plus(byte), access.load(thread, source.plus(byte), "i8"))


def _create_policy(step: Step) -> None:
    nothing(step)
    step.write(step.code.constant(0, "i64"))


TABLE: Table = {
    "mov": _move,
    "cvta": _convert_address,
    "isspacep": _is_in_space,
    "ld": _load,
    "ldu": _load,
    "st": _store,
    "atom": _atomic,
    "red": _atomic,
    "cp": _copy_asynchronously,
    "membar": _fence,
    "fence": _fence,
    "createpolicy": _create_policy,
    **dict.fromkeys(
        ("prefetch", "prefetchu", "applypriority", "discard", "nanosleep", "griddepcontrol"), nothing
    ),
}
