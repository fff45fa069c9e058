"""The tests of an address, and the loops over a warp's lanes for accesses that have no pattern.

Each loop is `i32 f(worker, known range, tag, active lanes, addresses, values)`, and gives a `State`.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rtkernels.runtime.ptx.context import SUPPORT, Context
from rtkernels.runtime.ptx.lanes import WARP
from rtkernels.runtime.ptx.llvm import MOSTLY, RARELY, Code, Value, size_of
from rtkernels.runtime.ptx.state import State

WIDEST = 32  # bytes that one lane moves at once
SIZES = (1, 2, 4, 8, 16, WIDEST)
LOCKS, LOCK_BYTES = 1024, 64
_STRIPE_BITS = 16  # one lock guards 64 KB, so that a warp's atomics usually need only one
_LANES_WORTH_A_VECTOR = 8


def inside(known: Value, address: Value, alignment: int, span: int) -> Value:
    begin, end = known.load("i64"), known.at(8).load("i64")
    return (address >= begin) & (address <= end - span) & (address & alignment - 1).equals(0)


def allowed(
    context: Context,
    worker: Value,
    known: Value,
    tag: Value,
    address: Value,
    size: int,
    faulted: str,
    lane: Value | int = 0,
) -> Value:
    """The pointer to use for one thread's access. After a fault, control goes to the label `faulted`."""
    code, checked = address.code, context.mode.checked
    if not checked:
        fits, before = inside(known, address, size, size), code.label
        code.branch(fits, done := code.new_label(), missed := code.new_label(), MOSTLY)
        code.begin(missed)
    found = context.support(code, "check" if checked else "resolve", worker, address, size, tag, known, lane)
    code.leave_if(found.equals(0), faulted)
    if checked:
        return found.as_pointer()
    after = code.label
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

    def address(self, lane: Value | int) -> Value:
        return self.addresses.at(lane * 8).load("i64")

    def pointer(self, lane: Value) -> Value:
        if not self.context.mode.trusted or self.code.is_exported:
            where = self.worker, self.known, self.tag, self.address(lane)
            return allowed(self.context, *where, self.size, self.faulted, lane)
        return self.address(lane).as_pointer()

    @contextmanager
    def finishing_if(self, condition: Value) -> Iterator[None]:
        with self.code.when(condition):
            yield
            self.code.finish(State.FINISHED)
            self.code.begin(self.code.new_label())

    def end(self, clean_up: Callable[[], None] = lambda: None) -> None:
        clean_up()
        self.code.finish(State.FINISHED)
        self.code.begin(self.faulted)
        clean_up()
        self.code.finish(State.FAULTED)


def define_gather_and_scatter(context: Context, size: int) -> None:
    """They are the same for every kernel, so the scheduler's module holds them."""
    kind = f"i{8 * size}"
    for name in ("gather", "scatter"):
        loop = _Loop(context, f"{SUPPORT}{name}{size}", size, "")
        code, active, reads = loop.code, loop.active, name == "gather"
        with code.when(active.intrinsic("ctpop") >= _LANES_WORTH_A_VECTOR):
            addresses, leader = (
                loop.addresses.load("i64", WARP),
                active.intrinsic("cttz", flag="true").resize(64),
            )
            first = loop.address(leader) - leader * size
            agree = addresses.equals(first + code.vector(range(0, WARP * size, size), "i64")).as_mask()
            in_a_row = (agree | ~active if reads else agree & active).equals(-1)
            with loop.finishing_if(in_a_row & inside(loop.known, first, size, WARP * size)):
                source, target = (first.as_pointer(), loop.values)[:: 1 if reads else -1]
                target.store(source.load("i8", WARP * size))
            if reads:
                safe = active.as_truths().choose(addresses, loop.address(leader))
                with loop.finishing_if(inside(loop.known, safe, size, size).as_mask().equals(-1)):
                    _gather_all(loop, safe, kind)
        for lane in code.each_lane(active):
            source, target = (loop.pointer(lane), loop.values.at(lane * size))[:: 1 if reads else -1]
            target.store(source.load(kind))
        loop.end()


def _gather_all(loop: _Loop, addresses: Value, kind: str) -> None:
    """Builds whole vectors, since a wide load of many narrow stores stalls the processor."""
    code, at_once = loop.code, max(1, min(WARP, 32 // loop.size))
    loop.addresses.store(addresses, volatile=True)
    for first in range(0, WARP, at_once):
        vector = Value(code, kind, at_once, "poison")
        for n in range(at_once):
            item = loop.addresses.at(8 * (first + n)).load("ptr", volatile=True).load(kind)
            vector = code.emit(kind, at_once, f"insertelement {vector}, {item}, i32 {n}")
        loop.values.at(first * loop.size).store(vector)


def define_update(
    context: Context, name: str, kind: str, count: int, each: int, change: Callable[..., Value], locked: bool
) -> None:
    """`values` has `each` operands for each of a lane's `count` elements, and gets the old elements.

    A plain update under a lock that a whole warp shares costs far less than the processor's own atomics.
    """
    item = size_of(kind) // 8
    loop = _Loop(context, name, item * count, "internal")
    code = loop.code
    held = code.slot("ptr", first=code.reserve("i32"))

    def release() -> None:
        if locked:
            code.line(f"store atomic i32 0, {held.get()} release, align 4")

    stripe = code.slot("i64", first=-1)
    for lane in code.each_lane(loop.active):
        pointer = loop.pointer(lane)
        if locked:
            wanted = pointer.as_address() >> _STRIPE_BITS
            with code.when(wanted.differs(stripe.get()), RARELY):
                release()
                lock = code.symbol(f"{SUPPORT}locks").at((wanted & LOCKS - 1) * LOCK_BYTES)
                _acquire(lock)
                held.set(lock)
                stripe.set(wanted)
        for n in range(count):
            own = loop.values.at((lane * count + n) * (each * item))
            operands = [own.at(k * item).load(kind) for k in range(each)]
            old = pointer.at(n * item).load(kind)
            pointer.at(n * item).store(change(old, *operands))
            loop.values.at((lane * count + n) * item).store(old)
    loop.end(release)


def _acquire(lock: Value) -> None:
    code = lock.code
    attempt, watch, done = code.new_label(), code.new_label(), code.new_label()
    code.jump(attempt)
    code.begin(attempt)
    code.branch(code.emit("i32", 0, f"atomicrmw xchg {lock}, i32 1 acquire").equals(0), done, watch, MOSTLY)
    code.begin(watch)
    code.branch(code.emit("i32", 0, f"load atomic i32, {lock} monotonic, align 4").equals(0), attempt, watch)
    code.begin(done)
