"""What the forward pass keeps, and how backward uses it: for the shortcut and the dispatcher alike."""

from __future__ import annotations

from collections.abc import Callable, Collection, Hashable, Sequence
from functools import partial
from operator import attrgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.forward_ad import unpack_dual

from rtkernels.ops.checks import Description
from rtkernels.ops.declaration import Backward, Operator, Settings, implementations
from rtkernels.torch import private
from rtkernels.torch.bridge import describe
from rtkernels.torch.pullback import pull_back


class Roles(NamedTuple):
    """What autograd does with a call's tensors. All but `needs` are places among them."""

    needs: frozenset[str]  # the arguments whose gradient is wanted
    constants: list[int]  # those that require a gradient and get none
    unread: list[int]
    planned: list[int]


_roles: dict[Hashable, Roles] = {}
_requires_grad, _is_inference = attrgetter("requires_grad"), Tensor.is_inference


def roles_of(operator: Operator, settings: Settings, tensors: Sequence[Tensor]) -> Roles:
    key = (operator, operator.outline(settings), *map(_requires_grad, tensors))
    if (roles := _roles.get(key)) is None:
        names, wanted = operator.array_names(settings), operator.with_gradient(settings)
        moving = [at for at, x in enumerate(tensors) if x.requires_grad]
        needs = frozenset([names[at] for at in moving if names[at] in wanted])
        unread = operator.unread(needs) if operator.unread else () if operator.differentiable else names
        roles = _roles[key] = Roles(
            needs,
            [at for at in moving if names[at] not in wanted],
            [at for at, name in enumerate(names) if name in unread],
            [at for at, name in enumerate(names) if name in operator.planned_from and name not in unread],
        )
    return roles


def remember(
    ctx: Any,
    operator: Operator,
    route: str,
    settings: Settings,
    tensors: Sequence[Tensor],
    results: Sequence[Tensor],
) -> None:
    needs, _, unread, planned = roles_of(operator, settings, tensors)
    kept: list[Any] = list(tensors)
    described = {}
    for place in unread:
        described[place], kept[place] = describe(kept[place]), None
    for place in planned:
        if kept[place].is_cpu:  # Autograd cannot see NumPy change the sizes that we planned from.
            kept[place] = kept[place].clone()
    if any(map(_is_inference, tensors)):  # Nor can it keep an inference tensor.
        kept = [x.clone() if x is not None and x.is_inference() else x for x in kept]
    for place in operator.reads_results:
        kept.append(results[place])
    ctx.save_for_backward(*kept)
    ctx.call = operator, route, settings, needs, described


def _describe(kept: Tensor | Description) -> Description:
    return kept if isinstance(kept, Description) else describe(kept)


def _fit(gradient: Tensor, tensor: Tensor) -> Tensor:
    return gradient.sum_to_size(tensor.shape).to(tensor.dtype)


def _differentiate(
    ctx: Any,
    call_on: Callable[..., Any],
    needs: Collection[str],
    kept: list[Any],
    incoming: Sequence[Tensor],
) -> list[Any]:
    """An operator with no `gradients` may be written again in its folder's derivatives.py, from `sample`."""
    (operator, route, settings, _, _), results = ctx.call, {}
    if places := operator.reads_results:
        kept, results = kept[: -len(places)], dict(zip(places, kept[-len(places) :], strict=True))
    backward = Backward(
        partial(call_on, route), _describe, needs, _fit, route, results, not torch.is_grad_enabled()
    )
    if operator.gradients or not (rewritten := implementations("derivatives").get(operator.name)):
        return operator.differentiate(backward, incoming, settings, kept)
    backward.expect_built_in()
    places = tuple([at for at, name in enumerate(operator.array_names(settings)) if name in needs])

    def composed(*moving: Tensor) -> Sequence[Tensor]:
        given = dict(enumerate(kept)) | dict(zip(places, moving, strict=True))
        return operator.listed(rewritten(backward.call, operator.join(settings, [*given.values()])))

    found = dict(zip(places, pull_back(composed, [kept[at] for at in places], incoming), strict=True))
    return [found.get(at) for at in range(len(kept))]


def gradients(
    ctx: Any, call_on: Callable[..., Any], grad_outputs: Sequence[Tensor], unpacked: Sequence[Any] = ()
) -> list[Any]:
    """One for each tensor. `call_on(route, operator, arguments)` runs the backward operators.

    `unpacked` is `ctx.saved_tensors`, if the caller has read that: a checkpoint allows it only once.
    """
    (_, _, _, needs, described), saved = ctx.call, list(unpacked or ctx.saved_tensors)
    for place, description in described.items():
        saved[place] = description
    return _differentiate(ctx, call_on, needs, saved, grad_outputs)


def remember_for_tangents(
    ctx: Any, operator: Operator, tensors: Sequence[Tensor], results: Sequence[Tensor]
) -> None:
    ctx.save_for_forward(*tensors, *[results[place] for place in operator.reads_results])
    ctx.set_materialize_grads(False)  # or every input would seem to have a tangent
    ctx.zeros = [partial(torch.zeros, x.shape, dtype=x.dtype, device=x.device) for x in results]


def tangents(ctx: Any, call_on: Callable[..., Any], given: Sequence[Tensor | None]) -> list[Any]:
    """One for each result. This is the transpose of the backward pass, which is linear in what comes in."""
    operator, _, settings, *_ = ctx.call
    names, wanted = operator.array_names(settings), operator.with_gradient(settings)
    moving = {at: x for at, x in enumerate(given) if x is not None and (names[at] in wanted or not wanted)}
    zeros = [make() for make in ctx.zeros]
    if not moving or (operator.gradients and not wanted):
        return [x if x.is_floating_point() else None for x in zeros]
    if not operator.transposable:
        raise NotImplementedError(f"{operator.name} has no forward-mode derivative")
    with private.outer_forward_mode():
        saved, needs = [unpack_dual(x).primal for x in ctx.saved_tensors], {names[at] for at in moving}

        def backward_pass(*incoming: Tensor) -> list[Any]:
            found = _differentiate(ctx, call_on, needs, saved, incoming)
            return [found[at] for at in moving]

        return pull_back(backward_pass, zeros, [*moving.values()])
