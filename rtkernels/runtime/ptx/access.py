"""Loads, stores and atomics, each behind a test that keeps it inside the memory that the launch was given.

Each access remembers the range of addresses that it last fell into, so the usual test is two comparisons.
Otherwise the scheduler's `resolve` finds the range, or records a fault. A warp whose addresses have a pattern
is tested once and moves whole vectors; any other goes to the loops in `gathers`.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from rtkernels.runtime.ptx import gathers, state
from rtkernels.runtime.ptx.context import SUPPORT
from rtkernels.runtime.ptx.lanes import UNIFORM, WARP
from rtkernels.runtime.ptx.llvm import MOSTLY, Value, size_of
from rtkernels.runtime.ptx.parser import Memory
from rtkernels.runtime.ptx.state import WRITES
from rtkernels.runtime.ptx.syntax import Variable
from rtkernels.runtime.ptx.thread import Thread

_PIECE = 8  # elements that one load fetches for a pattern with gaps
_MOST_PIECES = 16


@dataclass(frozen=True)
class Address:
    """Lane i's is `base + offsets[i] + extra` if `base` is a scalar. For a vector, `offsets` are a guess."""

    base: Value
    offsets: tuple[int, ...] | None
    extra: int = 0
    shared: bool = False  # it counts from the start of the block's shared memory
    variable: Variable | None = None  # if it is a fixed distance into this one

    def plus(self, more: int) -> Address:
        return replace(self, extra=self.extra + more)


def address_of(thread: Thread, operand: Memory, shared: bool) -> Address:
    base, likely = thread.base(operand.base).as_integer(), thread.body.likely
    pattern = thread.pattern(operand.base) or (likely and likely.of(operand.base))
    if not base.width and not thread.pattern(operand.base):
        pattern = UNIFORM
    variable = operand.base if isinstance(operand.base, Variable) else None
    shared = shared or (variable is not None and variable.space == "shared")
    return Address(base, pattern.offsets if pattern else None, operand.offset, shared, variable)


def computed(base: Value, shared: bool) -> Address:
    return Address(base, None if base.width else UNIFORM.offsets, 0, shared)


