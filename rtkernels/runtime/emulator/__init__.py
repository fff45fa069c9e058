"""Runs CUDA source on the host, checking every memory access. Says nothing about speed."""

from __future__ import annotations

import ctypes
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from rtkernels.runtime.arrays import Array
from rtkernels.runtime.emulator import build

if TYPE_CHECKING:
    from rtkernels.runtime.launch import Kernel


class KernelFault(RuntimeError):
    """The kernel did something that would be undefined on a GPU."""


@dataclass(frozen=True)
class Settings:
    architecture: int = 90  # decides __CUDA_ARCH__
    order: int = 0  # of blocks and threads: 0 ascending, 1 descending, any other a seed for shuffling
    patience_milliseconds: int = 10_000  # of CPU time for one block, before it counts as an endless loop


class _Buffer(ctypes.Structure):
    _fields_ = (
        ("begin", ctypes.c_size_t),
        ("end", ctypes.c_size_t),
        ("itemsize", ctypes.c_int),
        ("writable", ctypes.c_int),
        ("name", ctypes.c_char_p),
    )


_settings = Settings()
_dry = threading.local()
_one_launch = threading.Lock()  # the scheduler and shared memory are globals


@contextmanager
def settings(**changes: int) -> Iterator[None]:
    """Change `Settings` fields for the whole process, within the block."""
    global _settings
    outer, _settings = _settings, replace(_settings, **changes)
    try:
        yield
    finally:
        _settings = outer


@contextmanager
def dry_run() -> Iterator[list[tuple[Kernel, tuple[int, ...]]]]:
    """Within the block, this thread's launches are listed with their block shapes, and not run."""
    outer, _dry.launches = getattr(_dry, "launches", None), []
    try:
        yield _dry.launches
    finally:
        _dry.launches = outer


def _buffers(kernel: Kernel, arguments: tuple[Any, ...]) -> list[_Buffer]:
    buffers = []
    for parameter, argument in zip(kernel.parameters, arguments, strict=True):
        for array in argument if parameter.length is not None else [argument]:
            if isinstance(array, Array):
                buffers.append(
                    _Buffer(*array.extent(), array.itemsize, not parameter.const, parameter.name.encode())
                )
    return buffers


def launch(
    kernel: Kernel,
    grid: tuple[int, ...],
    block: tuple[int, ...],
    values: list[Any],
    arguments: tuple[Any, ...],
    shared_bytes: int,
) -> None:
    if getattr(_dry, "launches", None) is not None:
        _dry.launches.append((kernel, block))
        return
    chosen = _settings
    library = kernel.compiled.get(chosen.architecture)
    if library is None:
        library = kernel.compiled[chosen.architecture] = build.kernel_library(kernel, chosen.architecture)
    stored = [np.asarray(value) for value in values]
    sizes = [library.parameter_size(index) for index in range(len(stored) + 1)]
    if sizes != [*(value.nbytes for value in stored), 0]:
        raise TypeError(f"{kernel.entry}: the compiled parameters differ from the signature as it was read")
    buffers = _buffers(kernel, arguments)
    with _one_launch:
        fault = build.scheduler().emulate(
            library.run_thread,
            (ctypes.c_void_p * len(stored))(*(value.ctypes.data for value in stored)),
            (ctypes.c_uint * 3)(*grid),
            (ctypes.c_uint * 3)(*block),
            (_Buffer * len(buffers))(*buffers),
            len(buffers),
            shared_bytes,
            chosen.order,
            chosen.patience_milliseconds,
        )
        offset = build.scheduler().fault_offset()
    if fault:
        raise KernelFault(f"{kernel.entry}{build.source_lines(library, offset)}: {fault.decode()}")
