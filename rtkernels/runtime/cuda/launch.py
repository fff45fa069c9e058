"""Launching a CUDA kernel. The GPU and the emulator share everything here."""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping
from functools import cached_property
from typing import Any, Protocol

from rtkernels.runtime.arrays import Shape
from rtkernels.runtime.cuda import nvrtc, source
from rtkernels.runtime.cuda.parameters import Staging, checker, codes
from rtkernels.runtime.errors import CompileError as CompileError
from rtkernels.runtime.route import BUILT_IN, Overrides

Dimensions = int | tuple[int, ...]

_MOST_BLOCKS = (2**31 - 1, 65535, 65535)
_MOST_THREADS = 1024


class Launcher(Protocol):
    """The part of a `Host` that takes a checked launch to the GPU or the emulator."""

    backend: str

    def start_kernel(
        self, kernel: CudaKernel, grid: Shape, block: Shape, shared_bytes: int, elements: list[Any]
    ) -> None: ...


def blocks_for(items: int, per_block: int) -> int:
    return -(-items // per_block)


class _lazy(cached_property[Any]):
    """Racing threads get one value, and without the lock (up to Python 3.11) that a fork could inherit."""

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        return self if instance is None else vars(instance).setdefault(self.attrname, self.func(instance))


class CudaKernel:
    """One specialisation of one kernel, compiled when first launched on a device."""

    # The C++ name that selects it, such as "k<5>", for NVRTC to instantiate. Ours are `extern "C"`.
    names: tuple[str, ...] = ()
    shared_bytes_unasked = 48 << 10  # the dynamic shared memory that it is sure to get with no opt-in

    def __init__(
        self, file: str, entry: str, macros: Mapping[str, object], variant: Overrides = BUILT_IN
    ) -> None:
        self.file, self.entry = file, entry
        self.macros = {**macros, **variant.macros}
        self.text = source.assemble(file, self.macros, variant.sources)
        self.compiled: dict[object, Any] = {}  # by device, or by emulated architecture

    @_lazy
    def parameters(self) -> tuple[source.Parameter, ...]:
        return source.signature(self.text, self.entry, self.macros)

    @_lazy
    def staging(self) -> Staging:
        return Staging(self.parameters)

    @_lazy
    def pointers(self) -> list[source.Parameter | None]:
        """For each element that `staging.pack_into` takes, the parameter whose pointer it is, if any."""
        return [p if code == "P" else None for p in self.parameters for code in codes(p)]

    def ptx(self, architecture: int, flush: bool = False) -> nvrtc.Compiled:
        """With the source's line numbers, by way of the disk. `flush` makes subnormal floats zero."""
        options = [option for option in nvrtc.KERNEL_OPTIONS if flush or option != "-ftz=true"]
        options += [f"-arch=compute_{architecture}", "-lineinfo"]
        return nvrtc.cached_ptx(self.text, "main.cu", options, self.names)

    @_lazy
    def _checkers(self) -> list[Callable[[Any], list[Any]]]:
        return [*map(checker, self.parameters)]

    def _elements(self, arguments: tuple[Any, ...]) -> list[Any]:
        if len(arguments) != len(self.parameters):
            names = ", ".join(parameter.name for parameter in self.parameters)
            raise TypeError(f"{self.entry}({names}) got {len(arguments)} arguments")
        elements = []
        for parameter, check, argument in zip(self.parameters, self._checkers, arguments, strict=True):
            try:
                elements += check(argument)
            except (TypeError, ValueError) as error:
                raise type(error)(f"{self.entry}, argument {parameter.name}: {error}") from None
        return elements

    def launch(
        self, host: Launcher, blocks: Dimensions, threads: Dimensions, *arguments: Any, shared_bytes: int = 0
    ) -> None:
        """Pointers take an `Array` or None; a `List<T, N>` takes a sequence."""
        grid = (blocks, 1, 1) if isinstance(blocks, int) else (*blocks, 1, 1)[:3]
        block = (threads, 1, 1) if isinstance(threads, int) else (*threads, 1, 1)[:3]
        elements = self._elements(arguments)
        if min(block) < 1 or block[0] * block[1] * block[2] > _MOST_THREADS:
            raise ValueError(f"{self.entry}: a block of {threads} threads; the limit is 1 to {_MOST_THREADS}")
        if min(grid) < 0 or any(map(operator.gt, grid, _MOST_BLOCKS)):
            raise ValueError(f"{self.entry}: a grid of {blocks} blocks; the limit is {_MOST_BLOCKS}")
        if 0 not in grid:
            host.start_kernel(self, grid, block, shared_bytes, elements)
