"""Puts a fault that the scheduler recorded into words."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from functools import cache
from pathlib import PurePath
from typing import Any

from rtkernels.runtime.cuda import toolkit
from rtkernels.runtime.ptx.regions import Region
from rtkernels.runtime.ptx.state import WRITES, Fault

_MESSAGES = {
    Fault.OUT_OF_BOUNDS: "out-of-bounds {access} of {size} bytes at {whereabouts}",
    Fault.MISALIGNED: "misaligned {access}: the address is {excess} past a multiple of {size}",
    Fault.CONSTANT: "write to {name}, which is const",
    Fault.RACE_IN_BLOCK: "race on {name}: this {access} and {other} of this block, with no barrier between",
    Fault.RACE_BETWEEN_BLOCKS: "race on {name}: this {access} and {other} of another block",
    Fault.UNWRITTEN: "read of {name} that this block has not written: a missing barrier?",
    Fault.WARP_DEADLOCK: "deadlock: a warp operation waits for lanes that are at another barrier",
    Fault.BARRIER_DEADLOCK: "deadlock: a barrier waits for threads that are at another",
    Fault.NOT_A_MEMBER: "a warp operation's mask omits the caller",
    Fault.ENDLESS: "endless loop? One block's loops have made {patience:,} turns",
    Fault.STACK_OVERFLOW: "stack overflow: calls are nested too deeply",
    Fault.TRAP: "the kernel crashed: it reached a trap",
    Fault.DIVISION_BY_ZERO: "integer division by zero",
    Fault.BAD_CALL: "the kernel crashed: it called through a pointer to no function of that type",
}


@cache
def is_users(file: str) -> bool:
    """False for the headers of CUDA, and for our C and C++ libraries."""
    return bool(file) and not any(PurePath(file).is_relative_to(each) for each in toolkit.include_folders())


def users_lines(chain: Sequence[Any]) -> list[tuple[str, int]]:
    """Each as a file's bare name and a line."""
    return [(PurePath(file).name, line) for file, line in chain if line and is_users(file)]


def at(chain: Sequence[Any]) -> str:
    """Where in the source, innermost call first, or nothing if that is not known."""
    places = dict.fromkeys(f"{file}:{line}" for file, line in users_lines(chain))
    return f" at {', from '.join(places)}" if places else ""


def spoken(symbol: str) -> str:
    """The last name in a C++ symbol, such as `tile` for a kernel's shared array."""
    name, position = symbol, 0
    while symbol.startswith("_Z") and (
        length := re.compile(r"(?<![\d_])\d+|(?<=E)\d+").search(symbol, position)
    ):
        position = length.end() + int(length[0])
        name = symbol[length.end() : position] or name
    return name


def describe(
    worker: Mapping[str, int], regions: Sequence[Region], sites: Sequence[Any], patience: int
) -> str:
    address, size = worker["fault_address"], worker["fault_size"]
    nearest = min(
        regions, key=lambda each: max(each.begin - address, address + 1 - each.end, 0), default=None
    )
    whereabouts = f"address {address % 2**64:#x}"
    if nearest and abs(address) > 2**16:
        whereabouts = (
            f"byte {address - nearest.begin} of {nearest.name}, which has {nearest.end - nearest.begin}"
        )
    other = ""
    if worker["fault"] in (Fault.RACE_IN_BLOCK, Fault.RACE_BETWEEN_BLOCKS):
        tag = worker["other_tag"]
        other = f"a {_access(tag)}{at(sites[tag // 4])} by thread {worker['other_thread']}"
    return _MESSAGES[Fault(worker["fault"])].format(
        access=_access(worker["fault_tag"]),
        size=size,
        excess=address % (size or 1),
        name=nearest and nearest.name,
        whereabouts=whereabouts,
        other=other,
        patience=patience,
    )


def _access(tag: int) -> str:
    return "write" if tag & WRITES else "read"
