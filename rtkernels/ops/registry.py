"""Finds the operators, and each one's parts, by listing this folder. No other list names them."""

from __future__ import annotations

import importlib
import importlib.util
import pkgutil
from collections.abc import Iterable, Iterator
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import TypeVar

Kind = TypeVar("Kind")


@cache
def packages() -> tuple[str, ...]:
    found = pkgutil.iter_modules([str(Path(__file__).parent)], f"{__package__}.")
    return tuple(module.name for module in found if module.ispkg)


def parts(name: str, among: Iterable[str] | None = None) -> Iterator[ModuleType]:
    """Imports the file of this name from every folder that has one. It may be a folder of several files."""
    for package in packages() if among is None else among:
        if spec := importlib.util.find_spec(f"{package}.{name}"):
            inner = pkgutil.iter_modules(spec.submodule_search_locations or [], f"{spec.name}.")
            yield from map(importlib.import_module, [module.name for module in inner] or [spec.name])


def defined_in(name: str, kind: type[Kind]) -> list[Kind]:
    """The objects of this class that those files define."""
    return [x for part in parts(name) for x in vars(part).values() if isinstance(x, kind)]
