"""Runs an operator on torch tensors: by the shortcut, through the dispatcher, or as its reference."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling
from torch.fx import Proxy

from rtkernels.ops.arguments import Args
from rtkernels.ops.checks import flat_pairs
from rtkernels.ops.declaration import Operator, Settings
from rtkernels.runtime.route import DEFAULT, current, expect_block_open, expect_no_kernel_changes
from rtkernels.torch import autograd, backward_calls, batching, private, replay, shortcut
from rtkernels.torch.bridge import describe, has_kernels

CAN_COMPILE = torch.__version__ >= "2.10.dev0"
_SYMBOLS = int, torch.SymInt, Proxy


def call(operator: Operator[Args], arguments: Args) -> Any:
    if not CAN_COMPILE and is_compiling():  # straight to the error, before this dynamo trips on its own
        return dispatch(DEFAULT, operator, *operator.split(arguments))
    route = current.route
    if route != DEFAULT and not is_compiling():
        expect_block_open()
    return _call_split(route, operator, *operator.split(arguments))


def call_on(route: str, operator: Operator[Args], arguments: Args) -> Any:
    return _call_split(route, operator, *operator.split(arguments))


def _call_split(route: str, operator: Operator, settings: Settings, tensors: list[Any]) -> Any:
    by_reference = route.startswith("reference")
    if not (is_compiling() or by_reference) and (layout := shortcut.plain_layout(operator.name, tensors)):
        results = _run_directly(operator, route, settings, tensors, layout)
        return results[0] if operator.single else results
    if any(isinstance(x, Proxy) for x in tensors):  # torch.fx: nothing is known of them
        return dispatch(route, operator, settings, _detach_constants(operator, settings, tensors))
    _expect_tensors(operator, settings, tensors)
    tensors = _detach_constants(operator, settings, tensors)
    if by_reference or not has_kernels(tensors[0]):
        expect_no_kernel_changes(route, operator.name)
        operator.expected(settings, [describe(x) for x in tensors])
        import rtkernels.torch.references as references  # torch.compile can follow this, and not importlib

        return references.reference_of(operator.name)(operator.join(settings, tensors))
    if private.transforms_active(tensors) and not private.in_legacy_batch(tensors):
        results = _apply_transformed(operator, (route, settings), *tensors)
        return results[0] if operator.single else results
    if is_compiling() and tensors[0].is_cuda:
        # A CUDA graph would freeze what a launch was planned from, so let the kernel read it.
        tensors = [
            x.to(tensors[0].device, non_blocking=True) if name in operator.planned_from else x
            for name, x in zip(operator.array_names(settings), tensors, strict=True)
        ]
    return dispatch(route, operator, settings, tensors)


def _expect_tensors(operator: Operator, settings: Settings, tensors: Sequence[Any]) -> None:
    """Refuses what the dispatcher would not explain, or would get silently wrong."""
    for name, x in zip(operator.array_labels(settings), tensors, strict=True):
        if not isinstance(x, Tensor) and not hasattr(x, "__torch_function__"):
            raise TypeError(f"{name} is a {type(x).__name__}; expected a torch tensor, like the other inputs")
        if x.is_meta and not tensors[0].is_meta:
            raise ValueError(f"{name} is on meta; expected it on {tensors[0].device}, with the other inputs")


def _detach_constants(operator: Operator, settings: Settings, tensors: list[Any]) -> list[Any]:
    if not operator.gradient_if:
        return tensors
    wanted, names = operator.with_gradient(settings), operator.array_names(settings)
    return [x if name in wanted else x.detach() for name, x in zip(names, tensors, strict=True)]


def dispatch(route: str, operator: Operator, settings: Settings, tensors: Sequence[Any]) -> Any:
    listed = [list(x) if isinstance(x, tuple) else x for x in operator.flat(settings, tensors)]
    return getattr(torch.ops.rtkernels, operator.name).default(*listed, route)


class Shortcut(torch.autograd.Function):
    """Autograd for the shortcut. `call` is the operator, route and settings."""

    @staticmethod
    def forward(ctx: Any, call: tuple[Operator, str, Settings], layout: Hashable, *tensors: Tensor) -> Any:
        results = replay.run(*call, tensors, layout)
        autograd.remember(ctx, *call, tensors, results)
        ctx.layout = layout
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *grad_outputs: Tensor) -> tuple[Tensor | None, ...]:
        found = None if is_compiling() else backward_calls.gradients(ctx, _call_split, grad_outputs)
        return None, None, *(found or autograd.gradients(ctx, call_on, grad_outputs))


_apply = private.bare_apply(Shortcut)


@private.hidden_from_dynamo
def _run_directly(
    operator: Operator, route: str, settings: Settings, tensors: list[Tensor], layout: Hashable
) -> Sequence[Tensor]:
    if torch.is_grad_enabled():
        for tensor in tensors:
            if tensor.requires_grad:
                if operator.gradient_if and autograd.roles_of(operator, settings, tensors).constants:
                    tensors = _detach_constants(operator, settings, tensors)
                return _apply((operator, route, settings), layout, *tensors)
    return replay.run(operator, route, settings, tensors, layout)


class Transformed(torch.autograd.Function):
    """For `torch.func`, which cannot use a registered operator's autograd. This style is slower."""

    @staticmethod
    def forward(operator: Operator, call: tuple[str, Settings], *tensors: Tensor) -> Any:
        results = operator.listed(dispatch(call[0], operator, call[1], tensors))
        return tuple([x.detach() for x in results])  # forward mode trips over one that is a view of scratch

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        operator, (route, settings), *tensors = inputs
        autograd.remember(ctx, operator, route, settings, tensors, output)
        autograd.remember_for_tangents(ctx, operator, tensors, output)

    @staticmethod
    def backward(ctx: Any, *grad_outputs: Tensor) -> tuple[Tensor | None, ...]:
        incoming = [zeros() if x is None else x for x, zeros in zip(grad_outputs, ctx.zeros, strict=True)]
        return None, None, *autograd.gradients(ctx, call_on, incoming)

    @staticmethod
    def jvp(ctx: Any, *tangents: Tensor | None) -> tuple[Tensor | None, ...]:
        return tuple(autograd.tangents(ctx, call_on, tangents[2:]))

    @staticmethod
    def vmap(info: Any, axes: Any, operator: Operator, call: tuple[str, Settings], *tensors: Tensor) -> Any:
        again = partial(call_on, call[0])
        return tuple(batching.mapped(again, operator, call[1], tensors, axes[2:], info.batch_size)), 0


