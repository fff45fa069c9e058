"""Where a function's registers live while it is translated.

Within a block a register is just its latest value. Only those that outlive the block get a home: on the
native stack, or in the unit's memory if they must also outlive a stop.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from rtkernels.runtime.ptx import state
from rtkernels.runtime.ptx.flow import Block
from rtkernels.runtime.ptx.lanes import UNIFORM, WARP, Lanes, Pattern
from rtkernels.runtime.ptx.llvm import Code, Slot, Value
from rtkernels.runtime.ptx.parser import Register
from rtkernels.runtime.ptx.syntax import bits_of

_FLOATS = {"f32": "float", "f64": "double"}


def kind_of(kind: str) -> str:
    """The LLVM type that holds a PTX type. Halves are kept as their bits."""
    return _FLOATS.get(kind) or f"i{bits_of(kind)}"


class Registers:
    def __init__(self, code: Code, blocks: Sequence[Block], lanes: Lanes | None, unit: Value) -> None:
        self._code, self._lanes, self._unit = code, lanes, unit
        self._unit_end = state.UNIT.size
        self._homes: dict[Register, tuple[int | Value, str, int]] = {}
        self._latest: dict[Register, Value] = {}
        self._changed: dict[Register, None] = {}
        self._lasting: set[Register] = set()
        for block in (block for block in blocks if block.stop):
            self._lasting |= block.live_out | (lanes.needed_by_others(block) if lanes else set())

    @property
    def unit_bytes(self) -> int:
        return self._unit_end + -self._unit_end % 64

    def in_unit(self, size: int) -> int:
        """The offset of that many new bytes in the unit's memory."""
        offset = self._unit_end + -self._unit_end % min(size, 64)
        self._unit_end = offset + size
        return offset

    def pattern(self, register: Register) -> Pattern | None:
        return self._lanes.of(register) if self._lanes else UNIFORM

    def _home(self, register: Register) -> Slot:
        if register not in self._homes:
            kind, width = kind_of(register.kind), 0 if self.pattern(register) else WARP
            if width and kind == "i1":
                kind, width = "i32", 0
            size = max(bits_of(register.kind) // 8, 1) * width or 16
            place = self.in_unit(size) if register in self._lasting else self._code.slot(kind, width).pointer
            self._homes[register] = place, kind, width
        place, kind, width = self._homes[register]
        return Slot(self._unit.at(place) if isinstance(place, int) else place, kind, width)

    def get(self, register: Register) -> Value:
        """For a register with a pattern, its base. Call it outside any branch within the block."""
        if register not in self._latest:
            value = self._home(register).get()
            self._latest[register] = value.as_truths() if value.bits > bits_of(register.kind) else value
        return self._latest[register]

    def set(self, register: Register, value: Value) -> None:
        self._latest[register], self._changed[register] = value, None

    def clear(self, registers: Iterable[Register]) -> None:
        """Gives zero to those that are read before they are written, which LLVM would call undefined."""
        for register in sorted(registers, key=lambda each: each.name):
            self._home(register).set(0)

    def end_block(self, block: Block, active: Value) -> None:
        """Sends home what later blocks need, keeping the lanes of threads that wait elsewhere."""
        kept = self._lanes.needed_by_others(block) if self._lanes else set()
        for register in self._changed:
            if register in block.live_out:
                home, value = self._home(register), self._latest[register]
                if value.kind == "i1" and home.kind == "i32":
                    mask = value.as_mask()
                    home.set(mask & active | home.get() & ~active if register in kept else mask)
                else:
                    value = value.as_kind(home.kind)
                    if register in kept:
                        # If LLVM could see the old value, it would use a masked store, which AMD's CPUs
                        # run many times more slowly than a blend.
                        old = home.pointer.load(home.kind, home.width, volatile=register in self._lasting)
                        value = active.as_truths().choose(value, old)
                    home.set(value)
        self._latest, self._changed = {}, {}
