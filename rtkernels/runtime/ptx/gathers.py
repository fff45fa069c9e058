"""The tests of an address, and the loops over a warp's lanes for accesses that have no pattern.

Each loop is `i32 f(worker, known range, tag, active lanes, addresses, values)`, and gives a `State`.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

from rtkernels.runtime.ptx.context import SUPPORT, Context
from rtkernels.runtime.ptx.lanes import WARP
from rtkernels.runtime.ptx.llvm import MOSTLY, RARELY, Code, Value, joined, size_of
from rtkernels.runtime.ptx.state import State

WIDEST = 32  # bytes that one lane moves at once
SIZES = (1, 2, 4, 8, 16, WIDEST)
LOCKS, LOCK_BYTES = 1024, 64
_STRIPE_BITS = 16  # one lock guards 64 KB, so that a warp's atomics usually need only one
_LANES_WORTH_A_VECTOR = 8


def inside(known: Value, address: Value, alignment: int, span: int) -> Value:
    """Whether that many bytes from an aligned address lie in the known range. For a vector, in every lane."""
    begin, last = known.load("i64"), known.at(8).load("i64") - span
    if address.width:  # one test of many sign bits costs far less than many comparisons
        return (((address - begin) | (last - address)).any_bits() >= 0) & (
            address.any_bits() & alignment - 1
        ).equals(0)
    return (address >= begin) & (address <= last) & (address & alignment - 1).equals(0)


def allowed(fits: Value, address: Value, resolve: Callable[[], Value]) -> Value:
    """The pointer for one thread's access: its own address if that fits, or else the scheduler's."""
    code, before = address.code, address.code.label
    code.branch(fits, done := code.new_label(), missed := code.new_label(), MOSTLY)
    code.begin(missed)
    found, after = resolve(), code.label
    code.jump(done)
    code.begin(done)
    return code.merge([(address, before), (found, after)]).as_pointer()


class _Loop:
    def __init__(self, context: Context, name: str, size: int, linkage: str) -> None:
        self.context, self.size = context, size
        types = ["ptr", "ptr", "i64", "i32", "ptr noalias", "ptr noalias"]
        self.code = Code(context.listing, name, "i32", types, linkage)
        self.code.attributes += " noinline"
        self.worker, self.known, self.tag, self.active, self.addresses, self.values = self.code.parameters
        self.faulted = self.code.new_label()

    def address(self, lane: Value) -> Value:
        return self.addresses.at(lane * 8).load("i64")

    def tested(self, lane: Value) -> Value:
        """One lane's pointer."""
        address, checked = self.address(lane), self.context.mode.checked

        def resolve() -> Value:
            given = self.worker, address, self.size, self.tag, self.known, lane
            found = self.context.support(self.code, "check" if checked else "resolve", *given)
            self.code.leave_if(found.equals(0), self.faulted)
            return found

        if checked:
            return resolve().as_pointer()
        return allowed(inside(self.known, address, self.size, self.size), address, resolve)

    @contextmanager
    def finishing_if(self, condition: Value) -> Iterator[None]:
        with self.code.when(condition):
            yield
            self.code.finish(State.FINISHED)
            self.code.begin(self.code.new_label())

    def if_all_inside(self) -> Iterator[None]:
        """A loop of one turn, which ends the function, or of none. In it, even idle lanes are inside."""
        code, active = self.code, self.active
        with code.when(active.intrinsic("ctpop") >= _LANES_WORTH_A_VECTOR):
            with code.when(active.differs(-1)):
                busy = (active.resize(64) & code.vector([1 << lane for lane in range(WARP)], "i64")).differs(
                    0
                )
                leader = self.address(active.intrinsic("cttz", flag="true").resize(64))
                self.addresses.store(busy.choose(self.addresses.load("i64", WARP), leader))
            with self.finishing_if(
                inside(self.known, self.addresses.load("i64", WARP), self.size, self.size)
            ):
                yield


