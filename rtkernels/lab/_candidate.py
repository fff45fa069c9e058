"""Whatever `check` or `bench` is given, behind one interface."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import rtkernels
from rtkernels.lab._function import Function
from rtkernels.lab._host_code import giving_what_it_writes, is_of_an_extension
from rtkernels.lab._inputs import UsersCase, built_in_name
from rtkernels.lab._kernel import Kernel
from rtkernels.lab._scope import Scope
from rtkernels.verify.calls import Call, is_inexact
from rtkernels.verify.cases import Case
from rtkernels.verify.records import record_of


def _accepts(function: Any, keyword: str) -> bool:
    try:
        inspect.signature(function).bind_partial(**{keyword: None})
    except (TypeError, ValueError):
        return False
    return True


class Candidate:
    """A variant, a sampler or one of its methods, a built-in operator, or any other function.

    Attributes:
        scope: the variant or sampler, if it is one.
        is_host_function: it is an extension's, so it has no gradients and may write to its arguments.
        ours: it runs through a built-in operator, so it takes every form of that operator.
        operator: the public function whose signature it has, or empty. `like` is the last resort.
        records: those of the operators that it can be tried on.
    """

    def __init__(self, given: Any, reference: Any = None, like: str = "") -> None:
        if isinstance(given, Kernel):
            raise TypeError(f"{given.name} returns nothing to compare; pass {given.name}.function(...)")
        owner = getattr(given, "__self__", given)
        self.scope = owner if isinstance(owner, Scope) else None
        if self.scope is None and not callable(given):
            raise TypeError(f"got a {type(given).__name__}; expected a variant, a sampler or a function")
        self.is_host_function = is_of_an_extension(given)
        if self.is_host_function:
            given, reference = giving_what_it_writes(given), reference and giving_what_it_writes(reference)
        self.given, self.reference = given, reference
        self.name: str = self.scope.name if self.scope else getattr(given, "__name__", type(given).__name__)
        if isinstance(owner, type) and self.name == "apply":  # of an autograd.Function
            self.name = owner.__name__
        self.ours = bool(self.scope or built_in_name(given))
        self.operator: str = built_in_name(given) or built_in_name(reference) or like
        if self.scope and given is not self.scope:  # a sampler's method
            self.operator = given.__name__
        elif self.scope:
            self.operator = (
                self.scope._operator or self.operator or next(iter(self.scope._records[0].functions))
            )
        self.records = [record_of(self.operator)] if self.operator else []
        if isinstance(given, Scope) and reference is None:  # a whole sampler serves several
            self.records = given._records

    @property
    def has_reference(self) -> bool:
        return bool(self.reference or self.records)

    def function(self, call: Call) -> Callable[..., Any]:
        if self.scope:
            return self.scope._bound(call.function)
        return getattr(rtkernels, call.function) if self.ours else self.given

    def oracle(self, call: Call) -> Callable[..., Any] | None:
        """What to run under `backend("reference")`. None is the built-in operator."""
        return self.reference or (self.function(call) if self.scope and self.scope._filter else None)

    def suited(self, case: Case, gradients: bool = True) -> Case | None:
        """The case as this candidate and its reference can take it, or None if they cannot."""
        call, filter = case.call(), self.scope and self.scope._filter
        users = [f for f in (None if self.ours else self.given, self.reference) if f and not built_in_name(f)]
        if users and case.placement in ("huge", "not finite"):
            return None
        if self.scope and not isinstance(case, UsersCase) and not self.scope._takes(call):
            return None
        # Beyond 2^24, float32 no longer says where on a repeated map a sample lies.
        if case.placement == "huge" and filter and {filter.border_x, filter.border_y} != {"zeros"}:
            return None
        refused = {name for name in call.kwargs if not all(_accepts(f, name) for f in users)}
        # Without a flag that only asks for more gradients, it is still the same call.
        dropped = refused & set(record_of(call.function).gradient_flags if call.function else ())
        another_form = call.function != self.operator and (users or self.reference)
        if not isinstance(case, UsersCase) and (another_form or refused - dropped):
            return None
        return replace(case, adapt=partial(self.narrowed, dropped=dropped, gradients=gradients))

    def narrowed(self, call: Call, dropped: Any = (), gradients: bool = True) -> Call:
        """Without the keywords in `dropped`, and wanting only the gradients that this candidate gives."""
        if dropped:
            kept = {name: x for name, x in call.kwargs.items() if name not in dropped}
            call = record_of(call.function).call(call.function, *call.args, **kept)
        wanted = self.given._gradient_positions if isinstance(self.given, Function) else call.differentiable
        wanted = tuple(key for key in wanted if all(map(is_inexact, call.tensors([key]))))
        return replace(call, differentiable=wanted if gradients and not self.is_host_function else ())
