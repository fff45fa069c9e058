"""The records that Python, translated code and the scheduler share. Each is declared here once.

Every field is a 64-bit word, or an array of a fixed number of bytes. `header` writes them as C++.
"""

from __future__ import annotations

import struct
from enum import IntEnum

MOST_THREADS = 1024
OFFERED_WORDS = 16  # that a thread can hand to its warp at once
RANGE_BYTES = 16  # the first address and the end of the memory that an access last fell into
FUNCTION_RANGES = 128  # which all functions share; each access in a kernel itself has its own
WRITES, ATOMIC = 1, 2  # an access's tag is four times its site's number, plus these


class Record:
    """`fields` is a text of names. One that ends in `[N]` is an array of N 32-bit words."""

    def __init__(self, name: str, fields: str) -> None:
        self.name, self.offsets, self.size, members = name, {}, 0, []
        for field in fields.split():
            stem, _, count = field.rstrip("]").partition("[")
            self.offsets[stem] = self.size
            self.size += 4 * int(count) if count else 8
            members.append(f"unsigned {field};" if count else f"long long {field};")
        self.declaration = f"struct {name} {{ {' '.join(members)} }};"
        self.words = struct.Struct(f"{sum('[' not in field for field in fields.split())}q")

    def read(self, memory: object, offset: int = 0) -> dict[str, int]:
        """The fields that are words, which come first."""
        return dict(zip(self.offsets, self.words.unpack_from(memory, offset), strict=False))  # type: ignore[arg-type]


# One call of `Program.launch` or `Program.call`. The first line starts as zeros, and tells how it went.
LAUNCH = Record(
    "Launch",
    """
    stop interrupted failed stray_read sectors atomics bank_conflicts next_block
    entry width unit_bytes frame_bytes frame_stride ranges shared_offset variables callback identity
    grid_x grid_y grid_z block_x block_y block_z dynamic_shared_bytes shared_bytes stack_bytes
    arguments argument_bytes regions workspace worker_bytes workers forgives_reads
    order patience covered clocks
    """,
)
# One host thread's share of a launch. After it lie its ranges, shared memory, frames, stack and units.
WORKER = Record(
    "Worker",
    f"""
    launch units shared frames stack stack_begin native_limit thread block_x block_y block_z
    clock patience serial now synced_at
    fault fault_tag fault_thread fault_address fault_size other_tag other_thread
    zeros[8] thread_x[{MOST_THREADS}] thread_y[{MOST_THREADS}] thread_z[{MOST_THREADS}]
    received[{OFFERED_WORDS * 32}]
    """,
)
# What the scheduler runs: a warp, or one thread. After it lie the registers that outlive a stop.
UNIT = Record("Unit", f"state resume active site barrier members votes words offered[{OFFERED_WORDS}]")
REGION = Record("Region", "begin end writable shared itemsize history")
REGION_LIST = Record("RegionList", "first count")


class State(IntEnum):
    """Of a unit. It is what the kernel returns; any other function returns FINISHED or FAULTED."""

    FINISHED = 0
    FAULTED = 1
    READY = 2
    PAUSED = 3
    AT_BARRIER = 4
    PASSING_BARRIER = 5
    AT_EXCHANGE = 6
    AT_WARP_BARRIER = 7
    AT_ACTIVE_MASK = 8


class Fault(IntEnum):
    OUT_OF_BOUNDS = 1
    MISALIGNED = 2
    CONSTANT = 3
    RACE_IN_BLOCK = 4
    RACE_BETWEEN_BLOCKS = 5
    UNWRITTEN = 6
    WARP_DEADLOCK = 7
    BARRIER_DEADLOCK = 8
    NOT_A_MEMBER = 9
    ENDLESS = 10
    STACK_OVERFLOW = 11
    TRAP = 12
    DIVISION_BY_ZERO = 13
    BAD_CALL = 14
    UNSUPPORTED = 15
    IN_PYTHON = 16


def header() -> str:
    numbers = {each.name: each.value for kind in (State, Fault) for each in kind}
    numbers |= {"MOST_THREADS": MOST_THREADS, "RANGE_BYTES": RANGE_BYTES, "FUNCTION_RANGES": FUNCTION_RANGES}
    numbers |= {"WRITES": WRITES, "ATOMIC": ATOMIC}
    lines = [f"enum {{ {', '.join(f'{name} = {number}' for name, number in numbers.items())} }};"]
    return "\n".join(lines + [each.declaration for each in (LAUNCH, WORKER, UNIT, REGION, REGION_LIST)])
