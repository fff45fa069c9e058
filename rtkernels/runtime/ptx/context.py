"""What the functions of one translation share: its mode, its numbered sites, and its shared memory."""

from __future__ import annotations

from typing import Any, NamedTuple

from rtkernels.runtime.ptx import state
from rtkernels.runtime.ptx.linking import Linked
from rtkernels.runtime.ptx.llvm import Code, Listing, Value
from rtkernels.runtime.ptx.syntax import Function, Place, Variable

SUPPORT = "rtkernels_"  # starts the symbols of the scheduler's module
ENTRY = "entry"
_SHARED_GAP = 256


class Mode(NamedTuple):
    in_step: bool = False  # a warp's threads run in the lanes of vectors, where the kernel allows it
    row: int = 0  # see `lanes.row_of`
    checked: bool = False  # the checker sees every access
    counting: bool = False
    trusted: bool = False  # nothing is checked: the scheduler's own code


class Context:
    def __init__(self, linked: Linked, mode: Mode) -> None:
        self.linked, self.mode, self.listing = linked, mode, Listing()
        self.wanted: dict[Function, None] = {}  # those that are called, in order
        self.sites: list[list[tuple[str, int]]] = []
        self.remarks: dict[str, str] = {}
        self.lines: list[list[tuple[str, int]]] = []
        self.ranges = state.FUNCTION_RANGES
        self.shared: dict[Variable, int] = {}
        self.shared_end = 0

    def site(self, place: Place | None) -> int:
        """A number by which a fault can name this place."""
        self.sites.append(place.chain() if place else [])
        return len(self.sites) - 1

    def shared_offset(self, variable: Variable) -> int:
        """For the checker, a gap follows each variable, so that an overrun does not land in the next."""
        if variable not in self.shared:
            self.shared[variable] = self.shared_end + -self.shared_end % max(variable.alignment, 4)
            gap = max(_SHARED_GAP, variable.size) if self.mode.checked else 0
            self.shared_end = self.shared[variable] + variable.size + gap + -gap % 128
        return self.shared[variable]

    def symbol(self, function: Function) -> str:
        return SUPPORT + function.name if self.mode.trusted else f"f{self.linked.numbers[function]}"

    def support(self, code: Code, name: str, *arguments: Any) -> Value:
        """Calls one of the scheduler's functions, which all take and return 64-bit words."""
        packed = code.scratch("support", "[8 x i64]")
        for position, each in enumerate(arguments, 1):
            packed.at(8 * position).store(each if isinstance(each, Value) else code.constant(each, "i64"))
        code.call(SUPPORT + name, [packed, packed])
        return packed.load("i64")


def field(pointer: Value, record: state.Record, name: str) -> Value:
    return pointer.at(record.offsets[name])
