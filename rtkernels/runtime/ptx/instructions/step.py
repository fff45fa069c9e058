"""One instruction while it is translated."""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import Any

from rtkernels.runtime.ptx.llvm import Value
from rtkernels.runtime.ptx.parser import Instruction
from rtkernels.runtime.ptx.syntax import bits_of
from rtkernels.runtime.ptx.thread import Thread

_TYPE = re.compile(r"pred|[bsu](8|16|32|64|128)|f32|f64|b?f16(x2)?|tf32|[su]16x2")
# Hints about caches and scopes, which change nothing on a CPU.
_HINT = re.compile(r"uni|sync|aligned|nc|c[agsv]|lu|w[bt]|weak|cta|cluster|gpu|sys|noftz|L[12]::.*")


class Step:
    """A modifier that nobody asks about makes the instruction an error, so none is ignored by mistake."""

    def __init__(self, thread: Thread, instruction: Instruction) -> None:
        self.thread, self.instruction, self.code = thread, instruction, thread.code
        self.kinds = [word for word in instruction.modifiers if _TYPE.fullmatch(word)]
        self.unheeded = {word for word in instruction.modifiers if not _HINT.fullmatch(word)} - {*self.kinds}
        self.sources = instruction.operands[instruction.results :]

    @property
    def kind(self) -> str:
        """The last type that it names, which is that of its sources."""
        if not self.kinds:
            raise self.lacks()
        return self.kinds[-1]

    @property
    def bits(self) -> int:
        return bits_of(self.kind)

    @property
    def signed(self) -> bool:
        return self.kind[0] == "s"

    def has(self, *words: str) -> str:
        """The first of its modifiers that is among these, or ""."""
        found = next((word for word in self.instruction.modifiers if word in words), "")
        self.unheeded.discard(found)
        return found

    def space(self) -> str:
        """Its state space, or "" for a generic address."""
        spaces = "global", "shared", "shared::cta", "local", "const", "param", "param::entry", "param::func"
        return self.has(*spaces).partition(":")[0]

    def read(self, position: int, kind: str = "") -> Value:
        return self.thread.read(self.sources[position], kind or self.kind)

    def read_all(self, operand: Any, kind: str = "") -> list[Value]:
        """An operand that may be a list in braces."""
        return [self.thread.read(each, kind or self.kind) for each in listed(operand)]

    def write(self, value: Value, position: int = 0, signed: bool = False) -> None:
        if position < self.instruction.results:
            self.thread.write(self.instruction.operands[position], value, signed)

    def write_all(self, values: list[Value], signed: bool = False) -> None:
        for register, value in zip(listed(self.instruction.operands[0]), values, strict=True):
            self.thread.write(register, value, signed)

    def lacks(self, what: str = "") -> Exception:
        return self.thread.lacks(f"{what and f'{what}, here '}the instruction `{self.instruction}`")


Table = dict[str, Callable[[Step], None]]


def listed(operand: Any) -> list[Any]:
    return operand if isinstance(operand, list) else [operand]


def nothing(step: Step) -> None:
    step.unheeded.clear()
