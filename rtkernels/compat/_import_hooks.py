"""Loaders that make a module out of nothing, or run a step of ours around another loader."""

from __future__ import annotations

import importlib
import importlib.util
import sys
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from importlib.abc import Loader
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

Step = Callable[[ModuleType], None]


def lazy(file: str, function: str) -> Step:
    """A step from a file of this package, which is imported only when the step runs."""
    return lambda module: getattr(importlib.import_module(f"rtkernels.compat.{file}"), function)(module)


def loaded(name: str) -> ModuleType | None:
    try:
        return importlib.import_module(name)
    except ImportError:
        return None


def source_of(spec: ModuleSpec | None) -> str:
    """Empty for a module that has none."""
    get_source = getattr(spec and spec.loader, "get_source", None)
    return (spec and get_source and get_source(spec.name)) or ""


class StandInLoader(Loader):
    """Makes a module that `fill` gives its contents."""

    def __init__(self, fill: Step) -> None:
        self._fill = fill

    def exec_module(self, module: ModuleType) -> None:
        self._fill(module)


def stand_in_spec(name: str, fill: Step) -> ModuleSpec:
    return ModuleSpec(name, StandInLoader(fill), origin="rtkernels.compat")


def made(name: str, fill: Step) -> ModuleType:
    """A stand-in that no import has asked for."""
    module = importlib.util.module_from_spec(stand_in_spec(name, fill))
    fill(module)
    return module


def is_stand_in(module: object) -> bool:
    return isinstance(getattr(module, "__loader__", None), StandInLoader)


class HookedLoader:
    """Another loader, with a step before it opens the module, a block around its run, and a step after."""

    def __init__(
        self,
        loader: Loader,
        *,
        before: Callable[[], None] | None = None,
        around: Callable[[ModuleType], AbstractContextManager[Any]] = nullcontext,
        after: Step | None = None,
    ) -> None:
        self._loader = loader
        self._before = before
        self._around = around
        self._after = after

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_loader"), name)

    def create_module(self, spec: ModuleSpec) -> ModuleType | None:
        if self._before:
            self._before()
        return self._loader.create_module(spec)

    def exec_module(self, module: ModuleType) -> None:
        # Tools that read a package's files choose how by the loader's type.
        module.__loader__ = self._loader
        if module.__spec__:
            module.__spec__.loader = self._loader
        with self._around(module):
            self._loader.exec_module(module)
        if self._after:
            self._after(module)


def find_elsewhere(name: str, path: Sequence[str] | None, skipped: object) -> ModuleSpec | None:
    """What an import would find without the finder `skipped`. A bare folder of that name is nothing."""
    for finder in sys.meta_path:
        if finder is not skipped and hasattr(finder, "find_spec") and (spec := finder.find_spec(name, path)):
            return spec if spec.loader else None
    return None
