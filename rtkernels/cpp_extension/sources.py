"""Reads a source file with all the user's headers that it includes, and rewords them for NVRTC.

NVRTC is given these texts and never the user's folders. So what is compiled is exactly what the cache's key
was made from, and an extension that is moved elsewhere keeps its key.
"""

from __future__ import annotations

import os
import re
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from rtkernels.cpp_extension import includes
from rtkernels.cpp_extension.recipe import Flags, Recipe, flags_of

_INCLUDE = re.compile(
    r'^([ \t]*#[ \t]*(include|define[ \t]+\w+[ \t])[ \t]*)(["<])([^">\n]+)[">]', re.MULTILINE
)
NOT_CODE = (
    r'//(?:\\\n|[^\n])*|/\*[\s\S]*?\*/|R"(?P<fence>\w*)\([\s\S]*?\)(?P=fence)"'
    r"""|"(?:\\[\s\S]|[^"\\\n])*"|(?<![\da-fA-F])'(?:\\.|[^'\\\n])+'"""
)
_REWORDED = re.compile(
    rf"{NOT_CODE}|\b(?P<word>throw\b(?!\s*\(\s*\))(?P<again>(?=\s*;))?|catch\s*\((?P<caught>[^()]*)\)"
    r"|(?:try|thrust|__ballot|__any|__all|__CUDACC_RTC__|__CUDACC__|__CUDA_ARCH__)\b)"
)
THRUST = "rtkernels_thrust"  # CUB's own headers declare parts of the real one
_KINDS = {".cu": True, ".cpp": False, ".cc": False, ".cxx": False, ".c": False, ".c++": False}


@dataclass
class Unit:
    """One source file and its headers. A name is a path from `root`, and the first is the source's."""

    root: str
    flags: Flags
    files: dict[str, str] = field(default_factory=dict)
    included: set[str] = field(default_factory=set)  # our headers
    first_includes: str = ""  # the lines for the flag -include

    @property
    def name(self) -> str:
        return next(iter(self.files))


class _Reader:
    """Reads each file once for each language, however many sources include it."""

    def __init__(self, recipe: Recipe, root: str, is_cuda: bool) -> None:
        self._root, self._flags = root, flags_of(recipe, is_cuda)
        self._texts = {os.path.abspath(name): text for name, text in recipe.texts.items()}
        folders = map(os.path.abspath, self._flags.include_paths)
        self._folders = [folder for folder in folders if not includes.is_of_the_system(folder)]
        self._read: dict[str, tuple[str, list[str], set[str]]] = {}
        self._names: dict[str, str] = {}

    def _name(self, path: str) -> str:
        if path not in self._names:
            same_drive = os.path.splitdrive(path)[0] == os.path.splitdrive(self._root)[0]
            self._names[path] = "./" + (os.path.relpath(path, self._root) if same_drive else path).replace(
                "\\", "/"
            )
        return self._names[path]

    def _redirect(self, folder: str, paths: list[str], ours: set[str], found: re.Match[str]) -> str:
        """Points an #include, or a macro that may be for one, at the file that it means."""
        start, name, is_macro = found[1], found[4], found[2] != "include"
        own = includes.stand_in(name)
        if is_macro and not re.search(r"\.(h|hpp|cuh|inl|cu)$", name):
            return found[0]
        for place in [folder] * (found[3] == '"') + (self._folders if own is None else []):
            if os.path.isfile(path := os.path.abspath(os.path.join(place, name))):
                paths.append(path)
                return f'{start}"{self._name(path)}"'
        if own is not None and not is_macro:
            ours.update([own] * bool(own))
            return ""
        if includes.is_ours(name) or name in ("cuda_fp16.h", "cuda_bf16.h"):
            ours.add(name)
        return found[0]

    def _file(self, path: str) -> tuple[str, list[str], set[str]]:
        if path not in self._read:
            paths: list[str] = []
            ours = {includes.TORCH} if path in self._texts else set()
            text = self._texts[path] if ours else Path(path).read_text("utf-8-sig", errors="replace")
            text = _INCLUDE.sub(partial(self._redirect, os.path.dirname(path), paths, ours), text)
            self._read[path] = text, paths, ours
        return self._read[path]

    def unit(self, source: str) -> Unit:
        unit, (text, paths, ours) = Unit("" if self._texts else self._root, self._flags), self._file(source)
        paths, unit.included = [*paths], {*ours}
        first = "".join(f'#include "{name}"\n' for name in self._flags.first_includes)
        unit.first_includes = _INCLUDE.sub(partial(self._redirect, ".", paths, unit.included), first)
        unit.files[self._name(source)] = text
        for path in paths:  # which grows
            if (name := self._name(path)) not in unit.files:
                unit.files[name], more, ours = self._file(path)
                paths += more
                unit.included |= ours
        return unit


def units_of(recipe: Recipe) -> list[Unit]:
    paths = list(dict.fromkeys(map(os.path.abspath, recipe.sources)))
    # Some projects list their headers too.
    paths = [path for path in paths if Path(path).suffix not in (".h", ".hpp", ".cuh")]
    if not paths:
        raise ValueError(f"the extension {recipe.name} has no sources")
    for path in paths:
        if Path(path).suffix not in _KINDS:
            raise ValueError(f"{path} is not C++ or CUDA source: expected one of {', '.join(_KINDS)}")
    root = os.path.commonpath([*map(os.path.dirname, paths)])
    readers = {is_cuda: _Reader(recipe, root, is_cuda) for is_cuda in (False, True)}
    return [readers[_KINDS[Path(path).suffix]].unit(path) for path in paths]


def reworded(text: str, is_cuda: bool) -> str:
    """With what rtkernels/host/language.h offers in place of exceptions. Every line keeps its number."""

    def replace(found: re.Match[str]) -> str:
        word, lines = found["word"], "\n" * found[0].count("\n")
        if not word:
            return found[0]
        if word.startswith("throw"):
            return "rtkernels::Throw() =" + (" 0" if found["again"] is not None else "")
        if word.startswith("catch"):
            is_named = re.search(r"[\w>][\s&*]+(?!const\b)\w+\s*$", found["caught"].replace("const ", ""))
            bound = (
                f" if ({' '.join(found['caught'].split())} = rtkernels::Uncaught(); true)" if is_named else ""
            )
            return f"if (false){bound}{lines}"
        if word in ("__ballot", "__any", "__all"):
            return f"rtkernels{word}"
        # NVRTC defines these three for every file, and a source must see what nvcc or g++ would define.
        if word.startswith("__"):
            return word if is_cuda and word != "__CUDACC_RTC__" else f"{word}UNSET"
        return THRUST if word == "thrust" else ""

    return _REWORDED.sub(replace, text)
