"""From a recipe to a module: reads the sources, compiles them, links them, and runs what starts them."""

from __future__ import annotations

import re
import sys
from collections.abc import Callable, Sequence
from types import ModuleType

# The first four are here for the services that they offer to C++.
from rtkernels.cpp_extension import aten, bindings, clib, compiling, cudart, gpu, names, operators, sources  # noqa: F401
from rtkernels.cpp_extension.extension import Extension
from rtkernels.cpp_extension.recipe import Recipe
from rtkernels.runtime import forks
from rtkernels.runtime.errors import CompileError
from rtkernels.runtime.ptx import printing

_latest: dict[str, tuple[list[str], Extension]] = {}  # by name, with its PTX


def compile_recipe(recipe: Recipe, report: Callable[[str], None] | None = None) -> list[str]:
    """The PTX of our library and of each source. `report` is told of each file that was not cached."""
    return compiling.compiled([*compiling.library(), *sources.units_of(recipe)], gpu.architecture(), report)


def _expect_definitions(extension: Extension) -> None:
    known = {*extension.externals, *printing.BUILT_IN}
    if missing := [name for name in extension.program.undefined if name not in known]:
        linked = extension.program.linked
        item = linked.by_name[missing[0]]
        user = next(each for each in linked.functions if item in linked.used_by(each))
        *_, (file, line) = re.findall(r"\.loc\s+(\d+)\s+(\d+)", user.text.partition(item.name)[0]) or [
            ("", "")
        ]
        place = f"{user.module.files[file]}:{line}: " if file else ""
        listed = ", ".join(dict.fromkeys(map(names.spoken, missing)))
        raise CompileError(
            f"{place}undefined symbol. No source of {extension.module.__name__} defines {listed}"
        )


def check_recipe(recipe: Recipe, report: Callable[[str], None] | None = None) -> None:
    """Compiles and links, and runs nothing."""
    _expect_definitions(Extension(recipe.name, compile_recipe(recipe, report)))


def _started(recipe: Recipe, texts: Sequence[str]) -> Extension:
    extension = Extension(recipe.name, texts)
    if not recipe.partial:
        _expect_definitions(extension)
    extension.start()
    if recipe.name in _latest:  # an edited extension takes over the operators of its earlier self
        for library in _latest[recipe.name][1].kept.pop("libraries", ()):
            library._destroy()
    extension.kept["libraries"] = operators.registrations(extension).register()
    return extension


def load_recipe(recipe: Recipe, verbose: bool = False) -> ModuleType:
    """The same module again, if nothing has changed since it was last loaded."""
    texts = compile_recipe(
        recipe, (lambda name: print(f"{recipe.name}: compiled {name}")) if verbose else None
    )
    with forks.postponed:
        before = _latest.get(recipe.name)
        if not before or before[0] != texts:
            _latest[recipe.name] = texts, _started(recipe, texts)
        module = _latest[recipe.name][1].module
        # Some projects import the name after loading it. A real module of that name stays.
        if recipe.name not in sys.modules or (before and sys.modules[recipe.name] is before[1].module):
            sys.modules[recipe.name] = module
    return module
