"""What `rtkernels install` puts in place of a binary, and how that is opened.

This is a stored format, described in docs/extensions.md. The modules that it writes call `fill` by this name,
so every later release must keep it, and must read every earlier `FORMAT`.
"""

from __future__ import annotations

import json
import os
import re
import shlex
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from rtkernels.cpp_extension import includes, sources
from rtkernels.cpp_extension.loading import load_recipe
from rtkernels.cpp_extension.recipe import Recipe, flags_of, without_paths

FORMAT = 1
_SUFFIX = ".rtkernels"
_LANGUAGES = {"cxx": False, "cuda": True}
_MODULE = '''"""Written by `rtkernels install`. It loads this extension from its source."""

__import__("rtkernels.cpp_extension.installed", fromlist=["fill"]).fill(globals())
'''
# It runs at every start of Python, so it imports nothing of ours.
_FINDER = '''"""Written by `rtkernels install -e`. It finds a project's extensions outside its checkout."""

import os
import sys
from importlib.machinery import ModuleSpec, PathFinder

NAMES = {names!r}


class Finder:
    @staticmethod
    def find_spec(name, path=None, target=None):
        if name not in NAMES or getattr(PathFinder.find_spec(name, path), "loader", None):
            return None
        from importlib.util import spec_from_file_location

        return spec_from_file_location(name, os.path.join(__file__[:-3] + "{suffix}", name + ".py"))


class PackageFinder:
    """The last resort, for a package that has nothing in it but an extension."""

    @staticmethod
    def find_spec(name, path=None, target=None):
        if any(each.startswith(name + ".") for each in NAMES):
            return ModuleSpec(name, None, is_package=True)


sys.meta_path.insert(0, Finder)
sys.meta_path.append(PackageFinder)
'''


def _described(recipe: Recipe, root: Path, folder: str) -> bytes:
    """`recipe.json`. Its paths start at `root`, which will be found at `folder`."""

    def portable(path: str) -> str:
        is_inside = Path(path).is_relative_to(root)
        return (Path(path).relative_to(root) if is_inside else Path(path)).as_posix()

    stored: dict[str, Any] = {"format": FORMAT, "name": recipe.name, "root": folder}
    stored["sources"] = [*map(portable, recipe.sources)]
    for language, is_cuda in _LANGUAGES.items():
        flags = flags_of(recipe, is_cuda)
        # A copy has every header that it needs, and must not look outside itself.
        is_copy = not os.path.isabs(folder)
        paths = [path for path in flags.include_paths if not is_copy or Path(path).is_relative_to(root)]
        stored[language] = {
            "flags": without_paths(recipe.cuda_cflags if is_cuda else recipe.cflags),
            "include_paths": [*map(portable, paths)],
            "first_includes": [*map(portable, flags.first_includes)],
        }
    return json.dumps(stored, indent=1).encode() + b"\n"


def _flags(root: Path, flags: Sequence[str], folders: Iterable[str], first: Iterable[str]) -> list[str]:
    folders = (os.path.abspath(root / folder) for folder in folders)
    words = [*flags, *(f"-I{folder}" for folder in folders if not includes.is_of_the_system(folder))]
    for name in first:  # any other is found on the include path
        words += ["-include", os.path.abspath(root / name) if (root / name).is_file() else name]
    return [*map(shlex.quote, words)]


def anchored(recipe: Recipe, root: Path) -> Recipe:
    """With absolute paths, for a recipe whose paths start at `root`."""
    flags = []
    for is_cuda, words in (False, recipe.cflags), (True, recipe.cuda_cflags):
        given = flags_of(recipe, is_cuda)
        flags.append(_flags(root, without_paths(words), given.include_paths, given.first_includes))
    return Recipe(recipe.name, [os.path.abspath(root / path) for path in recipe.sources], flags[0], flags[1])


def copied_files(recipe: Recipe) -> dict[str, bytes]:
    """The files of an anchored recipe, by their paths in site-packages. They need no checkout."""
    read = {os.path.join(unit.root, name) for unit in sources.units_of(recipe) for name in unit.files}
    paths = sorted({Path(os.path.abspath(path)) for path in (*read, *recipe.sources)})
    folders = {Path(each) for is_cuda in (False, True) for each in flags_of(recipe, is_cuda).include_paths}
    used = [folder for folder in folders if any(path.is_relative_to(folder) for path in paths)]
    root = Path(os.path.commonpath([*used, *(path.parent for path in paths)]))
    place = recipe.name.replace(".", "/")
    files = {
        f"{place}.py": _MODULE.encode(),
        f"{place}{_SUFFIX}/recipe.json": _described(recipe, root, "src"),
    }
    for path in paths:
        files[f"{place}{_SUFFIX}/src/{path.relative_to(root).as_posix()}"] = path.read_bytes()
    return files


def editable_files(project: str, recipes: Sequence[Recipe], checkout: Path) -> dict[str, bytes]:
    """As `copied_files`, but these point into the checkout. Nothing is written there."""
    finder = "_rtkernels_editable_" + re.sub(r"\W", "_", project)
    text = _FINDER.format(names=[recipe.name for recipe in recipes], suffix=_SUFFIX)
    files = {f"{finder}.pth": f"import {finder}\n".encode(), f"{finder}.py": text.encode()}
    for recipe in recipes:
        place = f"{finder}{_SUFFIX}/{recipe.name}"
        files[f"{place}.py"] = _MODULE.encode()
        files[f"{place}{_SUFFIX}/recipe.json"] = _described(recipe, checkout, checkout.as_posix())
    return files


def recipe_beside(module_file: str) -> Recipe:
    folder = Path(module_file).with_suffix(_SUFFIX)
    try:
        stored = json.loads((folder / "recipe.json").read_bytes())
        if stored["format"] > FORMAT:
            raise ImportError(f"{module_file} was installed by a later rtkernels. Upgrade rtkernels.")
        root = folder / stored["root"]
        cflags, cuda_cflags = (
            _flags(root, each["flags"], each["include_paths"], each["first_includes"])
            for each in map(stored.__getitem__, _LANGUAGES)
        )
        paths = [os.path.abspath(root / path) for path in stored["sources"]]
        for path in paths:
            os.stat(path)
        return Recipe(stored["name"], paths, cflags, cuda_cflags)
    except (OSError, ValueError, KeyError, TypeError) as error:
        advice = "Run `rtkernels install` on its project again"
        raise ImportError(f"{module_file} cannot read its recipe or sources ({error}). {advice}.") from None


def fill(namespace: dict[str, Any]) -> None:
    """Gives an installed module, whose globals these are, all that its extension defines."""
    module = load_recipe(recipe_beside(namespace["__file__"]))
    of_the_import = ("__name__", "__package__", "__loader__", "__spec__")
    namespace.update({name: value for name, value in vars(module).items() if name not in of_the_import})
