"""What the compositions have in common."""

from __future__ import annotations

import importlib
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from types import ModuleType

import torch
from torch import Tensor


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


def gradients(function: Callable[..., Tensor], grad_output: Tensor, *inputs: Tensor) -> tuple[Tensor, ...]:
    """Differentiate a composition for one of mmcv's backward functions, which keep no graph of ours."""
    with torch.enable_grad():
        leaves = [tensor.detach().requires_grad_() for tensor in inputs]
        return torch.autograd.grad(function(*leaves), leaves, grad_output)
