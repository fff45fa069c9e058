"""Decides where threads stop so that others can run: at barriers, and where a GPU would keep them in step.

A stop ends its block. Its instruction is one of these, which are ours and not PTX's:

- `wait`, at a barrier of the whole block;
- `offer`, where a thread that runs alone hands values to its warp, and waits for it;
- `pause`, where the others get a turn, though the source does not ask for one.
"""

from __future__ import annotations

import re
from collections.abc import Sequence

from rtkernels.runtime.ptx import flow
from rtkernels.runtime.ptx.flow import Block
from rtkernels.runtime.ptx.parser import Instruction, Register

ACROSS_A_WARP = {"shfl", "vote", "match", "redux", "activemask", "elect", "mma", "wmma", "ldmatrix"}
_ORDERED = {"volatile", "acquire", "relaxed"}
_WAITING = [
    "bar",
    "barrier",
    *sorted(ACROSS_A_WARP),
    r"atom\S*\.(cas|exch)",
    r"ld\.(volatile|acquire|relaxed)",
]
WAITS = re.compile(rf"(?<![\w.$%])({'|'.join(_WAITING)})\.")  # finds where a function's text may wait


def is_across_a_warp(instruction: Instruction) -> bool:
    return instruction.name in ACROSS_A_WARP or instruction.modifiers[:1] == ["warp"]


def is_barrier(instruction: Instruction) -> bool:
    return instruction.name in ("bar", "barrier") and not {"warp", "cluster"} & {*instruction.modifiers}


def _polls(instruction: Instruction) -> bool:
    """Whether it reads memory as a thread does that waits for another, and makes no progress itself."""
    if instruction.name == "atom":
        numbers = [x for x in instruction.operands[2:] if not isinstance(x, (Register, list))]
        if "cas" in instruction.modifiers or "exch" in instruction.modifiers:
            return bool(numbers)
        return numbers == [0]
    return instruction.name == "ld" and bool(_ORDERED.intersection(instruction.modifiers))


def spinning_loops(blocks: Sequence[Block]) -> list[Block]:
    """The last blocks of the loops that end only once another thread has written something."""
    found = []
    for last in (block for block in blocks if block.loop):
        inside = [each for block in last.loop for each in block.instructions]
        polled = {register for each in inside if _polls(each) for register in each.written}
        for _ in range(2 if polled else 0):  # twice, for what one turn hands to the next
            for each in inside:
                if polled.intersection(each.read):
                    polled.update(each.written)
        exits = [block for block in last.loop if not set(block.successors) <= set(last.loop)]
        if any(block.condition in polled for block in exits):
            found.append(last)
    return found


def _shared_access(instruction: Instruction, generic_too: bool) -> str | None:
    """ "ld", "st" or "atom" if it may touch shared memory."""
    name, modifiers = instruction.name, instruction.modifiers
    if name == "wmma":
        name = {"load": "ld", "store": "st"}.get(modifiers[0], name)
    kind = {"ld": "ld", "ldmatrix": "ld", "st": "st", "cp": "st", "atom": "atom", "red": "atom"}.get(name)
    spaces = {word.partition(":")[0] for word in modifiers} & {"shared", "global", "local", "param", "const"}
    return kind if "shared" in spaces or (generic_too and not spaces and name != "cp") else None


def _catch_ups(blocks: Sequence[Block]) -> set[Instruction]:
    """The accesses to shared memory that may follow one of another kind, with no barrier between.

    Real kernels leave out barriers there, and a GPU forgives them since its warps run side by side. One that
    ran alone to its next barrier would not be forgiven, so the others catch up first.
    """
    everything = [each for block in blocks for each in block.instructions]
    generic_too = any(each.name == "cvta" and "shared" in each.modifiers for each in everything)
    earlier: dict[Block, set[str]] = {block: set() for block in blocks}
    found, changed = set(), True
    while changed:
        changed = False
        for block in blocks:
            kinds = earlier[block]
            for each in block.instructions:
                if is_barrier(each):
                    kinds = set()
                elif kind := _shared_access(each, generic_too):
                    if kinds - {kind}:
                        found.add(each)
                    kinds = {kind}
            for target in block.successors:
                changed |= not kinds <= earlier[target]
                earlier[target] = earlier[target] | kinds
    return found


def with_stops(blocks: list[Block], alone: bool, catch_up: bool) -> list[Block]:
    """`alone` is whether each thread runs by itself, and not in the lanes of a warp."""
    paused = _catch_ups(blocks) if catch_up else set()
    for last in spinning_loops(blocks):
        last.instructions.append(Instruction("nanosleep", ["u32"], [0], last.place))
        paused.add(last.instructions[-1])
    result = []
    for block in blocks:
        instructions, block.instructions = block.instructions, []
        result.append(block)
        for each in instructions:
            names = ["pause"] * (each in paused) + ["wait"] * is_barrier(each)
            for name in names + ["offer"] * (alone and is_across_a_warp(each)):
                before = result[-1]
                result.append(Block([], before.successors, before.condition, before.place, loop=before.loop))
                before.successors, before.condition, before.loop = [result[-1]], None, []
                inputs = [] if name == "pause" else each.operands[each.results :]
                before.stop = Instruction(name, [each.name, *each.modifiers], inputs, each.place)
            result[-1].instructions.append(each)
    return flow.numbered(result)
