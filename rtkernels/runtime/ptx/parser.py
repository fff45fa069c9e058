"""Reads a function's body into a list of labels and instructions, with every name resolved."""

from __future__ import annotations

import re
from collections import ChainMap
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import PurePath
from typing import Any, NamedTuple

from rtkernels.runtime.errors import Unsupported
from rtkernels.runtime.ptx import syntax
from rtkernels.runtime.ptx.syntax import NAME, Function, Item, Place, Variable

_STATEMENT = re.compile(
    r"\.loc\s+(?P<place>\d+\s+\d+\s+\d+)(?:[^\n]*?inlined_at\s+(?P<caller>\d+\s+\d+\s+\d+))?[^\n]*"
    rf"|(?P<brace>[{{}}])|(?P<label>{NAME})\s*:(?!:)|(?P<text>[^\s;][^;]*);"
)
_INSTRUCTION = re.compile(rf"(?:@\s*(!?)\s*({NAME})\s+)?([\w.:]+)(.*)", re.DOTALL)
_OPERAND = re.compile(r"\{[^}]*\}|\[[^\]]*\]|\([^)]*\)|[^,|\s][^,|]*")
_REGISTERS = re.compile(r"\.reg\s*\.(\w+)\s*([^.]*)", re.DOTALL)
_SUM = re.compile(rf"({NAME})\s*(?:\+\s*|(?=-))(.+)")
_WITHOUT_RESULT = {"bra", "brx", "call", "bar", "barrier", "nanosleep", "cp", "stackrestore"}


@dataclass(eq=False, slots=True)
class Register:
    """`kind` is its PTX type."""

    name: str
    kind: str


@dataclass(eq=False, slots=True)
class Label:
    targets: list[Label] = field(default_factory=list)  # if it names a table for `brx`


class Special(str):
    """A register that the hardware sets, such as "%tid.x"."""


class Not(NamedTuple):
    predicate: Any


class Sum(NamedTuple):
    """A register, variable or number plus a constant. It is how an address is written."""

    base: Any
    offset: int


class Memory(Sum):
    """An operand in square brackets."""


@dataclass(eq=False, slots=True)
class Instruction:
    """An operand is a `Register`, number, `Special`, `Item`, `Label`, `Not` or `Sum`, or a list of these.

    The first `results` operands are written. None stands for a result that is dropped.
    """

    name: str
    modifiers: list[str]
    operands: list[Any]
    place: Place | None
    results: int = 0
    guard: Register | Not | None = None

    def __str__(self) -> str:
        return ".".join([self.name, *self.modifiers])

    @property
    def written(self) -> list[Register]:
        return [*_registers(self.operands[: self.results])]

    @property
    def read(self) -> list[Register]:
        return [*_registers(self.operands[self.results :])]


def _registers(operands: Any) -> Iterator[Register]:
    for operand in operands:
        if type(operand) is Register:
            yield operand
        elif isinstance(operand, (list, tuple)):
            yield from _registers(operand)


Statement = Instruction | Label


def parse(
    function: Function, find: Callable[[str], Item | None], parameters: list[Variable]
) -> list[Statement]:
    """`find` gives what a name means outside the body. `parameters` stand for the function's own."""
    return _Parser(function, find, parameters).statements()


