"""Turns a function's statements into basic blocks, in the order in which a warp's lanes meet again.

In that order every branch goes forward, but for one at the end of each loop. So if a warp always runs the
earliest block at which any lane waits, lanes that part at a branch come together as soon as they can.
"""

from __future__ import annotations

import heapq
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from rtkernels.runtime.ptx import syntax
from rtkernels.runtime.ptx.parser import Instruction, Label, Not, Register, Statement
from rtkernels.runtime.ptx.syntax import Place


@dataclass(eq=False)
class Block:
    """With a `condition` it has two successors, and takes the first if that is true."""

    instructions: list[Instruction] = field(default_factory=list)
    successors: list[Block] = field(default_factory=list, repr=False)
    condition: Register | None = None
    place: Place | None = None  # of its branch
    stop: Instruction | None = None  # after its instructions, where the scheduler may run other threads
    loop: list[Block] = field(default_factory=list, repr=False)  # if it is a loop's last block, all of them
    index: int = 0
    live_in: set[Register] = field(default_factory=set, repr=False)
    live_out: set[Register] = field(default_factory=set, repr=False)


def fold_constants(statements: list[Statement]) -> list[Statement]:
    """Puts the number itself in place of a register that only ever holds it."""
    instructions = [each for each in statements if isinstance(each, Instruction)]
    writes = Counter(register for each in instructions for register in each.written)
    numbers = {}
    for each in instructions:
        if each.name == "mov" and not each.guard and type(target := each.operands[0]) is Register:
            number = each.operands[1]
            if isinstance(number, int) and writes[target] == 1 and target.kind != "pred":
                size, bits = syntax.bits_of(target.kind), syntax.encoded(number, each.modifiers[-1])
                numbers[target] = number if type(number) is not int else bits - (bits >> size - 1 << size)
    for each in instructions:
        for position in range(each.results, len(each.operands)):
            if type(operand := each.operands[position]) is Register and operand in numbers:
                each.operands[position] = numbers[operand]
    return statements


def blocks_of(statements: list[Statement]) -> list[Block]:
    """The first block is the entry. The last is the exit, and is empty."""
    blocks, end = [Block()], Block()
    labelled = {each: Block() for each in statements if isinstance(each, Label)}

    def go_on(following: Block, branch: tuple[Any, Block] | None = None) -> None:
        current = blocks[-1]
        current.successors = [following]
        if branch:
            guard, taken = branch
            current.condition = guard.predicate if isinstance(guard, Not) else guard
            current.successors = [following, taken] if isinstance(guard, Not) else [taken, following]
        blocks.append(following)

    def jump(guard: Any, target: Block) -> None:
        if guard:
            go_on(Block(), (guard, target))
        else:
            blocks[-1].successors = [target]
            blocks.append(Block())

    for each in statements:
        if isinstance(each, Label):
            go_on(labelled[each])
            continue
        blocks[-1].place = each.place
        if each.name in ("bra", "ret", "exit"):
            jump(each.guard, labelled[each.operands[0]] if each.name == "bra" else end)
        elif each.name == "brx":
            for number, label in enumerate(each.operands[1].targets):
                chosen = Register("chosen", "pred")
                test = Instruction("setp", ["eq", "u32"], [chosen, each.operands[0], number], each.place, 1)
                blocks[-1].instructions.append(test)
                jump(chosen, labelled[label])
        elif each.guard:
            after = Block()
            go_on(
                Block([each]),
                (each.guard.predicate if isinstance(each.guard, Not) else Not(each.guard), after),
            )
            go_on(after)
        else:
            blocks[-1].instructions.append(each)
    go_on(end)
    for block in blocks:
        block.successors = [*map(_past_empty_blocks, block.successors)]
        if len(set(block.successors)) == 1:
            block.successors, block.condition = block.successors[:1], None
    reached = reachable(blocks[0])
    return numbered([*_ordered([block for block in blocks[:-1] if block in reached]), end])


def _past_empty_blocks(block: Block) -> Block:
    passed = set()
    while not block.instructions and len(block.successors) == 1 and block not in passed:
        passed.add(block)
        block = block.successors[0]
    return block


def numbered(blocks: list[Block]) -> list[Block]:
    for index, block in enumerate(blocks):
        block.index = index
    return blocks


def reachable(start: Block, in_this_turn_of: Block | None = None) -> set[Block]:
    """If a block is given, the loops that hold it make no further turn."""
    found, pending = {start}, [start]
    while pending:
        block = pending.pop()
        new = set() if in_this_turn_of in block.loop else set(block.successors) - found
        found |= new
        pending += new
    return found


def _ordered(blocks: list[Block]) -> Iterator[Block]:
    """Edges that leave `blocks` are ignored. Each loop stays together, and gets a block to close it."""
    position = {block: index for index, block in enumerate(blocks)}
    groups = [sorted(group, key=position.__getitem__) for group in _strongly_connected(blocks)]
    groups.sort(key=lambda group: position[group[0]])
    group_of = {block: number for number, group in enumerate(groups) for block in group}
    edges = [(b, s) for b in blocks for s in b.successors if s in position and group_of[s] != group_of[b]]
    unmet, entered = Counter(group_of[target] for _, target in edges), {target for _, target in edges}
    ready = [number for number in range(len(groups)) if not unmet[number]]
    while ready:
        group = groups[number := heapq.heappop(ready)]
        for target in [s for b in group for s in b.successors if group_of.get(s, number) != number]:
            unmet[group_of[target]] -= 1
            if not unmet[group_of[target]]:
                heapq.heappush(ready, group_of[target])
        if len(group) == 1 and group[0] not in group[0].successors:
            yield group[0]
            continue
        head = next((block for block in group if block in entered), group[0])
        last = Block(successors=[head], place=next(b.place for b in group[::-1] if head in b.successors))
        for block in group:
            block.successors = [last if target is head else target for target in block.successors]
        last.loop = [*_ordered([head, *(block for block in group if block is not head)]), last]
        yield from last.loop


def _strongly_connected(blocks: list[Block]) -> Iterator[list[Block]]:
    """By Kosaraju's two searches, without recursion: a function may have thousands of blocks."""
    predecessors: dict[Block, list[Block]] = {block: [] for block in blocks}
    finished, seen = [], set()
    for root in blocks:
        path = [] if root in seen else [(root, iter(root.successors))]
        seen.add(root)
        while path:
            target = next(path[-1][1], None)
            if target is None:
                finished.append(path.pop()[0])
            elif target in predecessors:
                predecessors[target].append(path[-1][0])
                if target not in seen:
                    seen.add(target)
                    path.append((target, iter(target.successors)))
    for root in reversed(finished):
        if root in seen:
            seen.remove(root)
            group = [root]
            for block in group:
                earlier = seen.intersection(predecessors[block])
                seen -= earlier
                group += earlier
            yield group


def find_live_registers(blocks: list[Block]) -> None:
    written: dict[Block, set[Register]] = {}
    for block in blocks:
        block.live_in, written[block] = {block.condition} if block.condition else set(), set()
        for each in reversed([*block.instructions, *filter(None, [block.stop])]):
            block.live_in.difference_update(results := each.written)
            block.live_in.update(each.read)
            written[block].update(results)
    changed = True
    while changed:
        changed = False
        for block in reversed(blocks):
            block.live_out = set().union(*[target.live_in for target in block.successors])
            if new := block.live_out - written[block] - block.live_in:
                block.live_in |= new
                changed = True
