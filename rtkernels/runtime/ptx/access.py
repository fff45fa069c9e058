"""Loads, stores and atomics, each behind a test that keeps it inside the memory that the launch was given.

Each access remembers the range of addresses that it last fell into, so the usual test is two comparisons.
Otherwise the scheduler's `resolve` finds the range, or records a fault. A warp whose addresses have a pattern
is tested once and moves whole vectors; any other goes to the loops in `gathers`.

After a fault, a warp skips the access and runs on to its next stop or loop. If it could leave at any access,
LLVM would put off all arithmetic until after the last one, and spill everything that it had loaded.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from rtkernels.runtime.ptx import gathers, state
from rtkernels.runtime.ptx.context import SUPPORT
from rtkernels.runtime.ptx.lanes import UNIFORM, WARP
from rtkernels.runtime.ptx.llvm import MOSTLY, Value, joined, size_of
from rtkernels.runtime.ptx.neighbours import Neighbours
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
    pattern = thread.pattern(operand.base) or (likely and likely.of(operand.base) if base.width else UNIFORM)
    variable = operand.base if isinstance(operand.base, Variable) else None
    shared = shared or (variable is not None and variable.space == "shared")
    return Address(base, pattern.offsets if pattern else None, operand.offset, shared, variable)


def computed(base: Value, shared: bool) -> Address:
    return Address(base, None if base.width else UNIFORM.offsets, 0, shared)


class Access:
    """One instruction's access of `count` elements of an LLVM type in each lane."""

    def __init__(
        self,
        thread: Thread,
        address: Address,
        kind: str,
        count: int,
        flags: int = 0,
        group: Neighbours | None = None,
    ) -> None:
        self.thread, self.code, self.address = thread, thread.code, address
        self.kind, self.count, self.flags = kind, count, flags
        self.item = size_of(kind) // 8
        self.size = self.item * count
        self.group = group or Neighbours(address.extra, address.extra)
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
        thread, context = self.thread, self.thread.context
        site = context.site(thread.place)
        tag = self.code.constant(4 * site + self.flags, "i64")
        if context.mode.counting:
            addresses = self._spilled("addresses", self._every_lane())
            context.support(
                self.code, "count", thread.worker, addresses, self.size, tag, thread.active.resize(64)
            )
        if not self.group.known:
            slot = 2 * site % state.FUNCTION_RANGES + (self.flags & WRITES)
            if thread.is_kernel and not context.mode.checked:
                slot, context.ranges = context.ranges, context.ranges + 1
            self.group.known = thread.worker.at(state.WORKER.size + state.RANGE_BYTES * slot)
        return tag, self.group.known

    def _absolute(self, base: Value, extra: int) -> Value:
        absolute = base.resize(64, signed=True) + extra
        return absolute + self.thread.own("shared").load("i64") if self.address.shared else absolute

    def _every_lane(self) -> Value:
        absolute = self._absolute(self.address.base, self.address.extra)
        if absolute.width or not self.thread.width:
            return absolute
        return absolute + self.code.vector(self.address.offsets or (), "i64")

    def _spilled(self, purpose: str, value: Value | None = None) -> Value:
        """Scratch memory for a warp's worth of the widest access."""
        scratch = self.code.scratch(purpose, f"[{WARP * gathers.WIDEST} x i8]")
        if value:
            scratch.store(value)
        return scratch

    def _fits(self, known: Value, offsets: Sequence[int]) -> tuple[Value, Value]:
        """The lowest lane's address, and whether all lanes follow the pattern inside the known range."""
        base, group = self.address.base, self.group
        if not group.test:
            follows = self.code.constant(1, "i1")
            if base.width:
                rest = base - self.code.vector(offsets, base.kind)
                base = rest.lane(0)
                follows = (rest ^ base).any_bits().equals(0)
            lowest = self._absolute(base, group.first + min(offsets))
            span = group.last - group.first + max(offsets) - min(offsets) + self.size
            group.test = lowest, follows & gathers.inside(known, lowest, self.size, span)
        return group.test[0] + (self.address.extra - group.first), group.test[1]

    def _pointer(self) -> Value:
        """For one thread, or for a warp whose lanes share the address."""
        thread, (base, extra) = self.thread, (self.address.base, self.address.extra)
        if self.is_safe and self.address.variable:
            return thread.pointer_to(self.address.variable).at(extra)
        if self.is_safe:
            return self._absolute(base, extra).as_pointer()
        tag, known = self._register()

        def resolve(name: str = "resolve") -> Value:
            address = self._absolute(base, extra)
            found = thread.context.support(self.code, name, thread.worker, address, self.size, tag, known, 0)
            if thread.width:
                return found.equals(0).choose(self._spilled("values").as_address(), found)
            self.code.leave_if(found.equals(0), thread.faulted)
            return found

        if thread.mode.checked:
            return resolve("check").as_pointer()
        address, fits = self._fits(known, [0])
        return gathers.allowed(fits, address, resolve)

    def _by_lanes(
        self, name: str, known: Value, tag: Value, values: Value, active: Value | None = None
    ) -> None:
        addresses, lanes = self._spilled("addresses", self._every_lane()), active or self.thread.active
        status = self.code.call(name, [self.thread.worker, known, tag, lanes, addresses, values])
        if not self.thread.width:
            self.code.leave_if(status.differs(0), self.thread.faulted)

    def load(self, volatile: bool = False) -> list[Value]:
        code = self.code
        if self.scalar:
            pointer = self._pointer()
            return [pointer.at(n * self.item).load(self.kind, 0, volatile) for n in range(self.count)]
        (tag, known), offsets, ways = self._register(), self.address.offsets, []
        pieces = offsets and self._pieces(offsets)
        if offsets and pieces:
            address, fits = self._fits(known, offsets)
            code.branch(fits, quick := code.new_label(), slow := code.new_label(), MOSTLY)
            code.begin(quick)
            ways.append((self._load_pieces(address.as_pointer(), offsets, pieces), code.label))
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
        whole, count = joined([each.spread(WARP) for each in elements]), len(elements)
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
        return joined(loaded).shuffle(position[element] for element in self._elements(offsets))

    def store(self, values: Sequence[Value], volatile: bool = False) -> None:
        code = self.code
        if self.scalar and not any(value.width for value in values):
            pointer = self._pointer()
            for n, value in enumerate(values):
                pointer.at(n * self.item).store(value, volatile)
            return
        (tag, known), offsets, by_lane = self._register(), self.address.offsets, self._by_lane(values)
        done = code.new_label()
        if offsets and [offset - offsets[0] for offset in offsets] == [
            *range(0, WARP * self.size, self.size)
        ]:
            address, fits = self._fits(known, offsets)
            with code.when(fits & self.thread.active.equals(-1), MOSTLY):
                address.as_pointer().store(by_lane)
                code.jump(done)
                code.begin(code.new_label())
        self._by_lanes(f"{SUPPORT}scatter{self.size}", known, tag, self._spilled("values", by_lane))
        code.jump(done)
        code.begin(done)

    def update(self, update: gathers.Update, operands: Sequence[Value]) -> list[Value]:
        """An atomic, which gives the old elements."""
        thread, mode, active = self.thread, self.thread.mode, self.thread.active
        by_warp = bool(thread.width)
        if by_warp and self.scalar and update.is_a_sum and not update.gives_old:
            # All lanes add to one place, as in a reduction, so one update with their total will do.
            operands = [active.as_truths().choose(each, -0.0).total() for each in operands]
            by_warp, active = False, self.code.constant(1, "i32")
        locked = not self.address.shared and not mode.checked
        loop = f"{update.name}.{update.elements}.{update.gives_old}.{locked}.{by_warp}"
        if loop not in thread.context.listing.functions:
            gathers.define_update(thread.context, loop, update, locked, by_warp)
        tag, known = (self.code.constant(0, "i64"), thread.worker) if mode.trusted else self._register()
        values = self._spilled("values", self._by_lane(operands) if by_warp else None)
        for n, operand in enumerate(() if by_warp else operands):
            values.at(n * self.item).store(operand)
        self._by_lanes(loop, known, tag, values, active)
        if by_warp:
            return self._by_element(values.load(self.kind, WARP * self.count))
        return [values.at(n * self.item).load(self.kind) for n in range(self.count)]


def load(thread: Thread, address: Address, kind: str, count: int = 1) -> list[Value]:
    return Access(thread, address, kind, count).load()


def store(thread: Thread, address: Address, values: Sequence[Value]) -> None:
    Access(thread, address, values[0].kind, len(values), WRITES).store(values)
