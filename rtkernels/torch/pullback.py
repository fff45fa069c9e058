"""A vector-Jacobian product that can itself be differentiated, for backward and forward-mode rules."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor

from rtkernels.torch import private


def pull_back(
    function: Callable[..., Sequence[Tensor | None]], inputs: Sequence[Tensor], incoming: Sequence[Tensor]
) -> list[Tensor]:
    """Each input's gradient, of the sum of incoming * function(*inputs). A result of None counts as zeros."""
    if not inputs:
        return []
    # Forward mode comes here during the forward pass, where autocast would round the products' derivatives.
    device = inputs[0].device.type
    with torch.autocast(device, enabled=False) if device != "meta" else nullcontext():
        return _pull_back(function, inputs, incoming)


def _pull_back(
    function: Callable[..., Sequence[Tensor | None]], inputs: Sequence[Tensor], incoming: Sequence[Tensor]
) -> list[Tensor]:
    def results(*given: Tensor) -> list[Tensor]:
        pairs = zip(function(*given), incoming, strict=True)
        return [torch.zeros_like(weight) if x is None else x.to(weight.dtype) for x, weight in pairs]

    if private.in_func_transform():  # which forbids new leaves. Elsewhere, `vjp` would refuse checkpointing.
        return [*torch.func.vjp(results, *inputs)[1]([*incoming])]
    create_graph = torch.is_grad_enabled()
    with torch.enable_grad():
        # Added zeros tell an input from the same tensor in another place, and keep its history and tangent.
        probes = [
            torch.zeros((), dtype=x.dtype, device=x.device, requires_grad=True).expand_as(x) for x in inputs
        ]
        found = results(*map(torch.add, inputs, probes))
    if not (tracked := [pair for pair in zip(found, incoming, strict=True) if pair[0].requires_grad]):
        return [*map(torch.zeros_like, inputs)]
    ends, weights = zip(*tracked, strict=True)
    gradients = torch.autograd.grad(ends, probes, weights, create_graph=create_graph, allow_unused=True)
    return [
        torch.zeros_like(x) if found is None else found for x, found in zip(inputs, gradients, strict=True)
    ]


def gradients_by(
    names: Iterable[str], function: Callable[[Any], Tensor], arguments: Any, grad_output: Tensor
) -> list[Tensor]:
    """Of `function(arguments)`, by the fields of that record that have these names."""
    moving = {name: getattr(arguments, name) for name in names}

    def moved(*given: Tensor) -> list[Tensor]:
        return [function(arguments._replace(**dict(zip(moving, given, strict=True))))]

    return pull_back(moved, [*moving.values()], [grad_output])
