"""Uninitialised tensors from torch's allocators."""

from __future__ import annotations

from math import prod

import torch
from torch import Tensor

from rtkernels.runtime.arrays import Shape
from rtkernels.runtime.host import HUGE_PAGE, prefer_huge_pages
from rtkernels.torch import kept_memory, private


def allocate(
    shape: Shape, strides: Shape, dtype: torch.dtype, gpu: int | None, scratch: bool = False
) -> Tensor:
    """On the CPU if `gpu` is None. `scratch` is never a result."""
    if gpu is not None:
        if private.empty_on_current_gpu and gpu == private.current_gpu():
            return private.empty_on_current_gpu(shape, strides, dtype)
        return torch.empty_strided(shape, strides, dtype=dtype, device=torch.device("cuda", gpu))
    size = prod(shape) * dtype.itemsize
    if (
        size >= kept_memory.LEAST_BYTES
        # Autograd adds to a gradient in place only if nothing else refers to its storage, which saves more.
        and (scratch or not private.may_be_in_backward())
        and (kept := kept_memory.empty(shape, strides, dtype, size)) is not None
    ):
        return kept
    if private.empty_on_cpu:
        tensor = private.empty_on_cpu(shape, strides, dtype)
    else:
        tensor = torch.empty_strided(shape, strides, dtype=dtype, device="cpu")
    if size >= HUGE_PAGE:
        prefer_huge_pages(tensor.data_ptr(), size)
    return tensor


def is_small_on_cpu(shape: Shape, strides: Shape, dtype: torch.dtype, gpu: int | None) -> bool:
    """Whether `allocate` would do nothing but call `private.empty_on_cpu`, which a replay may then do itself.

    So whoever replaces `allocate`, to see all new memory, sets that to None.
    """
    return gpu is None and prod(shape) * dtype.itemsize < min(kept_memory.LEAST_BYTES, HUGE_PAGE)
