"""Uninitialised tensors from torch's allocators."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from rtkernels.runtime.arrays import Shape
from rtkernels.runtime.host import HUGE_PAGE, prefer_huge_pages

# Inductor's own entry points, which are private. They take a third of the time, and in deterministic
# mode they do not fill memory that a kernel is about to overwrite.
_guards: Any = getattr(torch._C._dynamo, "guards", None)
_empty_on_cpu = getattr(_guards, "_empty_strided_cpu", None)
_empty_on_current_gpu = getattr(_guards, "_empty_strided_cuda", None)
_current_gpu = getattr(torch._C, "_cuda_getDevice", torch.cuda.current_device)


def allocate(shape: Shape, strides: Shape, dtype: torch.dtype, gpu: int | None) -> Tensor:
    """On the CPU if `gpu` is None."""
    if gpu is not None:
        if _empty_on_current_gpu and gpu == _current_gpu():
            return _empty_on_current_gpu(shape, strides, dtype)
        return torch.empty_strided(shape, strides, dtype=dtype, device=torch.device("cuda", gpu))
    if _empty_on_cpu:
        tensor = _empty_on_cpu(shape, strides, dtype)
    else:
        tensor = torch.empty_strided(shape, strides, dtype=dtype, device="cpu")
    if tensor.nbytes >= HUGE_PAGE:
        prefer_huge_pages(tensor.data_ptr(), tensor.nbytes)
    return tensor
