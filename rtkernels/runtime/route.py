"""Which backend and which kernel variant a call uses.

The choice is a string, so that it can be an operator's argument: that is how it gets into a
compiled graph, and from a forward pass to its backward pass.
"""

from __future__ import annotations

import itertools
import threading
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

DEFAULT = "auto"
BACKENDS = ("auto", "emulator", "reference")


@dataclass(frozen=True, eq=False)
class Variant:
    """Replacements for parts of the built-in kernels. Hashed by identity, so never stale."""

    sources: Mapping[str, str] = field(default_factory=dict)  # file name in cuda_src -> text
    macros: Mapping[str, object] = field(default_factory=dict)
    tuning: Mapping[str, int] = field(default_factory=dict)  # overrides of the launch table
    functions: Mapping[str, Callable[..., Any]] = field(default_factory=dict)  # replaced passes
    filter: Any = None  # an interpolation filter in place of the operator's own


BUILT_IN = Variant()
_variants: dict[str, Variant] = {"": BUILT_IN}
_serial = itertools.count(1)


class _Current(threading.local):
    def __init__(self) -> None:
        self.route = DEFAULT


current = _Current()
after_block: list[Callable[[], None]] = []  # called when a `choose` block has ended


def register(variant: Variant) -> str:
    """The key under which `choose` knows this variant."""
    key = f"variant{next(_serial)}"
    _variants[key] = variant
    return key


def resolve(route: str) -> tuple[str, Variant]:
    backend, _, key = route.partition("+")
    if key not in _variants:
        raise ValueError(f"this call was recorded with a kernel variant ({key}) of another process")
    return backend, _variants[key]


def current_filter() -> Any:
    return resolve(current.route)[1].filter


class choose:
    """Within the block, this thread's calls use the given backend, variant key, or both."""

    def __init__(self, backend: str | None = None, variant: str | None = None) -> None:
        if backend is not None and backend not in BACKENDS:
            raise ValueError(f"backend is {backend!r}; expected one of {', '.join(map(repr, BACKENDS))}")
        self._backend, self._variant = backend, variant
        self._outer: list[str] = []

    def __enter__(self) -> None:
        self._outer.append(current.route)
        backend, _, key = current.route.partition("+")
        backend = self._backend or backend
        key = key if self._variant is None else self._variant
        current.route = f"{backend}+{key}" if key else backend

    def __exit__(self, *exception: object) -> None:
        current.route = self._outer.pop()
        for listener in after_block:
            listener()
