"""Which lines of the user's source count as run when a block of PTX has run."""

from __future__ import annotations

from collections.abc import Sequence

from rtkernels.runtime.ptx.faults import is_users
from rtkernels.runtime.ptx.flow import Block
from rtkernels.runtime.ptx.parser import Instruction

Line = tuple[str, int]


def _lines(instruction: Instruction) -> list[Line]:
    """Innermost first, then the lines that called it."""
    return [line for line in instruction.place.chain() if is_users(line[0])] if instruction.place else []


def _touches_memory(instruction: Instruction) -> bool:
    """Tables are left out: sin() reads one on its rare path, under the line that called it."""
    aside = {"param", "local", "const", "nc"}.intersection(instruction.modifiers)
    return instruction.name in ("ld", "st", "atom", "red") and not aside


def lines_by_block(blocks: Sequence[Block]) -> dict[Block, list[Line]]:
    """The compiler moves arithmetic out of branches, so a line that touches memory must have done so."""
    code = [each for block in blocks for each in block.instructions]
    touching = {line for each in filter(_touches_memory, code) for line in _lines(each)[:1]}
    return {
        block: sorted(
            {
                line
                for each in block.instructions
                for line in _lines(each)
                if line not in touching or _touches_memory(each)
            }
        )
        for block in blocks
    }