class _Parser:
    def __init__(self, function: Function, find: Callable[[str], Item | None], bound: list[Variable]) -> None:
        self.function, self.find = function, find
        self.scope: ChainMap[str, Any] = ChainMap(
            {own.name: given for own, given in zip(function.parameters, bound, strict=True)}
        )
        self.carry = Register("carry", "pred")

    def statements(self) -> list[Statement]:
        """A label may be used before it is defined, so all declarations are read before any instruction."""
        found: list[Any] = []
        places: dict[str, Place] = {}
        place, label = None, Label()
        for part in _STATEMENT.finditer(self.function.body or ""):
            text = part["text"]
            if part["place"]:
                file, line, _ = part["place"].split()
                place = Place(self.function.module.files.get(file, ""), int(line), places.get(part["caller"]))
                places[part["place"]] = place
            elif part["brace"]:
                self.scope = self.scope.new_child() if part["brace"] == "{" else self.scope.parents
            elif part["label"]:
                found.append(label := Label())
                self.scope[part["label"]] = label
            elif text[0] != ".":
                found.append((text, place, self.scope))
            elif text.startswith(".branchtargets"):
                found[-1] = (text, label, self.scope)
            elif text.startswith(".callprototype"):
                found.pop()
            elif not text.startswith(".pragma"):
                self.declare(text)
        statements: list[Statement] = []
        for each in found:
            if isinstance(each, Label):
                statements.append(each)
                continue
            text, about, self.scope = each
            if isinstance(about, Label):
                about.targets = [self.scope[name] for name in re.findall(NAME, text)[1:]]
            else:
                statements.append(self.instruction(text, about))
        return statements

    def declare(self, text: str) -> None:
        if registers := _REGISTERS.fullmatch(text):
            for name in registers[2].replace(" ", "").split(","):
                stem, numbered, _ = name.strip().partition("<")
                # `%r<9>` declares nine. Each is made when it is first used.
                self.scope[stem + numbered] = registers[1] if numbered else Register(stem, registers[1])
        else:
            declared = syntax.variable(text)
            self.scope[declared.name] = declared

    def instruction(self, text: str, place: Place | None) -> Instruction:
        negated, guard, opcode, rest = _INSTRUCTION.fullmatch(text).groups()  # type: ignore[union-attr]
        name, *modifiers = opcode.split(".")
        made = Instruction(name, modifiers, [], place)
        try:
            made.operands = operands = [*map(self.operand, _OPERAND.findall(rest))]
        except (LookupError, ValueError):
            raise unsupported(f"the operands of `{' '.join(text.split())}`", place) from None
        if guard:
            made.guard = Not(self.named(guard)) if negated else self.named(guard)
        if (
            operands
            and type(operands[0]) is not Memory
            and (name not in _WITHOUT_RESULT or "red" in modifiers)
        ):
            made.results = 1 + ("|" in rest)
        if name in ("addc", "subc", "madc"):
            operands.append(self.carry)
        if "cc" in modifiers:
            operands.insert(1, self.carry)
            made.results = 2
        return made

    def operand(self, text: str) -> Any:
        text = text.strip()
        if text[0] in "{(":
            return [self.operand(part) for part in text[1:-1].split(",") if part.strip()]
        if text[0] == "[":
            inner = self.operand(text[1:-1])
            return Memory(*inner) if isinstance(inner, Sum) else Memory(inner, 0)
        if text[0] == "!":
            return Not(self.operand(text[1:]))
        if text[0] in "0123456789-+." and (number := syntax.literal(text)) is not None:
            return number
        if ("+" in text or "-" in text) and (parts := _SUM.fullmatch(text)):
            if not isinstance(offset := syntax.literal(parts[2]), int):
                raise ValueError(text)
            return Sum(self.named(parts[1]), offset)
        return None if text == "_" else 32 if text == "WARP_SZ" else self.named(text)

    def named(self, name: str) -> Any:
        stem = name.rstrip("0123456789") + "<"
        for names in self.scope.maps:
            if name in names:
                return names[name]
            if stem in names and stem[:-1] != name:
                return names.setdefault(name, Register(name, names[stem]))
        if name[0] == "%":
            return Special(name)
        if (item := self.find(name)) is None:
            raise LookupError(name)
        return item


def unsupported(what: str, place: Place | None) -> Unsupported:
    file, line = place.chain()[-1] if place else ("", 0)
    return Unsupported(f"{f'{PurePath(file).name}:{line}: ' if line else ''}the CPU cannot run {what}")
