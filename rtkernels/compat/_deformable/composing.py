"""An extension's forward and backward functions, from one that prepares the arguments of an operator."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from rtkernels.compat._boundary import extension_function
from rtkernels.ext._tensors import packed_levels as packed_levels
from rtkernels.ext._tensors import takes_reference
from rtkernels.ops.arguments import Args
from rtkernels.ops.declaration import Operator, Settings
from rtkernels.runtime.route import current
from rtkernels.torch import autograd, binding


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
    operator: Operator[Args], prepare: Callable[..., Args], grad_output: Tensor, *tensors: Tensor
) -> Sequence[Tensor]:
    """Of `operator(prepare(*tensors))`. The kernels' forward pass is not repeated."""
    leaves = [x.detach().requires_grad_() for x in tensors]
    arguments = prepare(*leaves)
    if takes_reference(grad_output):
        return torch.autograd.grad(binding.call(operator, arguments), leaves, grad_output)
    settings, arrays = operator.split(arguments)
    end = _Unevaluated.apply((operator, current.route, settings), grad_output.detach(), *arrays)
    return torch.autograd.grad(end, leaves)


def widened(tensor: Tensor) -> Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))
