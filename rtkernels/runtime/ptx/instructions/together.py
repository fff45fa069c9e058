"""What threads do together: barriers, and the operations across a warp.

A warp that runs in step has every lane's value at hand. A thread that runs alone offers its values at a stop,
and afterwards finds those of its whole warp in the worker's `received`.
"""

from __future__ import annotations

import operator
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from rtkernels.runtime.ptx.context import Context, field
from rtkernels.runtime.ptx.instructions import integers
from rtkernels.runtime.ptx.instructions.step import Step, Table, nothing
from rtkernels.runtime.ptx.lanes import WARP
from rtkernels.runtime.ptx.llvm import Value
from rtkernels.runtime.ptx.parser import Instruction
from rtkernels.runtime.ptx.state import UNIT, Fault, State
from rtkernels.runtime.ptx.thread import Thread

_WITH_A_MEMBER_MASK = ("shfl", "vote", "match", "redux", "elect", "bar")
_REDUCTIONS: dict[str, Callable[..., Value]] = {
    "add": operator.add,
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
}


def offered(step: Step) -> list[Value]:
    """The 32-bit words that each lane hands to the others."""
    name = step.instruction.name
    if name == "mma" or (name == "wmma" and step.has("mma")):
        return [word for factor in step.sources[:2] for word in step.read_all(factor, "b32")]
    if name == "vote":
        return [step.read(0, "pred").resize(32)]
    if name == "ldmatrix":
        whole = step.thread.read(step.sources[0], "b64")
    elif name == "match":
        whole = step.read(0).resize(64)
    else:
        return [step.read(0, "b32")] if name in ("shfl", "redux") else []
    return [whole.resize(32), (whole >> 32).resize(32)]


def prepare_stop(thread: Thread, stop: Instruction) -> State:
    """Tells the scheduler what the unit waits for. The stop holds the instruction that follows it."""
    if stop.name == "pause":
        return State.PAUSED
    thread.place, code = stop.place, thread.code
    step = Step(thread, Instruction(stop.modifiers[0], stop.modifiers[1:], stop.operands, stop.place))

    def tell(name: str, value: Value | int) -> None:
        value = value.lane(0).resize(64) if isinstance(value, Value) else code.constant(value, "i64")
        field(thread.unit, UNIT, name).store(value)

    tell("site", thread.context.site(stop.place))
    if stop.name == "wait":
        reduction = step.has("popc", "and", "or")
        tell("barrier", step.read(0, "u32") & 15)
        tell("members", step.read(1, "u32") if len(step.sources) - bool(reduction) > 1 else 0)
        vote = step.read(-1, "pred") if reduction else code.constant(0, "i1")
        tell("votes", ((~vote if reduction == "and" else vote).as_mask() & thread.active).intrinsic("ctpop"))
        return State.PASSING_BARRIER if step.has("arrive") else State.AT_BARRIER
    if step.instruction.name == "activemask":
        return State.AT_ACTIVE_MASK
    members, words = _members(step), offered(step)
    if thread.mode.checked:
        thread.fail(Fault.NOT_A_MEMBER, (members >> thread.lane_number() & 1).equals(0))
    tell("members", members)
    tell("words", len(words))
    for n, word in enumerate(words):
        field(thread.unit, UNIT, "offered").at(4 * n).store(word)
    return (
        State.AT_WARP_BARRIER if step.instruction.name in ("bar", "wmma", "ldmatrix") else State.AT_EXCHANGE
    )


def _members(step: Step) -> Value:
    if step.instruction.name not in _WITH_A_MEMBER_MASK:
        return step.code.constant(-1, "i32")
    if not step.has("sync") and "sync" not in step.instruction.modifiers:
        raise step.lacks()
    return step.read(-1, "b32")


def in_kernel(step: Step) -> Thread:
    if not step.thread.is_kernel:
        raise step.lacks("threads that wait in a function which is called through a pointer, or by itself")
    return step.thread


def received(step: Step) -> Value:
    """A pointer to the offered words: all lanes' first, then all lanes' second, and so on."""
    thread = in_kernel(step)
    for n, word in enumerate(offered(step) if thread.width else ()):
        thread.own("received").at(4 * WARP * n).store(word.spread(WARP))
    return thread.own("received")


def _present(step: Step) -> Value:
    """The lanes that take part with this one."""
    thread = in_kernel(step)
    return _members(step) & thread.active if thread.width else field(thread.unit, UNIT, "members").load("i32")


def pick(context: Context, words: Value, lane: Value) -> Value:
    """For each lane, the word of the lane that it names."""
    if not lane.width:
        return words.at((lane & 31).resize(64) * 4).load("i32")
    code = words.code
    (lanes := code.scratch("picked", f"[{WARP} x i32]")).store(lane & 31)
    context.support(code, "pick_words", words, lanes)
    return lanes.load("i32", WARP)


