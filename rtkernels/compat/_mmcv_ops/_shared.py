"""What the compositions have in common."""

from __future__ import annotations

import importlib
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from types import ModuleType

import torch
from torch import Tensor

from rtkernels.arrays.recording import is_recording, overwrite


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


def gradients(function: Callable[..., Tensor], grad_output: Tensor, *inputs: Tensor) -> tuple[Tensor, ...]:
    """Differentiate a composition for one of mmcv's backward functions, which keep no graph of ours."""
    with torch.enable_grad():
        leaves = [tensor.detach().requires_grad_() for tensor in inputs]
        return torch.autograd.grad(function(*leaves), leaves, grad_output)
