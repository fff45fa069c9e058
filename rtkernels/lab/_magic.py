"""The `%%cuda` cell magic."""

from __future__ import annotations

import re
from contextlib import suppress
from typing import Any, NamedTuple

from rtkernels.lab._cells import Cell, Shared
from rtkernels.lab._display import ipython
from rtkernels.lab._host_code import host_functions, without_host_code
from rtkernels.lab._kernel import Kernel
from rtkernels.lab._program import Program
from rtkernels.lab._specialisations import NeedsArguments
from rtkernels.runtime.errors import CompileError

_TEMPLATE_NAME = re.compile(r"(?<!\S)[\w:]+<[^=]*?>(?!\S)")


class _Defined(NamedTuple):
    """A cell's kernels, by the Python names that they were given."""

    cell: Cell
    template_names: list[str]
    source: str  # with what it took from other cells
    kernels: dict[str, Any]  # and host functions


def _kernels(cell: Cell, source: str, template_names: list[str]) -> dict[str, Kernel]:
    program = Program(source, cell.macros)
    chosen = {program.find(name).name: name for name in template_names}
    bare_names = [declaration.bare_name for declaration in program.kernels]
    kernels = {}
    for declaration in program.kernels:
        bare = declaration.bare_name
        if bare not in cell.mentions and re.search(rf"\b{bare}\b", source):
            continue  # another cell's, which shares a namespace with a helper
        name = bare if bare_names.count(bare) == 1 else declaration.name
        in_python, in_source = name.replace("::", "_"), chosen.get(declaration.name, name)
        try:
            kernels[in_python] = Kernel(source, in_source, macros=cell.macros)
        except NeedsArguments as error:
            print(f"{bare} is not defined. {error}, after %%cuda.")
    if not kernels:
        program.expect_to_compile()
    return kernels


def _definitions(cell: Cell, source: str, template_names: list[str]) -> dict[str, Any]:
    if not any(piece.is_host_code for piece in cell.pieces):
        return _kernels(cell, source, template_names)
    functions = host_functions(cell, source)
    # The cell has compiled. Its kernels may yet need more of torch than the lab's own have.
    with suppress(CompileError, TypeError):
        return _kernels(cell, without_host_code(source), template_names) | functions
    return functions


class _Magic:
    def __init__(self, shell: Any) -> None:
        self._shell, self._shared = shell, Shared()
        self._defined: list[_Defined] = []

    def _define(self, cell: Cell, template_names: list[str]) -> _Defined:
        source = self._shared.source_for(cell)
        try:
            kernels = _definitions(cell, source, template_names)
        except CompileError as error:
            if source == cell.source:
                raise
            try:  # perhaps it only shares a word with another cell, such as that one's macro N
                kernels = _definitions(cell, cell.source, template_names)
            except CompileError:
                raise error from None
        return _Defined(cell, template_names, source, kernels)

    def _refreshed(self, old: _Defined) -> _Defined:
        """Kernels follow an edit of their helpers, or they would silently go on running the old ones."""
        bound = {name: x for name, x in old.kernels.items() if self._shell.user_ns.get(name) is x}
        source = self._shared.source_for(old.cell) if bound else old.source
        if _without_lines(source) == _without_lines(old.source):
            return old._replace(kernels=bound)
        try:
            new = self._define(old.cell, old.template_names)
        except (CompileError, TypeError, ValueError) as error:
            print(f"Kept as before, since it no longer compiles: {', '.join(bound)}.\n{error}")
            return old._replace(source=source, kernels=bound)
        self._shell.push(kernels := {name: x for name, x in new.kernels.items() if name in bound})
        print(f"Compiled again: {', '.join(kernels)}. A .function() made earlier is unchanged.")
        return new._replace(kernels=kernels)

    def cuda(self, line: str, cell: str) -> None:
        """Compiles the cell, and defines a `lab.Kernel` for each `__global__` function, under its name.

        A host function that takes tensors or launches kernels becomes a Python function, as in an extension.
        A cell may use the functions, types and macros of other such cells. Its own macros, and the arguments
        of its templates, follow the magic: `%%cuda TILE=32 T=float blur<5>`.
        """
        definitions = [word.partition("=") for word in _TEMPLATE_NAME.sub("", line).split()]
        macros = {name: value if equals else 1 for name, equals, value in definitions}
        source = f"\n{cell}"  # the magic's own line, so that errors count lines as the cell does
        own = Cell(source, macros, f"cell{self._shell.execution_count}.cu")
        defined = self._define(own, _TEMPLATE_NAME.findall(line))
        self._shared.add(own)
        self._shell.push(defined.kernels)
        self._defined = [x for x in (*map(self._refreshed, self._defined), defined) if x.kernels]


def _without_lines(source: str) -> list[str]:
    """In any order, since running a cell again moves its declarations to the end."""
    return sorted(re.split(r"(?m)^#line .*\n", source))


def load_ipython_extension(shell: Any) -> None:
    known = shell.find_cell_magic("cuda")
    if not isinstance(getattr(known, "__self__", None), _Magic):  # or the cells so far would be forgotten
        shell.register_magic_function(_Magic(shell).cuda, "cell", "cuda")


def register_if_in_ipython() -> None:
    """Another package's `%%cuda` stays, until `%load_ext rtkernels.lab` asks for ours."""
    if (shell := ipython()) is not None and shell.find_cell_magic("cuda") is None:
        load_ipython_extension(shell)
