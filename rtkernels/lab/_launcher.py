"""Compiles a user's CUDA kernel, and launches it on torch, CuPy or NumPy arrays."""

from __future__ import annotations

import math
import operator
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch

from rtkernels.lab._compiled import REAL_OF
from rtkernels.lab._program import Program
from rtkernels.lab._sources import explained
from rtkernels.lab._specialisations import Specialisations
from rtkernels.runtime import route
from rtkernels.runtime.arrays import CPU, ITEMSIZE, Array, from_dlpack
from rtkernels.runtime.cuda import launch
from rtkernels.runtime.cuda.source import Parameter
from rtkernels.runtime.emulator import KernelFault
from rtkernels.runtime.host import CupyHost, Host, NumpyHost
from rtkernels.torch.bridge import TorchHost, view
from rtkernels.verify.calls import listed

_MOST_SHARED_BYTES = 227 << 10  # of any GPU so far
_MIXED = ("float16", "bfloat16", "float32")  # autocast leaves every other dtype alone


def _library(array: Any) -> str | None:
    modules = {kind.__module__.partition(".")[0] for kind in type(array).__mro__}
    return None if isinstance(array, np.generic) else min(modules & {"torch", "numpy", "cupy"}, default=None)


def integers(value: Any) -> tuple[Any, ...] | None:
    """From an integer or a sequence of them. None for anything else. A compiler's symbols stay so."""
    try:
        return tuple(n if isinstance(n, torch.SymInt) else operator.index(n) for n in listed(value))
    except TypeError:
        return None


def dimensions(name: str, value: Any) -> tuple[int, ...]:
    if not (sizes := integers(value)) or len(sizes) > 3:
        raise TypeError(f"{name} is {value!r}; expected an integer, or up to three")
    return sizes


def _copy(host: Host, destination: Array, source: Array) -> None:
    if isinstance(host, NumpyHost):  # NumPy's own copy, where this host would compile a kernel for it
        host = NumpyHost()
    elif isinstance(host, CupyHost) and source.dtype in REAL_OF:  # the copying kernel takes real numbers
        destination, source = (
            replace(x, shape=(*x.shape, 2), strides=(*[2 * s for s in x.strides], 1), dtype=REAL_OF[x.dtype])
            for x in (destination, source)
        )
    host.copy(destination, source)


def _as_kernel_sees(host: Host, parameter: Parameter, array: Any, dtype: str | None) -> Any:
    """A pointer's array is contiguous and aligned, if need be as a copy. An accessor's is as it is."""
    if not isinstance(array, Array) or array.dtype not in ITEMSIZE:
        return array
    laid_out = parameter.rank is not None or array.contiguous
    if laid_out and dtype is None and array.address % parameter.alignment == 0:
        return array
    copy = host.empty(array.shape, dtype or array.dtype)
    _copy(host, copy, array)
    return copy


def _view(tensor: torch.Tensor) -> Array:
    """torch may only have noted that a tensor is conjugated or negated. A kernel can then read a copy."""
    resolved = tensor.resolve_conj().resolve_neg()
    array = view(resolved.detach())
    array.read_only = resolved is not tensor
    return array


class Arguments:
    """One call's arguments by name, with arrays as `Array`s, and the host that those share."""

    def __init__(self, kernel: Launcher, given: Mapping[str, Any], pointers: Sequence[str]) -> None:
        self.values = dict(given)
        arrays = {name: given[name] for name in pointers if given[name] is not None}
        self.library = next(map(_library, arrays.values()), "numpy")
        for name, array in arrays.items():
            if _library(array) is None or _library(array) != self.library:
                raise TypeError(
                    f"{kernel.name}, argument {name}: got a {type(array).__name__}; expected the "
                    "pointers to be all torch tensors, all NumPy arrays or all CuPy arrays"
                )
            # No stream handshake: the launch is on the array's own library's stream.
            self.values[name] = _view(array) if self.library == "torch" else from_dlpack(array, -1)
        devices = {name: self.values[name].device for name in arrays}
        if len(set(devices.values())) > 1:
            raise ValueError(f"{kernel.name}: the arrays are on {devices}; expected one device")
        device = next(iter(devices.values()), CPU)
        self.host: Host
        if self.library == "torch":
            self.host = TorchHost(device, route.for_cuda_on_the_cpu() if device == CPU else "auto")
        else:
            self.host = NumpyHost(route.for_cuda_on_the_cpu()) if device == CPU else CupyHost(device)
        dtypes = {name: self.values[name].dtype for name in arrays}
        self.casts = kernel._autocast(dtypes, device.partition(":")[0]) if self.library == "torch" else {}
        self.kernel = kernel._specialisations.for_arrays(dtypes | self.casts)

    def native(self, name: str) -> Any:
        """An array that the host allocated, as the caller's kind of array."""
        array = self.values[name]
        return array.owner if self.library == "torch" else self.host.native(array)  # type: ignore[attr-defined]


