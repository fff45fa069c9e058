"""Uninitialised tensors from torch's allocators."""

from __future__ import annotations

import torch
from torch import Tensor

from rtkernels.runtime.arrays import Shape
from rtkernels.runtime.host import HUGE_PAGE, prefer_huge_pages
from rtkernels.torch import private


def allocate(shape: Shape, strides: Shape, dtype: torch.dtype, gpu: int | None) -> Tensor:
    """On the CPU if `gpu` is None."""
    if gpu is not None:
        if private.empty_on_current_gpu and gpu == private.current_gpu():
            return private.empty_on_current_gpu(shape, strides, dtype)
        return torch.empty_strided(shape, strides, dtype=dtype, device=torch.device("cuda", gpu))
    if private.empty_on_cpu:
        tensor = private.empty_on_cpu(shape, strides, dtype)
    else:
        tensor = torch.empty_strided(shape, strides, dtype=dtype, device="cpu")
    if tensor.nbytes >= HUGE_PAGE:
        prefer_huge_pages(tensor.data_ptr(), tensor.nbytes)
    return tensor
