"""Replaces the sampling code of a whole source file, and so of every model that is built from it."""

from __future__ import annotations

import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from types import FunctionType, ModuleType
from typing import Any

from rtkernels.compat._patching.sampling import replacement
from rtkernels.compat._patching.wrappers import OFFSETS, is_wrapper, tracing_methods


def _classes(file: ModuleType) -> list[type]:
    return [member for member in list(vars(file).values()) if isinstance(member, type)]


def _replace_sampling(file: ModuleType) -> list[tuple[object, str, Any]]:
    """Returns the owner, name and earlier value of each sampling function that it found."""
    places: list[tuple[object, str, Any]] = [(file, name, member) for name, member in vars(file).items()]
    places += [(kind, "forward", vars(kind).get("forward")) for kind in _classes(file)]
    found = [place for place in places if replacement(place[2])]
    for owner, name, original in found:
        setattr(owner, name, replacement(original))
    return found


def _is_deformable_attention(kind: type) -> bool:
    initialiser = vars(kind).get("__init__")
    return isinstance(initialiser, FunctionType) and OFFSETS in initialiser.__code__.co_names


def patch_file(file: ModuleType) -> None:
    """For the rest of the process. It can be repeated."""
    own = [kind for kind in _classes(file) if kind.__module__ == file.__name__]
    if not _replace_sampling(file):
        for kind in filter(_is_deformable_attention, own):
            warnings.warn(
                f"rtkernels cannot serve {file.__name__}.{kind.__name__}, which keeps its own code: "
                "this version samples in a way that rtkernels does not know",
                stacklevel=2,
            )
    for kind in filter(is_wrapper, own):
        for name, method in tracing_methods(kind).items():
            setattr(kind, name, method)


@contextmanager
def files_patched(files: Iterable[ModuleType]) -> Iterator[None]:
    """For the length of the block."""
    replaced = [place for file in files for place in _replace_sampling(file)]
    try:
        yield
    finally:
        for owner, name, original in reversed(replaced):
            setattr(owner, name, original)
