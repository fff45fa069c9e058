"""The settings of torch's that a case runs under, whatever the process has chosen."""

from __future__ import annotations

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

import torch


@contextmanager
def full_precision_products() -> Iterator[None]:
    """TF32 is off by more than a case allows, and NVIDIA's containers turn it on."""
    matmul = torch.backends.cuda.matmul
    if hasattr(matmul, "fp32_precision"):  # from 2.9 on, where the older getter can raise
        before, choose, full = matmul.fp32_precision, partial(setattr, matmul, "fp32_precision"), "ieee"
    else:
        before, full = torch.get_float32_matmul_precision(), "highest"
        choose = partial(torch.set_float32_matmul_precision)
    if before in (full, "none"):
        yield
        return
    choose(full)
    try:
        yield
    finally:
        choose(before)


@contextmanager
def deterministic_mode(on: bool) -> Iterator[None]:
    """Torch only warns, since up to 2.9 it would refuse any product without CUBLAS_WORKSPACE_CONFIG.

    That setting matters only where several streams share cuBLAS, and a case has one.
    """
    before = torch.get_deterministic_debug_mode()
    # torch.use_deterministic_algorithms does the same, but takes seconds to import Inductor.
    torch.set_deterministic_debug_mode("warn" if on else "default")
    try:
        if not on:
            yield
            return
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*not deterministic because it uses CuBLAS")
            yield
    finally:
        torch.set_deterministic_debug_mode(before)
