"""Splits a PTX module into its functions and variables. `parser` reads a function's body on demand."""

from __future__ import annotations

import re
import struct
from dataclasses import dataclass, field
from functools import cached_property
from math import prod
from typing import NamedTuple

from rtkernels.runtime.errors import CompileError, Unsupported

NAME = r"[A-Za-z_$%][\w$]*"
_COMMENT_OR_FILE = re.compile(r'//[^\n]*|/\*.*?\*/|\.file\s+(\d+)\s+"([^\n]*?)"[^\n]*', re.DOTALL)
_BRACE = re.compile(r"[{}]")
_ITEM = re.compile(
    r"(?P<linkage>\.(?:visible|weak|extern|common)\s+)?"
    r"(?:\.(?P<kind>func|entry)\b(?P<head>[^;{]*)|\.(?P<space>global|const|shared)\b[^;]*)"
)
_HEAD = re.compile(rf"\s*(?:\.attribute\s*\(\S*\)\s*)?(?:\(([^)]*)\))?\s*({NAME})\s*(?:\(([^)]*)\))?")
_DECLARATION = re.compile(rf"([^=]*?)\s({NAME})\s*((?:\[\d*\]\s*)*)(?:=(.*))?", re.DOTALL)
_NAMES = re.compile(r"(?<![\w$%.])[A-Za-z_$][\w$]*")


class Place(NamedTuple):
    """A line of CUDA source, and the line into which it was inlined."""

    file: str
    line: int
    caller: Place | None = None

    def chain(self) -> list[tuple[str, int]]:
        return [(self.file, self.line), *(self.caller.chain() if self.caller else [])]


def bits_of(kind: str) -> int:
    """Of a PTX type, such as "s32" or "f16x2"."""
    size, _, count = kind.lstrip("bfsut").partition("x")
    return 1 if kind == "pred" else int(size) * int(count or 1)


def literal(text: str) -> int | float | None:
    """The number that `text` spells, if it is one. Hexadecimal floats are their bits, as `FloatBits`."""
    if re.fullmatch(r"0[fF][0-9a-fA-F]{8}|0[dD][0-9a-fA-F]{16}", text):
        return FloatBits(int(text[2:], 16), 4 * len(text) - 8)
    if found := re.fullmatch(r"([-+]?)\s*(0[xX][0-9a-fA-F]+|0[bB][01]+|\d+)U?", text):
        digits = found[2]
        return int(found[1] + digits, 8 if digits[0] == "0" and digits.isdecimal() else 0)
    return float(text) if re.fullmatch(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?", text) else None


class FloatBits(int):
    """A float of `size` bits, written in hexadecimal."""

    size: int

    def __new__(cls, bits: int, size: int) -> FloatBits:
        made = super().__new__(cls, bits)
        made.size = size
        return made


def encoded(number: int | float, kind: str) -> int:
    """The bits of a literal that is used as this PTX type."""
    size = bits_of(kind)
    if isinstance(number, FloatBits) and kind in ("f32", "f64") and number.size != size:
        number = struct.unpack("d" if size == 32 else "f", number.to_bytes(number.size // 8, "little"))[0]
    if isinstance(number, float):
        return int.from_bytes(struct.pack({16: "e", 32: "f", 64: "d"}[size], number), "little")
    return int(number) % 2**size


@dataclass(eq=False)
class Variable:
    """`space` is "global", "const", "shared", "local" or "param". A size of 0 is `extern __shared__`'s."""

    name: str
    space: str
    kind: str
    size: int
    alignment: int
    initialiser: str = ""
    linkage: str = ""
    text: str = ""
    module: Module | None = field(default=None, repr=False)

    @cached_property
    def uses(self) -> list[str]:
        return _NAMES.findall(self.initialiser)


def variable(text: str) -> Variable:
    """From a declaration, such as `.shared .align 4 .b8 tile[256]`."""
    found = _DECLARATION.fullmatch(text.strip())
    kind = found and re.search(r"\.([bfsu]f?\d+(?:x2)?)\b", found[1])
    space = found and re.search(r"\.(global|const|shared|local|param)\b", found[1])
    if not found or not kind or not space:
        raise Unsupported(f"the declaration `{' '.join(text.split())[:100]}`")
    # In `.param .u64 .ptr .align 1`, the alignment is that of what it points to.
    alignment = re.search(r"\.align\s+(\d+)", found[1].partition(".ptr")[0])
    vector = re.search(r"\.v(\d)\b", found[1])
    item = bits_of(kind[1]) // 8 * (int(vector[1]) if vector else 1)
    size = item * prod(int(count or 0) for count in re.findall(r"\[(\d*)\]", found[3]))
    return Variable(
        found[2], space[1], kind[1], size, int(alignment[1]) if alignment else item, found[4] or ""
    )


def packed(variables: list[Variable], start: int = 0) -> tuple[list[int], int]:
    """Each one's offset when they lie one after another, and the end of the last."""
    offsets = []
    for each in variables:
        offsets.append(start + -start % each.alignment)
        start = offsets[-1] + each.size
    return offsets, start


@dataclass(eq=False)
class Function:
    """`body` is None if it is only declared here. `text` is all of it, as the module has it."""

    name: str
    is_kernel: bool
    head: str
    body: str | None
    linkage: str
    text: str
    module: Module = field(repr=False)

    @cached_property
    def parameters(self) -> list[Variable]:
        """The result, if there is one, and then the arguments."""
        result, _, arguments = _HEAD.match(self.head).groups("")  # type: ignore[union-attr]
        return [variable(text) for text in [result, *arguments.split(",")] if text.strip()]

    @cached_property
    def uses(self) -> list[str]:
        """Every word of the body that may name a function or variable."""
        return list(dict.fromkeys(_NAMES.findall(self.body or "")))


Item = Function | Variable


class Module:
    """`items` are by name, in the module's order. `preamble` has its version, target and address size."""

    def __init__(self, text: str) -> None:
        self.files: dict[str, str] = {}
        self.items: dict[str, Item] = {}
        text = _COMMENT_OR_FILE.sub(self._note_file, text).partition(".section")[0]
        self.preamble = "\n".join(re.findall(r"^\.(?:version|target|address_size).*", text[:2000], re.M))
        position = 0
        while found := _ITEM.search(text, position):
            position, linkage = found.end() + 1, (found["linkage"] or " ")[1:].strip()
            item: Item
            if found["space"]:
                item = variable(found[0])
                item.linkage, item.text, item.module = linkage, f"{found[0]};", self
            else:
                position = _past_closing_brace(text, position) if text[found.end()] == "{" else position
                body = text[found.end() + 1 : position - 1] if position > found.end() + 1 else None
                name = _HEAD.match(found["head"])[2]  # type: ignore[index]
                whole = text[found.start() : position]
                item = Function(name, found["kind"] == "entry", found["head"], body, linkage, whole, self)
            if item.name not in self.items or is_defined(item):
                self.items[item.name] = item

    def _note_file(self, found: re.Match[str]) -> str:
        if found[1]:
            self.files[found[1]] = found[2].replace("\\\\", "\\")
        return " "


def is_defined(item: Item) -> bool:
    if isinstance(item, Function):
        return item.body is not None
    return item.linkage != "extern" or item.space == "shared"


def _past_closing_brace(text: str, position: int) -> int:
    depth = 1
    for brace in _BRACE.finditer(text, position):
        depth += 1 if brace[0] == "{" else -1
        if not depth:
            return brace.end()
    raise CompileError("a function in the PTX has no end")
