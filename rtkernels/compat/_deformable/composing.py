"""An extension's forward and backward functions, from one that prepares the arguments of an operator."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from rtkernels.arrays.recording import is_recording
from rtkernels.compat._boundary import extension_function
from rtkernels.ops.declaration import Operator, Settings
from rtkernels.runtime.route import current
from rtkernels.torch import autograd, binding
from rtkernels.torch.bridge import has_kernels


def offer(module: ModuleType, *functions: Callable[..., Any], **renamed: Callable[..., Any]) -> None:
    for name, function in ({function.__name__: function for function in functions} | renamed).items():
        setattr(module, name, extension_function(f"{module.__name__}.{name}", function))


class _Unevaluated(torch.autograd.Function):
    """A scalar whose backward pass is an operator's, for the given incoming gradient."""

    @staticmethod
    def forward(ctx: Any, call: tuple[Operator, str, Settings], incoming: Tensor, *tensors: Tensor) -> Tensor:
        autograd.remember(ctx, *call, tensors, ())
        ctx.incoming = incoming
        return incoming.new_empty(())

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, *autograd.gradients(ctx, binding.call_on, [ctx.incoming])


@torch.enable_grad()
def gradients(
    operator: Operator, prepare: Callable[..., Sequence[Any]], grad_output: Tensor, *tensors: Tensor
) -> Sequence[Tensor]:
    """Of `operator(*prepare(*tensors))`. The kernels' forward pass is not repeated."""
    leaves = [x.detach().requires_grad_() for x in tensors]
    arguments = prepare(*leaves)
    if current.route.startswith("reference") or not has_kernels(grad_output):
        return torch.autograd.grad(binding.call(operator, *arguments), leaves, grad_output)
    settings, arrays = operator.split(arguments)
    end = _Unevaluated.apply((operator, current.route, settings), grad_output.detach(), *arrays)
    return torch.autograd.grad(end, leaves)


def widened(tensor: Tensor) -> Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def packed_levels(shapes: Tensor, starts: Tensor) -> Tensor:
    """[L, 2], if the levels follow one another. If not, the CPU refuses them, and a GPU gives NaN."""
    shapes = shapes.reshape(-1, 2).long()
    pixels = shapes[:, 0] * shapes[:, 1]
    packed = starts.reshape(-1) == pixels.cumsum(0) - pixels
    if packed.is_cpu and not is_recording() and not packed.all():
        raise ValueError(f"the levels start at {starts.tolist()}; expected each to follow the one before")
    return torch.where(packed[:, None], shapes, -1)
