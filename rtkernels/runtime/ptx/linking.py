"""Joins PTX modules: decides what each name means, and lays out the variables with their first values."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import NamedTuple

from rtkernels.runtime.errors import Unsupported
from rtkernels.runtime.ptx import syntax
from rtkernels.runtime.ptx.syntax import NAME, Function, Item, Module, Variable

# A function pointer is this plus 16 times the function's number. It is no address, so nothing can jump there.
FUNCTION_POINTERS = 0x7F << 56
_GAP = 64  # between variables, so that an overrun lands in none
_ADDRESS = re.compile(rf"(?:0x([Ff]{{2}}0*)\()?(?:generic\()?({NAME})\)?(?:\+(\d+))?\)?")


class Image(NamedTuple):
    """What a program needs before any of its code is translated. It is plain data, for the cache."""

    size: int
    contents: list[tuple[int, str]]  # an offset, and bytes in hexadecimal
    pointers: list[tuple[int, int]]  # where one variable holds the address of another, and that one's offset
    variables: dict[str, tuple[int, int]]  # offset and size
    functions: list[str]  # by number
    parameters: dict[str, list[tuple[int, int]]]  # of each function: offsets and sizes, the result's first
    undefined: list[str]  # the functions that are declared, and that no module defines


class Linked:
    def __init__(self, texts: Sequence[str]) -> None:
        self.modules = [*map(Module, texts)]
        self._exported: dict[str, Item] = {}
        items = [item for module in self.modules for item in module.items.values()]
        for item in sorted(items, key=lambda item: (not syntax.is_defined(item), item.linkage == "weak")):
            if item.linkage:
                self._exported.setdefault(item.name, item)
        kept = [item for item in items if self.find(item.module, item.name) is item]
        self.functions = [item for item in kept if isinstance(item, Function)]
        # Static functions and variables of two files may share a name.
        self.names: dict[Item, str] = {}
        self.by_name: dict[str, Item] = {}
        for item in sorted(kept, key=lambda item: not item.linkage):
            name = f"{item.name}.{len(self.names)}" if item.name in self.by_name else item.name
            self.names[item], self.by_name[name] = name, item
        self.numbers = {function: number for number, function in enumerate(self.functions)}

    def find(self, module: Module | None, name: str) -> Item | None:
        item = module.items.get(name) if module else None
        return self._exported[name] if item and item.linkage else item

    def used_by(self, item: Item) -> list[Item]:
        return [found for name in item.uses if (found := self.find(item.module, name))]

    def reachable(self, roots: Iterable[Item]) -> list[Item]:
        """The roots, and all that they name, directly or not."""
        found = dict.fromkeys(roots)
        pending = list(found)
        while pending:
            new = [item for item in self.used_by(pending.pop()) if item not in found]
            found |= dict.fromkeys(new)
            pending += new
        return list(found)

    def pointer_to(self, function: Function) -> int:
        return FUNCTION_POINTERS + 16 * self.numbers[function]

    @cached_property
    def offsets(self) -> dict[Variable, int]:
        """Of the global and constant variables that are used. Headers declare thousands that are not."""
        offsets, end = {}, 0
        for item in self.reachable(self.functions):
            if isinstance(item, Variable) and item.space != "shared" and syntax.is_defined(item):
                offsets[item] = end + -end % max(item.alignment, 16)
                end = offsets[item] + item.size + _GAP
        return offsets

    @cached_property
    def pointed_at(self) -> list[Function]:
        """The functions that a call through a pointer may reach."""
        named = [self.used_by(variable) for variable in self.offsets]
        for function in self.functions:
            moved = re.findall(rf"\bmov\.[ub]64\s+[^,;]+,\s*({NAME})\s*;", function.body or "")
            named.append([item for name in moved if (item := self.find(function.module, name))])
        found = (item for items in named for item in items)
        return list(dict.fromkeys(f for f in found if isinstance(f, Function) and not f.is_kernel))

    def image(self) -> Image:
        pointers: list[tuple[int, int]] = []
        contents = [
            (offset, self._content(variable, pointers).hex())
            for variable, offset in self.offsets.items()
            if variable.initialiser
        ]
        variables = {self.names[each]: (offset, each.size) for each, offset in self.offsets.items()}
        size = max((offset + size for offset, size in variables.values()), default=0)
        parameters = {
            self.names[f]: [*zip(syntax.packed(f.parameters)[0], [p.size for p in f.parameters], strict=True)]
            for f in self.functions
        }
        functions = [self.names[f] for f in self.functions]
        undefined = [f.name for f in self.functions if f.body is None]
        return Image(size, contents, pointers, variables, functions, parameters, undefined)

    def _content(self, variable: Variable, pointers: list[tuple[int, int]]) -> bytes:
        content, size = bytearray(), syntax.bits_of(variable.kind) // 8
        for text in re.findall(r"[^{},\s]+", variable.initialiser):
            number = int(text) if text.isdecimal() else syntax.literal(text)
            if number is None:
                # In an array of bytes, an address is written eight times, with a mask for each byte.
                mask, name, extra = _ADDRESS.fullmatch(text).groups("")  # type: ignore[union-attr]
                target, shift = self.find(variable.module, name), 4 * len(mask[2:])
                if isinstance(target, Function):
                    number = self.pointer_to(target) >> shift
                elif target not in self.offsets:
                    raise Unsupported(f"{variable.name} points to {name}, which no source defines")
                else:
                    number = 0
                    if not shift:
                        where = self.offsets[variable] + len(content)
                        pointers.append((where, self.offsets[target] + int(extra or 0)))
            content += syntax.encoded(number, variable.kind).to_bytes(size, "little")
        return bytes(content)
