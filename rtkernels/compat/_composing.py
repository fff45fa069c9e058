"""What the stand-ins that are composed from other operators have in common."""

from __future__ import annotations

import importlib
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from rtkernels.arrays.recording import is_recording, overwrite
from rtkernels.ext._tensors import takes_reference
from rtkernels.ops.arguments import Args
from rtkernels.ops.declaration import Operator, Settings
from rtkernels.runtime.route import current
from rtkernels.torch import autograd, binding


def torchvision_ops() -> ModuleType:
    try:
        if torch.jit.is_tracing():  # which the first import does not survive; another thread is not traced
            with ThreadPoolExecutor(1) as pool:
                pool.submit(importlib.import_module, "torchvision").result()
        from torchvision import ops
    except ImportError as error:
        raise ImportError(
            "upright NMS, RoIAlign and RoIPool come from torchvision: pip install torchvision"
        ) from error
    return ops


def widened(tensor: Tensor) -> Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def rows_at_once(row_size: int, device: torch.device) -> int:
    """So that a composition's temporaries stay small. A GPU needs larger steps to be kept busy."""
    return max(1, (1 << 19 if device.type == "cpu" else 1 << 23) // max(row_size, 1))


def write_by_rows(destination: Tensor, compute: Callable[..., Tensor], *inputs: Tensor) -> None:
    """`destination.copy_(compute(*inputs))`, a few rows of each at a time. A recording takes them all."""
    if is_recording():
        overwrite(destination, compute(*inputs))
        return
    step = rows_at_once(destination.shape[1:].numel(), destination.device)
    for first in range(0, len(destination), step):
        destination[first : first + step] = compute(*[rows[first : first + step] for rows in inputs])


def gradients(
    function: Callable[..., Tensor], grad_output: Tensor | None, *inputs: Tensor
) -> Sequence[Tensor]:
    """Differentiate a composition for an extension's backward function, which is given no graph of ours."""
    with torch.enable_grad():
        leaves = [tensor.detach().requires_grad_() for tensor in inputs]
        return torch.autograd.grad(function(*leaves), leaves, grad_output)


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


def operator_gradients(
    operator: Operator[Args], prepare: Callable[..., Args], grad_output: Tensor, *tensors: Tensor
) -> Sequence[Tensor]:
    """`gradients` of `operator(prepare(*tensors))`, without repeating the kernels' forward pass."""

    def unevaluated(*leaves: Tensor) -> Tensor:
        settings, arrays = operator.split(prepare(*leaves))
        return _Unevaluated.apply((operator, current.route, settings), grad_output.detach(), *arrays)

    if takes_reference(grad_output):
        return gradients(lambda *leaves: binding.call(operator, prepare(*leaves)), grad_output, *tensors)
    return gradients(unevaluated, grad_output.new_empty(()), *tensors)  # unread; None would launch a fill