class Launcher:
    """All of `Kernel` that a `Function` needs."""

    def __init__(
        self, source: str, name: str | None = None, *, macros: Mapping[str, object] | None = None
    ) -> None:
        self._source, self._macros = str(source), dict(macros or {})
        program = Program(self._source, self._macros)
        self._files, self._specialisations = program.files, Specialisations(program, name)
        self.name = self._specialisations.name
        self._parameters = self._specialisations.usual.parameters
        self._pointers = [p.name for p in self._parameters if p.pointer]
        self._written = [p.name for p in self._parameters if p.pointer and not p.const]
        self._generic = self._specialisations.variable_of

    def __reduce__(self) -> tuple[Any, ...]:
        """Compiled code means nothing in another process."""
        return partial(type(self), macros=self._macros), (self._source, self.name)

    def __deepcopy__(self, memo: Any) -> Launcher:
        return self  # it never changes, and models that hold one get copied

    def _autocast(self, dtypes: Mapping[str, str], device_type: str) -> dict[str, str]:
        """The dtypes that arrays of these are converted to, by parameter. Empty outside torch's autocast.

        A pointer of a fixed type gets that type. Arrays that share a type variable but differ get float32.
        """
        if device_type not in ("cpu", "cuda") or not torch.is_autocast_enabled(device_type):
            return {}
        wanted = {p.name: p.dtype for p in self._parameters if p.dtype and p.name not in self._generic}
        for name, variable in self._generic.items():
            if len({dtypes[x] for x in dtypes if self._generic.get(x) == variable}) > 1:
                wanted[name] = "float32"
        mixed = [name for name, dtype in dtypes.items() if dtype in _MIXED and wanted.get(name) in _MIXED]
        return {name: wanted[name] for name in mixed if wanted[name] != dtypes[name]}

    def _default_blocks(self, values: Mapping[str, Any], threads: Any) -> int:
        arrays = [values[name] for name in (*self._written, *self._pointers)]
        size = next((array.size for array in arrays if array is not None), 1)
        return launch.blocks_for(size, max(1, math.prod(dimensions("threads", threads))))

    def _launch(self, arguments: Arguments, blocks: Any, threads: Any, shared_bytes: int) -> None:
        host, given = arguments.host, [arguments.values[p.name] for p in self._parameters]
        blocks = self._default_blocks(arguments.values, threads) if blocks is None else blocks
        shape = dimensions("blocks", blocks), dimensions("threads", threads)
        if not 0 <= operator.index(shared_bytes) <= _MOST_SHARED_BYTES:
            raise ValueError(f"shared_bytes is {shared_bytes}; the limit is {_MOST_SHARED_BYTES}")
        for parameter, array in zip(self._parameters, given, strict=True):
            if parameter.name in self._written and array is not None and array.read_only:
                raise TypeError(f"{self.name}, argument {parameter.name}: got a read-only array to write to")
        seen = [
            _as_kernel_sees(host, parameter, x, arguments.casts.get(parameter.name))
            for parameter, x in zip(arguments.kernel.parameters, given, strict=True)
        ]
        try:
            arguments.kernel.launch(host, *shape, *seen, shared_bytes=shared_bytes)
        except (launch.CompileError, KernelFault) as error:
            raise explained(error, self._files) from None
        for parameter, array, copy in zip(self._parameters, given, seen, strict=True):
            if parameter.name in self._written and copy is not array:
                _copy(host, array, copy)
