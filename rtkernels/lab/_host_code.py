"""Host functions in the lab: those of a `%%cuda` cell, and an extension's as `check` calls them."""

from __future__ import annotations

import functools
import re
import shlex
from collections.abc import Callable
from typing import Any

from rtkernels.lab._cells import Cell
from rtkernels.lab._program import FILE


def without_host_code(source: str) -> str:
    """What the lab's kernels are compiled from. Every line keeps its number."""
    for piece in Cell(source, {}, FILE).pieces:
        if piece.is_host_code:
            source = source.replace(piece.text, "\n" * piece.text.count("\n"), 1)
    return source


def host_functions(cell: Cell, source: str) -> dict[str, Any]:
    """What the cell's PYBIND11_MODULE binds or, without one, its host functions that are not templates."""
    from rtkernels.cpp_extension.loading import load_recipe
    from rtkernels.cpp_extension.recipe import Recipe

    pieces = [piece for piece in cell.pieces if piece.is_host_code]
    plain = [x for x in pieces if not re.match(r"(template|static|struct|class|namespace)\b", x.text)]
    names = sorted(
        {name for piece in plain for name in piece.defines if f"{name}(" in "".join(piece.text.split())}
    )
    if "PYBIND11_MODULE" not in cell.mentions:
        bound = "".join(f'm.def("{name}", {name});' for name in names)
        source += f"\nPYBIND11_MODULE(cell, m) {{ {bound} }}"
    flags = [shlex.quote(f"-D{name}={value}") for name, value in cell.macros.items()]
    recipe = Recipe("_".join(["cuda_cell", *names]), [FILE], cuda_cflags=flags, texts={FILE: source})
    return {name: each for name, each in vars(load_recipe(recipe)).items() if not name.startswith("__")}


def is_of_an_extension(function: Any) -> bool:
    return hasattr(function, "overloads")


def giving_what_it_writes(function: Callable[..., Any]) -> Callable[..., Any]:
    """It gets copies of its tensors. If it returns none, those copies are its results."""
    from torch import Tensor

    def copy(x: Any) -> Any:
        if not isinstance(x, Tensor):
            return x
        return x.new_empty(0).set_(x.untyped_storage().clone(), x.storage_offset(), x.shape, x.stride())

    @functools.wraps(function, updated=())
    def call(*arguments: Any, **keywords: Any) -> list[Tensor]:
        arguments, keywords = tuple(map(copy, arguments)), {name: copy(x) for name, x in keywords.items()}
        result = function(*arguments, **keywords)
        returned = [
            x for x in (result if isinstance(result, list | tuple) else [result]) if isinstance(x, Tensor)
        ]
        return returned or [x for x in (*arguments, *keywords.values()) if isinstance(x, Tensor)]

    return call