class Access:
    """One instruction's access of `count` elements of an LLVM type in each lane."""

    def __init__(self, thread: Thread, address: Address, kind: str, count: int, flags: int = 0) -> None:
        self.thread, self.code, self.address = thread, thread.code, address
        self.kind, self.count, self.flags = kind, count, flags
        self.item = size_of(kind) // 8
        self.size = self.item * count
        self.scalar = not address.base.width and address.offsets == UNIFORM.offsets
        variable = address.variable
        self.is_safe = thread.mode.trusted or bool(
            variable
            and self.scalar
            and (variable.space in ("param", "local") or (variable.space == "const" and not flags & WRITES))
            and 0 <= address.extra <= variable.size - self.size
        )

    def _register(self) -> tuple[Value, Value]:
        """Its tag, and the range that it remembers."""
        context = self.thread.context
        site = context.site(self.thread.place)
        slot = 2 * site % state.FUNCTION_RANGES + (self.flags & WRITES)
        if self.thread.is_kernel and not context.mode.checked:
            slot, context.ranges = context.ranges, context.ranges + 1
        tag = self.code.constant(4 * site + self.flags, "i64")
        if context.mode.counting:
            addresses = self._spilled("addresses", self._every_lane())
            active = self.thread.active.resize(64)
            context.support(self.code, "count", self.thread.worker, addresses, self.size, tag, active)
        return tag, self.thread.worker.at(state.WORKER.size + state.RANGE_BYTES * slot)

    def _absolute(self, base: Value) -> Value:
        absolute = base.resize(64, signed=True) + self.address.extra
        return absolute + self.thread.own("shared").load("i64") if self.address.shared else absolute

    def _every_lane(self) -> Value:
        base, offsets = self.address.base, self.address.offsets
        if base.width or not self.thread.width:
            return self._absolute(base)
        return self._absolute(base) + self.code.vector(offsets or (), "i64")

    def _spilled(self, purpose: str, value: Value | None = None) -> Value:
        """Scratch memory for a warp's worth of the widest access."""
        scratch = self.code.scratch(purpose, f"[{WARP * gathers.WIDEST * 2} x i8]")
        if value:
            scratch.store(value)
        return scratch

    def _pointer(self) -> Value:
        """For one thread, or for a warp whose lanes share the address."""
        if self.is_safe and self.address.variable:
            return self.thread.pointer_to(self.address.variable).at(self.address.extra)
        absolute = self._absolute(self.address.base)
        if self.is_safe:
            return absolute.as_pointer()
        tag, known = self._register()
        thread = self.thread
        return gathers.allowed(thread.context, thread.worker, known, tag, absolute, self.size, thread.faulted)

    def _pattern_fits(self, known: Value, offsets: Sequence[int]) -> tuple[Value, Value]:
        """The lowest lane's pointer, and whether all lanes follow the pattern inside the known range."""
        base, follows = self.address.base, self.code.constant(1, "i1")
        if base.width:
            first = base.lane(0) - offsets[0]
            agree = base.equals(first + self.code.vector(offsets, base.kind)).as_mask()
            base, follows = first, (agree | ~self.thread.active).equals(-1)
        lowest = self._absolute(base) + min(offsets)
        span = max(offsets) - min(offsets) + self.size
        return lowest.as_pointer(), follows & gathers.inside(known, lowest, self.size, span)

    def _by_lanes(self, name: str, known: Value, tag: Value, values: Value) -> None:
        addresses = self._spilled("addresses", self._every_lane())
        status = self.code.call(name, [self.thread.worker, known, tag, self.thread.active, addresses, values])
        self.code.leave_if(status.differs(0), self.thread.faulted)

    def load(self, volatile: bool = False) -> list[Value]:
        code = self.code
        if self.scalar:
            pointer = self._pointer()
            return [pointer.at(n * self.item).load(self.kind, 0, volatile) for n in range(self.count)]
        (tag, known), offsets, ways = self._register(), self.address.offsets, []
        pieces = offsets and self._pieces(offsets)
        if offsets and pieces:
            pointer, fits = self._pattern_fits(known, offsets)
            code.branch(fits, quick := code.new_label(), slow := code.new_label(), MOSTLY)
            code.begin(quick)
            ways.append((self._load_pieces(pointer, offsets, pieces), code.label))
            code.jump(done := code.new_label())
            code.begin(slow)
        self._by_lanes(f"{SUPPORT}gather{self.size}", known, tag, values := self._spilled("values"))
        loaded = values.load(self.kind, WARP * self.count)
        if ways:
            ways.append((loaded, code.label))
            code.jump(done)
            code.begin(done)
            loaded = code.merge(ways)
        return self._by_element(loaded)

    def _by_element(self, by_lane: Value) -> list[Value]:
        if self.count == 1:
            return [by_lane]
        return [by_lane.shuffle(range(n, WARP * self.count, self.count)) for n in range(self.count)]

    def _by_lane(self, elements: Sequence[Value]) -> Value:
        """Each lane's elements side by side, as they lie in memory."""
        whole = _joined([each.spread(WARP) for each in elements])
        count = len(elements)
        return (
            whole.shuffle(n % count * WARP + n // count for n in range(WARP * count)) if count > 1 else whole
        )

    def _elements(self, offsets: Sequence[int]) -> list[int]:
        """Those that the lanes want, in order, counted from the lowest."""
        lowest = min(offsets)
        return [(offset - lowest) // self.item + n for offset in offsets for n in range(self.count)]

    def _pieces(self, offsets: Sequence[int]) -> list[range] | None:
        """A few runs of elements that hold all that the pattern wants, and nothing past its last."""
        if any((offset - offsets[0]) % self.size for offset in offsets):
            return None
        wanted = sorted(set(self._elements(offsets)))
        end, pieces = wanted[-1] + 1, [range(0)]
        if end == len(wanted) >= WARP:
            return [range(end)]
        for position, first in enumerate(wanted):
            if first not in pieces[-1]:
                lonely = position + 1 == len(wanted) or wanted[position + 1] >= first + _PIECE
                start = first if lonely else max(min(first, end - _PIECE), 0)
                pieces.append(range(start, start + 1 if lonely else min(start + _PIECE, end)))
        return pieces[1:] if len(pieces) <= _MOST_PIECES + 1 else None

    def _load_pieces(self, pointer: Value, offsets: Sequence[int], pieces: list[range]) -> Value:
        size, loaded = max(_PIECE, len(pieces[0])), []
        position: dict[int, int] = {}
        for number, piece in enumerate(pieces):
            vector = pointer.at(piece.start * self.item).load(self.kind, len(piece))
            loaded.append(vector.shuffle(n % len(piece) for n in range(size)))
            position |= {element: number * size + element - piece.start for element in piece}
        return _joined(loaded).shuffle(position[element] for element in self._elements(offsets))

    def store(self, values: Sequence[Value], volatile: bool = False) -> None:
        code = self.code
        if self.scalar and not any(value.width for value in values):
            pointer = self._pointer()
            for n, value in enumerate(values):
                pointer.at(n * self.item).store(value, volatile)
            return
        (tag, known), offsets, by_lane = self._register(), self.address.offsets, self._by_lane(values)
        done = code.new_label()
        if offsets and self._elements(offsets) == [*range(WARP * self.count)] and self._pieces(offsets):
            pointer, fits = self._pattern_fits(known, offsets)
            with code.when(fits & self.thread.active.equals(-1), MOSTLY):
                pointer.store(by_lane)
                code.jump(done)
                code.begin(code.new_label())
        self._by_lanes(f"{SUPPORT}scatter{self.size}", known, tag, self._spilled("values", by_lane))
        code.jump(done)
        code.begin(done)

    def update(self, name: str, change: Callable[..., Value], operands: Sequence[Value]) -> list[Value]:
        """An atomic. `change(old, *operands)` gives an element's new value; `name` identifies it."""
        thread, mode = self.thread, self.thread.mode
        locked = not self.address.shared and not mode.checked
        loop = f"{name}.{locked}"
        if loop not in thread.context.listing.functions:
            each = len(operands) // self.count
            gathers.define_update(thread.context, loop, self.kind, self.count, each, change, locked)
        tag, known = (self.code.constant(0, "i64"), thread.worker) if mode.trusted else self._register()
        values = self._spilled("values", self._by_lane(operands) if thread.width else None)
        for n, operand in enumerate(() if thread.width else operands):
            values.at(n * self.item).store(operand)
        self._by_lanes(loop, known, tag, values)
        if thread.width:
            return self._by_element(values.load(self.kind, WARP * self.count))
        return [values.at(n * self.item).load(self.kind) for n in range(self.count)]


def _joined(vectors: list[Value]) -> Value:
    """One after another. They have one length, and the last may be repeated as padding."""
    while len(vectors) > 1:
        pairs: Any = zip(vectors[::2], [*vectors[1::2], vectors[-1]], strict=False)
        vectors = [left.shuffle(range(2 * left.width), right) for left, right in pairs]
    return vectors[0]


def load(thread: Thread, address: Address, kind: str, count: int = 1) -> list[Value]:
    return Access(thread, address, kind, count).load()


def store(thread: Thread, address: Address, values: Sequence[Value]) -> None:
    Access(thread, address, values[0].kind, len(values), WRITES).store(values)