_apply_transformed = private.hidden_from_dynamo(lambda *arguments: Transformed.apply(*arguments))


def array_or_integers(name: str, pairs: Any) -> tuple[Any, tuple[Any, ...]]:
    """Pairs of integers as a tensor, or else flat."""
    if type(pairs) not in (tuple, list) and isinstance(pairs, (Tensor, Proxy)):  # that test is slow to fail
        return pairs, ()
    if not torch.jit.is_tracing():
        return None, flat_pairs(name, pairs, _SYMBOLS)
    # TorchScript's tracer hands out sizes as tensors, and only as tensors do they stay dynamic.
    sizes = flat_pairs(name, pairs, Tensor)
    if not any(isinstance(size, Tensor) for size in sizes):
        return None, sizes
    return torch.stack([n if isinstance(n, Tensor) else torch.tensor(n) for n in sizes]).view(-1, 2), ()


def kept_rows(boxes: Tensor, scores: Tensor, keep: Tensor) -> Tensor:
    """The rows `keep` of the boxes, with their scores as a last column."""
    columns = boxes.index_select(0, keep), scores.index_select(0, keep).unsqueeze(1)
    if isinstance(keep, Proxy) or 2 not in (boxes.dtype.itemsize, scores.dtype.itemsize):
        return torch.cat(columns, 1)
    dtype = torch.promote_types(boxes.dtype, scores.dtype)  # autocast's `cat` refuses the other half type
    return torch.cat([x.to(torch.promote_types(dtype, torch.float32)) for x in columns], 1).to(dtype)
