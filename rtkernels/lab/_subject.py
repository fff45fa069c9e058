"""Whatever `check` or `bench` is given, behind one interface, and the cases that suit it."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Self

import torch
from torch import Tensor

import rtkernels
from rtkernels._measure.verify_cases import Case
from rtkernels._measure.workloads import Call
from rtkernels.lab._function import Function, differentiable_positions
from rtkernels.lab._inputs import fewer_rows, make_call
from rtkernels.lab._kernel import Kernel
from rtkernels.lab._operators import FAMILY_OF, Family, built_in_name
from rtkernels.lab._scope import Scope


def _describe(call: Call) -> str:
    def shown(x: Any) -> str:
        if isinstance(x, Tensor):
            return f"{str(x.dtype).removeprefix('torch.')}{list(x.shape)}"
        return f"[{', '.join(map(shown, x))}]" if isinstance(x, list) else repr(x)

    return f"({', '.join(map(shown, call.args))})"


@dataclass(frozen=True, kw_only=True, eq=False)
class Given(Case):
    """A call of the user's."""

    given: Call

    def call(self) -> Call:
        return self.given

    def describe(self) -> str:
        return _describe(self.given)

    def smaller(self) -> Iterator[Self]:
        return (replace(self, given=call) for call in fewer_rows(self.given))


@dataclass(frozen=True, kw_only=True, eq=False)
class Generated(Case):
    """What the user's function of a size gives. The arguments at `generic` are converted to `dtype`."""

    make: Callable[[int], Any]
    size: int
    function: str
    generic: tuple[int, ...] = ()

    @cached_property
    def _call(self) -> Call:
        with torch.random.fork_rng([]):
            torch.default_generator.manual_seed(self.size)
            made = self.make(self.size)
        call = make_call(self.function, made if isinstance(made, (list, tuple)) else [made])
        return call.map(lambda x: x.to(self.dtype), self.generic)

    def call(self) -> Call:
        return self._call

    def describe(self) -> str:
        return f"size {self.size}: {_describe(self._call)}"

    def smaller(self) -> Iterator[Self]:
        return self._fewer("size")


@dataclass(frozen=True, kw_only=True, eq=False)
class Narrowed(Case):
    """Another case, without some gradients and keyword arguments."""

    whole: Case
    differentiable: tuple[int, ...]
    without: frozenset[str] = field(default_factory=frozenset)

    @classmethod
    def of(
        cls, case: Case, differentiable: tuple[int, ...], without: frozenset[str] = frozenset()
    ) -> Narrowed:
        shared = {name: getattr(case, name) for name in Case.__dataclass_fields__}
        return cls(whole=case, differentiable=differentiable, without=without, **shared)

    def call(self) -> Call:
        call = self.whole.call()
        kwargs = {name: value for name, value in call.kwargs.items() if name not in self.without}
        return replace(call, kwargs=kwargs, differentiable=self.differentiable)

    def describe(self) -> str:
        return self.whole.describe()

    def smaller(self) -> Iterator[Self]:
        return (replace(self, whole=case) for case in self.whole.smaller())


def _accepts(function: Any, keyword: str) -> bool:
    try:
        inspect.signature(function).bind_partial(**{keyword: None})
    except (TypeError, ValueError):
        return False
    return True


class Subject:
    """A variant, a sampler or one of its methods, a built-in operator, or any other function.

    `operator` is the public function whose signature it has, or empty. `families` are those it serves.
    """

    def __init__(self, given: Any, reference: Any = None, like: str = "") -> None:
        if isinstance(given, Kernel):
            raise TypeError(f"{given.name} returns nothing to compare; pass {given.name}.function(...)")
        owner = getattr(given, "__self__", given)
        self.scope = owner if isinstance(owner, Scope) else None
        if self.scope is None and not callable(given):
            raise TypeError(f"got a {type(given).__name__}; expected a variant, a sampler or a function")
        self.given, self.reference = given, reference
        self.name: str = self.scope.name if self.scope else getattr(given, "__name__", type(given).__name__)
        self.ours = bool(self.scope or built_in_name(given))  # it takes every form of its operators
        own = getattr(given, "_operator", None) or (self.scope and getattr(given, "__name__", None))
        self.operator: str = own or built_in_name(given) or built_in_name(reference) or like
        self.families: tuple[Family, ...] = (FAMILY_OF[self.operator],) if self.operator else ()
        if isinstance(given, Scope) and not own:  # a whole sampler
            self.operator = self.operator or "ms_deform_attn"
            self.families = given._families if reference is None else (FAMILY_OF[self.operator],)

    def function(self, call: Call) -> Callable[..., Any]:
        if self.scope:
            return self.scope._bound(call.function)
        return getattr(rtkernels, call.function) if self.ours else self.given

    def oracle(self, call: Call) -> Callable[..., Any] | None:
        """What to run under `backend("reference")`. None is the built-in operator."""
        return self.reference or (self.function(call) if self.scope else None)

    def suited(self, case: Case, gradients: bool = True) -> Case | None:
        """The case as this subject and its reference can take it, or None if they cannot."""
        call, own_case = case.call(), isinstance(case, (Given, Generated))
        foreign = [
            f for f in (None if self.ours else self.given, self.reference) if f and not built_in_name(f)
        ]
        # Beyond 2^24, float32 no longer says where on a repeated map a sample lies.
        filter = self.scope and self.scope._filter
        if case.placement == "huge" and filter and {filter.border_x, filter.border_y} != {"zeros"}:
            return None
        refused = frozenset(name for name in call.kwargs if not all(_accepts(f, name) for f in foreign))
        another_form = call.function != self.operator and (foreign or self.reference)
        if not own_case and (another_form or refused - {"box_grad"}):
            return None
        if foreign and case.placement in ("huge", "not finite"):
            return None
        differentiable = call.differentiable[: 1 if "box_grad" in refused else None] if gradients else ()
        if isinstance(self.given, Function) and gradients:
            differentiable = differentiable_positions(self.given, differentiable)
        if refused or differentiable != call.differentiable:
            return Narrowed.of(case, differentiable, refused & {"box_grad"})
        return case