def define_gather_and_scatter(context: Context, size: int) -> None:
    """They are the same for every kernel, so the scheduler's module holds them."""
    for name in ("gather", "scatter"):
        loop = _Loop(context, f"{SUPPORT}{name}{size}", size, "")
        code, active, reads = loop.code, loop.active, name == "gather"

        def move(memory: Value, own: Value, count: int = size, reads: bool = reads) -> None:
            (own if reads else memory).store((memory if reads else own).load("i8", count))

        first, last = loop.addresses.load("i64"), loop.addresses.at(8 * (WARP - 1)).load("i64")
        may_be_a_row = (last - first).equals((WARP - 1) * size) & (reads or active.equals(-1))
        with code.when(may_be_a_row & inside(loop.known, first, size, WARP * size)):
            rest = loop.addresses.load("i64", WARP) - code.vector(range(0, WARP * size, size), "i64")
            with loop.finishing_if((rest ^ first).any_bits().equals(0)):
                move(first.as_pointer(), loop.values, WARP * size)
        for _ in loop.if_all_inside():
            if reads:
                _gather_all(loop)
            for lane in () if reads else code.each_lane(active):
                move(loop.address(lane).as_pointer(), loop.values.at(lane * size))
        for lane in code.each_lane(active):
            move(loop.tested(lane), loop.values.at(lane * size))
        code.finish(State.FINISHED)
        code.begin(loop.faulted)
        code.finish(State.FAULTED)


def _gather_all(loop: _Loop) -> None:
    """Builds whole vectors, since a wide load of many narrow stores stalls the processor."""
    at_once = WIDEST // loop.size
    kind, count = ("i64", loop.size // 8) if loop.size >= 8 else (f"i{8 * loop.size}", 1)
    for first in range(0, WARP, at_once):
        pointers = [loop.addresses.at(8 * (first + n)).load("ptr", volatile=True) for n in range(at_once)]
        loop.values.at(first * loop.size).store(joined([each.load(kind, count) for each in pointers]))


class Update(NamedTuple):
    """An atomic on some elements of an LLVM type. `change(old, *operands)` gives the new ones."""

    name: str
    kind: str
    elements: int
    operands: int  # for each element
    change: Callable[..., Value]
    gives_old: bool

    @property
    def is_a_sum(self) -> bool:
        """Of whole registers, and not of halves."""
        return self.name.startswith("add") and "16" not in self.name


def define_update(context: Context, name: str, update: Update, locked: bool, by_warp: bool) -> None:
    """`values` has each lane's operands, and gets the old elements.

    A plain update under a lock that a whole warp shares costs far less than the processor's own atomics.
    """
    size, width = size_of(update.kind) // 8 * update.elements, update.elements * (update.elements > 1)
    loop = _Loop(context, name, size, "internal")
    code = loop.code
    held, stripe = code.slot("ptr", first=code.reserve("i32")), code.slot("i64", first=-1)

    def release() -> None:
        if locked:
            code.line(f"store atomic i32 0, {held.get()} release, align 4")

    def update_lanes(pointer_of: Callable[[Value], Value]) -> None:
        for lane in code.each_lane(loop.active):
            pointer, own = pointer_of(lane), loop.values.at(lane * (size * update.operands))
            wanted = pointer.as_address() >> _STRIPE_BITS
            with code.when(wanted.differs(stripe.get()) & locked, RARELY):
                release()
                held.set(lock := code.symbol(f"{SUPPORT}locks").at((wanted & LOCKS - 1) * LOCK_BYTES))
                stripe.set(wanted)
                _acquire(lock)
            old = pointer.load(update.kind, width)
            pointer.store(
                update.change(
                    old, *[own.at(n * size).load(update.kind, width) for n in range(update.operands)]
                )
            )
            if update.gives_old:
                loop.values.at(lane * size).store(old)
        release()

    def untested(lane: Value) -> Value:
        return loop.address(lane).as_pointer()

    for _ in loop.if_all_inside() if by_warp else ():
        update_lanes(untested)
    update_lanes(untested if context.mode.trusted else loop.tested)
    code.finish(State.FINISHED)
    code.begin(loop.faulted)
    release()
    code.finish(State.FAULTED)


def _acquire(lock: Value) -> None:
    code = lock.code
    attempt, watch, done = code.new_label(), code.new_label(), code.new_label()
    code.jump(attempt)
    code.begin(attempt)
    code.branch(code.emit("i32", 0, f"atomicrmw xchg {lock}, i32 1 acquire").equals(0), done, watch, MOSTLY)
    code.begin(watch)
    code.branch(code.emit("i32", 0, f"load atomic i32, {lock} monotonic, align 4").equals(0), attempt, watch)
    code.begin(done)
