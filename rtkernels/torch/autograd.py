"""What the forward pass keeps, and how backward uses it: for the shortcut and the dispatcher alike."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from torch import Tensor

from rtkernels.ops.checks import Description
from rtkernels.ops.declaration import Backward, Operator, Settings
from rtkernels.torch.bridge import describe


def remember(
    ctx: Any,
    operator: Operator,
    route: str,
    settings: Settings,
    tensors: Sequence[Tensor],
    results: Sequence[Tensor],
) -> None:
    names, needs = operator.array_names(settings), operator.with_gradient(settings)
    tracked = [name for name, tensor in zip(names, tensors, strict=True) if tensor.requires_grad]
    needs = [name for name in needs if name in tracked]
    unread = operator.unread(needs) if operator.unread else () if operator.gradients else names
    kept: list[Tensor | None] = list(tensors)
    described = {}
    for place, (name, tensor) in enumerate(zip(names, tensors, strict=True)):
        if name in unread:
            described[place], kept[place] = describe(tensor), None
        # Autograd can neither keep an inference tensor, nor see NumPy change the sizes that we planned from.
        elif tensor.is_inference() or (name in operator.planned_from and tensor.is_cpu):
            kept[place] = tensor.clone()
    for place in operator.reads_results:
        kept.append(results[place])
    ctx.save_for_backward(*kept)
    ctx.call = operator, route, settings, needs, described


def _describe(kept: Tensor | Description) -> Description:
    return kept if isinstance(kept, Description) else describe(kept)


def _fit(gradient: Tensor, tensor: Tensor) -> Tensor:
    return gradient.sum_to_size(tensor.shape).to(tensor.dtype)


def gradients(ctx: Any, call_on: Callable[..., Any], grad_outputs: Sequence[Tensor]) -> list[Any]:
    """One for each tensor. `call_on(route, operator, *arguments)` runs the backward operators."""
    operator, route, settings, needs, described = ctx.call
    kept = list(ctx.saved_tensors)
    for place, description in described.items():
        kept[place] = description
    results = {place: kept.pop() for place in reversed(operator.reads_results)}
    backward = Backward(partial(call_on, route), _describe, needs, _fit, results)
    return operator.differentiate(backward, grad_outputs, settings, kept)
