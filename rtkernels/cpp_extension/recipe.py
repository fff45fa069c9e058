"""What an extension is made from, and what its compiler flags mean here."""

from __future__ import annotations

import os
import re
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

# torch passes these to nvcc, and sources count on them.
_TORCH_MACROS = (
    "__CUDA_NO_HALF_OPERATORS__",
    "__CUDA_NO_HALF_CONVERSIONS__",
    "__CUDA_NO_BFLOAT16_CONVERSIONS__",
    "__CUDA_NO_HALF2_OPERATORS__",
    "__NVCC__",
)
_MACRO_OR_PATH = re.compile(r"(?:[-/]([DUI])|-(isystem|include))(.*)", re.DOTALL)
_ARITHMETIC = re.compile(r"--?(use_fast_math|(?:ftz|fmad|prec-div|prec-sqrt)=(?:true|false))")
_CPP_20 = re.compile(r"(?:--?std=|/std:)(?:c|gnu)\+\+2\w")


@dataclass(frozen=True)
class Recipe:
    """Plain data, which may be stored. A source is read from `texts` if it is there, and else from disk.

    A `partial` extension may lack the definitions of functions, and then fails only when one is called.
    """

    name: str
    sources: Sequence[str]
    cflags: Sequence[str] = ()
    cuda_cflags: Sequence[str] = ()
    include_paths: Sequence[str] = ()
    texts: Mapping[str, str] = field(default_factory=dict)
    partial: bool = False


@dataclass
class Flags:
    """Those of one language, sorted by what they do."""

    is_cuda: bool
    macros: dict[str, str]
    include_paths: list[str]
    first_includes: list[str] = field(default_factory=list)
    options: list[str] = field(default_factory=list)  # for NVRTC


def _split(given: Sequence[str]) -> list[str]:
    """torch joins flags into a shell's command, so one string may hold several, and quotes."""
    return shlex.split(" ".join(given).replace("\\", "\\\\") if os.name == "nt" else " ".join(given))


def without_paths(given: Sequence[str]) -> list[str]:
    """The words of these flags, less those that name a folder or a file to include."""
    kept, words = [], iter(_split(given))
    for word in words:
        if not (found := _MACRO_OR_PATH.fullmatch(word)) or found[1] in ("D", "U"):
            kept.append(word)
        elif not found[3].removeprefix("="):
            next(words, "")
    return kept


def flags_of(recipe: Recipe, is_cuda: bool) -> Flags:
    macros = {"TORCH_EXTENSION_NAME": recipe.name.rpartition(".")[2], "TORCH_API_INCLUDE_EXTENSION_H": "1"}
    flags = Flags(is_cuda, macros | dict.fromkeys(_TORCH_MACROS * is_cuda, "1"), [*recipe.include_paths])
    words, standard = iter(_split(recipe.cuda_cflags if is_cuda else recipe.cflags)), 17
    for word in words:
        if found := _MACRO_OR_PATH.fullmatch(word):
            kind, value = found[1] or found[2], found[3].removeprefix("=") or next(words, "")
            name, has_value, text = value.partition("=")
            if kind == "D":
                flags.macros[name] = text if has_value else "1"
            elif kind == "U":
                flags.macros.pop(name, None)
            else:
                (flags.first_includes if kind == "include" else flags.include_paths).append(value)
        elif is_cuda and (found := _ARITHMETIC.fullmatch(word)):
            flags.options.append(f"--{found[1]}")
        elif _CPP_20.fullmatch(word):
            standard = 20
    # A host compiler does not fuse a product with a sum.
    flags.options = [f"--std=c++{standard}", *dict.fromkeys(flags.options), *["--fmad=false"] * (not is_cuda)]
    return flags