def _source_lane(mode: str, lane: Any, distance: Any, limits: Any) -> tuple[Any, Any]:
    """And whether it is in range. The operands are all `Value`s, or all NumPy's."""
    distance, segment = distance & 31, limits >> 8 & 31
    first = lane & segment
    bound = first | limits & 31 & ~segment
    source = {
        "up": lambda: lane - distance,
        "down": lambda: lane + distance,
        "bfly": lambda: lane ^ distance,
        "idx": lambda: first | distance & ~segment,
    }[mode]()
    return source, source >= bound if mode == "up" else source <= bound


def _shuffle(step: Step) -> None:
    thread, mode, (_, distance, limits, *_) = (
        in_kernel(step),
        step.has("up", "down", "bfly", "idx"),
        step.sources,
    )
    _members(step)
    if thread.width and isinstance(distance, int) and isinstance(limits, int):
        sources, within = _source_lane(mode, np.arange(WARP), distance, limits)
        result = step.read(0).spread(WARP).shuffle(np.where(within, sources, np.arange(WARP)).tolist())
        in_range = step.code.vector(within.astype(int).tolist(), "i1")
    else:
        whole_warp = mode == "idx" and limits == 31  # then the lane's own number does not matter
        lane = step.code.constant(0, "i32") if whole_warp else thread.lane_number()
        source, in_range = _source_lane(mode, lane, step.read(1), step.read(2))
        result = pick(thread.context, received(step), in_range.choose(source, lane))
    step.write(result)
    step.write(in_range, 1)


def _vote(step: Step) -> None:
    mode, present = step.has("all", "any", "uni", "ballot"), _present(step)
    truths = step.read(0, "pred") if step.thread.width else received(step).load("i32", WARP).differs(0)
    yes = truths.as_mask() & present
    every, none = yes.equals(present), yes.equals(0)
    step.write({"all": every, "any": ~none, "uni": every | none, "ballot": yes}[mode])


def _fold(step: Step, first: Value, combine: Callable[[Value, Value, Value], Value]) -> Value:
    """`combine(total, lane, pointer to its first word)`, over the lanes that take part."""
    present, words = _present(step), received(step)
    total = step.code.slot("i32", max(present.width, first.width), first)
    for lane in step.code.each_lane(step.code.constant(-1, "i32")):
        counts = (present >> lane.resize(32)).resize(1)
        total.set(counts.choose(combine(total.get(), lane.resize(32), words.at(lane * 4)), total.get()))
    return total.get()


def _match(step: Step) -> None:
    low, high = offered(step)

    def note(same: Value, lane: Value, word: Value) -> Value:
        equal = low.equals(word.load("i32")) & high.equals(word.at(4 * WARP).load("i32"))
        return same | equal.resize(32) << lane

    same = _fold(step, step.code.constant(0, "i32").spread(step.thread.width), note)
    agreed = same.equals(_present(step))
    step.write(same if step.has("any", "all") == "any" else agreed.choose(same, 0))
    step.write(agreed, 1)


def _reduce(step: Step) -> None:
    name = step.has(*_REDUCTIONS, "min", "max")
    if step.kind == "f32":
        raise step.lacks()
    function = _REDUCTIONS.get(name) or partial(integers.extreme, name, step.signed)
    lowest = 2**31 if step.signed else 0
    neutral = step.code.constant({"and": -1, "min": lowest - 1, "max": lowest}.get(name, 0), "i32")
    step.write(_fold(step, neutral, lambda total, _, word: function(total, word.load("i32"))))


def _active_mask(step: Step) -> None:
    thread = in_kernel(step)
    step.write(thread.active if thread.width else field(thread.unit, UNIT, "members").load("i32"))


def _elect(step: Step) -> None:
    leader = _present(step).intrinsic("cttz", flag="false")
    step.write(leader)
    step.write(leader.equals(step.thread.lane_number()), 1)


def _barrier(step: Step) -> None:
    """The waiting was done at the stop before it."""
    thread, reduction = in_kernel(step), step.has("popc", "and", "or")
    if "cluster" in step.instruction.modifiers:
        raise step.lacks()
    nothing(step)
    if reduction:
        votes = field(thread.unit, UNIT, "votes").load("i32")
        step.write({"popc": votes, "and": votes.equals(0), "or": votes.differs(0)}[reduction])


TABLE: Table = {
    "bar": _barrier,
    "barrier": _barrier,
    "shfl": _shuffle,
    "vote": _vote,
    "match": _match,
    "redux": _reduce,
    "activemask": _active_mask,
    "elect": _elect,
}
