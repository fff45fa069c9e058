"""Launches a `CudaKernel` on the CPU, by way of `ptx`.

The backend "translator" is for speed. The backend "emulator" checks every access, and looks for races.
"""

from __future__ import annotations

import ctypes
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, NamedTuple

from rtkernels.runtime import route
from rtkernels.runtime.arrays import Array
from rtkernels.runtime.cuda.launch import CudaKernel
from rtkernels.runtime.errors import KernelFault as KernelFault

if TYPE_CHECKING:
    from rtkernels.runtime import ptx


@dataclass(frozen=True)
class Settings:
    architecture: int = 90  # decides __CUDA_ARCH__
    order: int = 0  # of blocks and threads: 0 ascending, 1 descending, any other a shuffle
    patience: int = 1 << 28  # turns of one block's loops, before they count as endless
    always_checked: bool = False  # the backend "translator" too, as in a function that `lab.check` is given


class Counts(NamedTuple):
    """What a launch's PTX asks of memory. Neither caches nor time are modelled."""

    sectors: int = 0  # 32-byte pieces of global memory, summed over each warp's loads, stores and atomics
    atomics: int = 0  # on global memory, by thread; a vector is one
    bank_conflicts: int = 0  # further passes that the warps' accesses to shared memory need

    @classmethod
    def total(cls, parts: Iterable[Counts]) -> Counts:
        return cls(*map(sum, zip(*parts, strict=True)))


class _Watching(threading.local):
    launches: list[tuple[CudaKernel, tuple[int, ...]]] | None = None
    counts: dict[str, Counts] | None = None
    lines: dict[tuple[str, int], bool] | None = None


_settings = Settings()
_watching = _Watching()


@contextmanager
def settings(**changes: Any) -> Iterator[None]:
    """Change `Settings` fields for the whole process, within the block."""
    global _settings
    outer, _settings = _settings, replace(_settings, **changes)
    try:
        yield
    finally:
        _settings = outer


@contextmanager
def _watch(name: str, found: Any) -> Iterator[Any]:
    outer = getattr(_watching, name)
    setattr(_watching, name, found)
    try:
        yield found
    finally:
        setattr(_watching, name, outer)


def is_wanted() -> bool:
    """Whether a launch that this thread makes on the CPU is to be checked."""
    return _settings.always_checked or route.current.route.startswith("emulator")


def dry_run() -> Any:
    """Within the block, this thread's launches are listed with their block shapes, and not run."""
    return _watch("launches", [])


def counting() -> Any:
    """Within the block, this thread's checked launches are counted, and summed by their kernels' names."""
    return _watch("counts", {})


def covering() -> Any:
    """Gives `{(file, line): whether it was run}` for the kernels of this thread's checked launches."""
    return _watch("lines", {})


@contextmanager
def checks_for(name: str) -> Iterator[ptx.Checks]:
    """For one checked launch of the kernel of this name, under the settings and blocks that are in force."""
    from rtkernels.runtime import ptx

    counts, lines = _watching.counts, _watching.lines
    checks = ptx.Checks(
        _settings.order, _settings.patience, counts is not None, lines={} if lines is None else lines
    )
    yield checks
    if counts is not None:
        counts[name] = Counts.total([counts.get(name, Counts()), Counts(*checks.counts)])


def _program(kernel: CudaKernel, checked: bool) -> tuple[ptx.Program, str]:
    """Flushing subnormal floats, as CuPy has a GPU do, would cost a CPU more than the arithmetic itself."""
    from rtkernels.runtime import ptx

    target = _settings.architecture, checked
    if target not in kernel.compiled:
        compiled = kernel.ptx(_settings.architecture, flush=checked)
        program, symbol = ptx.Program([compiled.ptx]), next(iter(compiled.lowered.values()), kernel.entry)
        if [size for _, size in program.parameters(symbol)] != kernel.staging.sizes:
            raise TypeError(
                f"{kernel.entry}: the compiled parameters differ from the signature as it was read"
            )
        kernel.compiled.setdefault(target, (program, symbol))
    return kernel.compiled[target]


def launcher(
    kernel: CudaKernel,
    elements: list[Any],
    grid: tuple[int, ...],
    block: tuple[int, ...],
    shared_bytes: int,
    threads: int,
    checked: bool,
) -> Callable[..., None]:
    """Gives `start(stream, *elements)`, for the addresses of arrays that are laid out as these are."""
    from rtkernels.runtime.ptx import Region  # not before it is needed, since it imports LLVM

    spans: list[Any] = [
        (index, *(edge - x.address for edge in x.extent()), own.name, not own.const, x.itemsize)
        for index, (own, x) in enumerate(zip(kernel.pointers, elements, strict=True))
        if own and isinstance(x, Array)
    ]

    def start(_: int, *values: Any) -> None:
        if _watching.launches is not None:
            _watching.launches.append((kernel, block))
            return
        checking = checked or _settings.always_checked
        program, symbol = _program(kernel, checking)
        kernel.staging.pack_into(kernel.staging.memory, 0, *values)
        regions = [Region(values[i] + first, values[i] + end, *rest) for i, first, end, *rest in spans]
        launch = symbol, grid, block, shared_bytes, ctypes.addressof(kernel.staging.memory), regions
        if not checking:
            program.launch(*launch, threads=threads, label=kernel.entry)
            return
        with checks_for(kernel.entry) as checks:
            program.launch(*launch, checks=checks, label=kernel.entry)

    return start
