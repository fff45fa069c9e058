"""Finds the loads, or the stores, of one block that lie at fixed distances from each other.

An unrolled loop has many such, and one test of their whole span serves them all.
"""

from __future__ import annotations

from dataclasses import dataclass

from rtkernels.runtime.ptx.flow import Block
from rtkernels.runtime.ptx.llvm import Value
from rtkernels.runtime.ptx.parser import Instruction, Memory, Register
from rtkernels.runtime.ptx.syntax import bits_of


@dataclass
class Neighbours:
    """`first` and `last` are their distances from one register. The first to be lowered fills in the rest."""

    first: int
    last: int
    known: Value | None = None  # the range that they remember
    test: tuple[Value, Value] | None = None  # the address of the first, and whether all of them fit


def neighbours(block: Block) -> dict[Instruction, Neighbours]:
    found = {}
    open_groups: dict[Register, dict[object, Neighbours]] = {}
    for each in block.instructions:
        address = each.operands[each.results] if each.name in ("ld", "st") else None
        if (
            type(address) is Memory
            and isinstance(address.base, Register)
            and each.modifiers[-1][-1].isdecimal()
        ):
            *how, kind = each.modifiers
            size = bits_of(kind) // 8 * next((int(word[1]) for word in how if word in ("v2", "v4", "v8")), 1)
            # Those of one size and one remainder are all aligned if one is.
            key = each.name, *how, size, address.offset % size
            groups = open_groups.setdefault(address.base, {})
            found[each] = group = groups.setdefault(key, Neighbours(address.offset, address.offset))
            group.first, group.last = min(group.first, address.offset), max(group.last, address.offset)
        if each.name == "call":  # Python may free memory
            open_groups.clear()
        for register in each.written:
            open_groups.pop(register, None)
    return found
