"""Makes any checkpoint recompute its forward pass on the route that it first took.

The recomputation runs during backward: outside the `with` block that chose the route, or inside another,
and for CUDA on another thread. Autograd has two places for it: the backward of a `Function` (reentrant
checkpoints, reversible networks), and the unpack hook of `saved_tensors_hooks` (all other checkpoints).
Neither tells an operator that it is in one, so both are wrapped, in programs that use blocks. The wrappers
set the route and change nothing else.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch
from torch.autograd.function import BackwardCFunction
from torch.autograd.graph import saved_tensors_hooks

from rtkernels.runtime import route
from rtkernels.torch import private


@private.hidden_from_dynamo
def _remember_route(node: Any) -> None:
    node.rtkernels_route = route.current.route


def _on_remembered_route(apply: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(apply)
    def apply_backward(node: Any, *gradients: Any) -> Any:
        return route.run_on(getattr(node, "rtkernels_route", route.DEFAULT), apply, node, *gradients)

    return apply_backward


def _unpacking_on_route(enter: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(enter)
    def enter_hooks(hooks: Any) -> None:
        if isinstance(hooks.unpack_hook, torch.fx.GraphModule):  # the compiler inlines these, by their type
            return enter(hooks)
        unpack = functools.partial(route.run_on, route.current.route, hooks.unpack_hook)
        return enter(SimpleNamespace(pack_hook=hooks.pack_hook, unpack_hook=unpack))

    return enter_hooks


@functools.cache
def install() -> None:
    wrappers: list[tuple[type, str, Callable[..., Any]]] = [
        (BackwardCFunction, "__init__", lambda _: _remember_route),
        (BackwardCFunction, "apply", _on_remembered_route),
        (BackwardCFunction, "apply_boxed", _on_remembered_route),
        (saved_tensors_hooks, "__enter__", _unpacking_on_route),
    ]
    for owner, name, wrap in wrappers:
        if hasattr(owner, name):  # older releases have no apply_boxed
            setattr(owner, name, wrap(getattr(owner, name)))
