"""Runs CUDA source on the host, checking every memory access. Says nothing about speed."""

from __future__ import annotations

import ctypes
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from rtkernels.runtime import forks
from rtkernels.runtime.arrays import Array
from rtkernels.runtime.emulator import build
from rtkernels.runtime.launch import CudaKernel


class KernelFault(RuntimeError):
    """The kernel did something that would be undefined on a GPU."""


@dataclass(frozen=True)
class Settings:
    architecture: int = 90  # decides __CUDA_ARCH__
    order: int = 0  # of blocks and threads: 0 ascending, 1 descending, any other a seed for shuffling
    patience_milliseconds: int = 10_000  # of CPU time for one block, before it counts as an endless loop


class Counts(NamedTuple):
    """What a launch asks of memory, as its source is written. Neither caches nor time are modelled."""

    sectors: int = 0  # 32-byte pieces of global memory, summed over each warp's loads, stores and atomics
    atomics: int = 0  # on global memory, by thread; a vector is one
    bank_conflicts: int = 0  # further passes that the warps' accesses to shared memory need

    @classmethod
    def total(cls, parts: Iterable[Counts]) -> Counts:
        return cls(*map(sum, zip(*parts, strict=True)))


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
_counting = threading.local()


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
def dry_run() -> Iterator[list[tuple[CudaKernel, tuple[int, ...]]]]:
    """Within the block, this thread's launches are listed with their block shapes, and not run."""
    outer, _dry.launches = getattr(_dry, "launches", None), []
    try:
        yield _dry.launches
    finally:
        _dry.launches = outer


@contextmanager
def counting() -> Iterator[dict[str, Counts]]:
    """Within the block, this thread's launches are counted, and summed by their kernels' names."""
    outer, _counting.found = getattr(_counting, "found", None), {}
    try:
        yield _counting.found
    finally:
        _counting.found = outer


def launcher(
    kernel: CudaKernel, elements: list[Any], grid: tuple[int, ...], block: tuple[int, ...], shared_bytes: int
) -> Callable[..., None]:
    """Gives `start(stream, *elements)`, for the addresses of arrays that are laid out as these are."""
    parameters = [parameter for parameter in kernel.parameters for _ in range(parameter.length or 1)]
    spans: list[Any] = [
        (index, *(edge - x.address for edge in x.extent()), x.itemsize, not own.const, own.name.encode())
        for index, (own, x) in enumerate(zip(parameters, elements, strict=True))
        if isinstance(x, Array)
    ]

    def start(_: int, *values: Any) -> None:
        kernel.staging.pack_into(kernel.staging.memory, 0, *values)
        buffers = [_Buffer(values[i] + first, values[i] + end, *rest) for i, first, end, *rest in spans]
        _emulate(kernel, grid, block, buffers, shared_bytes)

    return start


def _emulate(
    kernel: CudaKernel,
    grid: tuple[int, ...],
    block: tuple[int, ...],
    buffers: list[_Buffer],
    shared_bytes: int,
) -> None:
    if getattr(_dry, "launches", None) is not None:
        _dry.launches.append((kernel, block))
        return
    chosen, found = _settings, getattr(_counting, "found", None)
    target = chosen.architecture, found is not None
    library = kernel.compiled.get(target)
    if library is None:
        library = kernel.compiled[target] = build.kernel_library(kernel, *target)
    sizes = [library.parameter_size(index) for index in range(len(kernel.parameters) + 1)]
    if sizes != [*kernel.staging.sizes, 0]:
        raise TypeError(f"{kernel.entry}: the compiled parameters differ from the signature as it was read")
    with forks.postponed:  # also keeps launches apart: the scheduler and shared memory are globals
        build.scheduler().count_into(counts := None if found is None else (ctypes.c_uint64 * 3)())
        fault = build.scheduler().emulate(
            library.run_thread,
            ctypes.c_void_p(kernel.staging.table),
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
    if found is not None and counts is not None:
        found[kernel.entry] = Counts.total([found.get(kernel.entry, Counts()), Counts(*counts)])
