"""Which backend and which kernel variant a call uses.

The choice is a string, so that it can be an operator's argument: that is how it gets into a
compiled graph, and from a forward pass to its backward pass. It is the backend, then "+" and a key
for each variant in force, outermost first. A key either holds its variant's whole content, or is random:
so in another process, a stored program finds the same variant or none.
"""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakKeyDictionary

DEFAULT = "auto"
BACKENDS = ("auto", "emulator", "reference")
TRANSLATOR = "translator"  # CUDA source on the CPU, at speed. The lab and the benchmark choose it.
PORTABLE = "lab1:"  # starts a key that holds its content


@dataclass(frozen=True, eq=False)
class Overrides:
    """Replacements for parts of the built-in kernels. Hashed by identity, so never stale."""

    sources: Mapping[str, str] = field(default_factory=dict)  # file name in cuda_src -> text
    macros: Mapping[str, object] = field(default_factory=dict)
    tuning: Mapping[str, int] = field(default_factory=dict)  # overrides of the launch table
    functions: Mapping[str, Callable[..., Any]] = field(default_factory=dict)  # replaced passes
    filter: Any = None  # an interpolation filter in place of the operator's own
    operators: tuple[str, ...] = ()  # those whose results it may change
    observer: Callable[..., None] | None = None  # is told (host, operator, arguments) before each run


BUILT_IN = Overrides()
_variants: dict[str, Overrides] = {"": BUILT_IN}  # by key, and by the keys of nested blocks
rebuilders: list[Callable[[str], Overrides]] = []  # the lab adds what reads a portable key


@dataclass
class _Loan:
    """A block's route, as given to the threads that were started inside it."""

    route: str
    ended: bool = False


_borrowers: WeakKeyDictionary[threading.Thread, _Loan] = WeakKeyDictionary()


class _Current(threading.local):
    def __init__(self) -> None:
        self.borrowed = _borrowers.get(threading.current_thread()) if _borrowers else None
        self.route = self.borrowed.route if self.borrowed else DEFAULT
        self.outer: list[str] = []  # the routes around the open blocks
        self.lent: dict[int, _Loan] = {}  # by the depth of the block


current = _Current()


def register(variant: Overrides, key: str | None = None) -> str:
    """The key under which `choose` knows this variant. Without a portable one, only this process will."""
    key = key or f"local:{os.urandom(12).hex()}"
    _variants.setdefault(key, variant)
    return key


def _variant(key: str) -> Overrides:
    if key in _variants:
        return _variants[key]
    if key.startswith(PORTABLE):
        if not rebuilders:
            raise ValueError(
                "this program holds a Sampler or Variant; `import rtkernels.lab` before running it"
            )
        return _variants.setdefault(key, rebuilders[0](key))
    if key.startswith("local:"):
        raise ValueError(
            "this program was made in another process, under a Variant or Sampler with a Python function in "
            "it, which a program cannot carry; pickle the model instead, or export it again here"
        )
    raise ValueError(
        f"this program names a Sampler or Variant ({key:.20}) in the form of another release of rtkernels; "
        "export it again. (Those of 0.1.0 hold only a number, which does not say what it was.)"
    )


def _layers(route: str) -> list[Overrides]:
    return [_variant(key) for key in route.split("+")[1:]]


def resolve(route: str) -> tuple[str, Overrides]:
    """The backend, and the route's variants as one. The inner wins where two change the same thing."""
    backend, _, keys = route.partition("+")
    if keys not in _variants:
        merged = BUILT_IN
        for inner in _layers(route):
            merged = Overrides(
                {**merged.sources, **inner.sources},
                {**merged.macros, **inner.macros},
                {**merged.tuning, **inner.tuning},
                {**merged.functions, **inner.functions},
                inner.filter or merged.filter,
            )
        _variants.setdefault(keys, merged)
    return backend, _variants[keys]


def current_filter() -> Any:
    filters = [layer.filter for layer in _layers(current.route) if layer.filter]
    return filters[-1] if filters else None


def expect_no_kernel_changes(route: str, operator: str) -> None:
    """Before an operator's reference runs, which follows a filter but has no kernels to change."""
    for layer in _layers(route):
        if layer.functions and operator in layer.operators:
            raise RuntimeError(
                f'a Variant changes the kernels of {operator}, and backend("reference") runs none (nor does '
                "a device that has no kernels); leave one of the two out"
            )


def expect_built_in(route: str, operator: str) -> None:
    """Before an operator is written to ONNX."""
    if any(operator in layer.operators for layer in _layers(route)):
        raise NotImplementedError(
            f"{operator} runs under a lab Sampler or Variant, and ONNX would get the built-in operator in "
            'its place. Export a Sampler under rtkernels.backend("reference"), which writes out its '
            "arithmetic; a Variant has no ONNX form"
        )


class choose:
    """Within the block, this thread's calls use the given backend, variant key, or both."""

    def __init__(self, backend: str | None = None, variant: str | None = None) -> None:
        if backend is not None and backend not in (*BACKENDS, TRANSLATOR):
            raise ValueError(f"backend is {backend!r}; expected one of {', '.join(map(repr, BACKENDS))}")
        self._backend, self._variant = backend, variant

    def __enter__(self) -> None:
        current.outer.append(current.route)
        backend, _, key = current.route.partition("+")
        backend = self._backend or backend
        key = key if self._variant is None else self._variant
        current.route = f"{backend}+{key}" if key else backend

    def __exit__(self, *exception: object) -> None:
        leave()


def for_cuda_on_the_cpu() -> str:
    """The backend for a user's CUDA source that is given CPU arrays."""
    return "emulator" if current.route.startswith("emulator") else TRANSLATOR


def leave() -> None:
    """Ends the innermost block."""
    if current.lent and (loan := current.lent.pop(len(current.outer), None)):
        loan.ended = True
    current.route = current.outer.pop()


def run_on(route: str, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """For work that was arranged on that route and is done later, whatever blocks are open by then."""
    if route == current.route:
        return function(*args, **kwargs)
    current.outer.append(current.route)
    current.route = route
    try:
        return function(*args, **kwargs)
    finally:
        leave()


def lend_to(thread: threading.Thread) -> None:
    """Gives the current route to a thread that is about to start, for as long as its block is open."""
    if current.borrowed and not current.outer:
        _borrowers[thread] = current.borrowed
    else:
        _borrowers[thread] = current.lent.setdefault(len(current.outer), _Loan(current.route))


def expect_block_open() -> None:
    """Before a call. Work that outlasts its block may be the block's own, or other work given to a pool."""
    if current.borrowed and current.borrowed.ended and current.route != DEFAULT:
        raise RuntimeError(
            "this thread was started inside a `with` block (rtkernels.backend, a Sampler or a Variant) that "
            "has ended, so it is unclear whether the block covers this call. Join the thread inside the "
            "block, or start it outside and open the block in the thread"
        )
