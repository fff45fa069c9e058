"""Compiles a user's CUDA kernel, and launches it on torch, CuPy or NumPy arrays."""

from __future__ import annotations

import math
import operator
import re
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch

from rtkernels.lab._resources import compile_now
from rtkernels.lab._sources import explained
from rtkernels.runtime import launch, route
from rtkernels.runtime.arrays import CPU, Array, from_dlpack
from rtkernels.runtime.emulator import KernelFault
from rtkernels.runtime.host import CupyHost, Host, NumpyHost
from rtkernels.runtime.source import C_TYPES
from rtkernels.torch.bridge import TorchHost, view
from rtkernels.verify.calls import listed

FILE = "kernel.cu"
_GENERIC = "scalar_t"
_MOST_SHARED_BYTES = 48 << 10  # beyond this a GPU wants an opt-in
_COMMENT_OR_TEXT = r'//[^\n]*|/\*.*?\*/|extern\s+"C"\s+__global__|"(?:\\.|[^"\\\n])*"'
_ENTRY = re.compile(r"__global__\s+(?:__launch_bounds__\s*\([^{;]*?\)\s*|void\s+){1,2}(\w+)\s*\(")


def entries(source: str) -> list[str]:
    code = re.sub(r"//[^\n]*|/\*.*?\*/", " ", source, flags=re.DOTALL)
    return list(dict.fromkeys(_ENTRY.findall(code)))


def _with_c_linkage(source: str) -> str:
    pattern = re.compile(rf"({_COMMENT_OR_TEXT})|\b__global__\b", re.DOTALL)
    return pattern.sub(lambda found: found[1] or 'extern "C" __global__', source)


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


def _aligned(host: Host, array: Array, vector: int) -> Array:
    """Contiguous, and at an address that suits vectors of that many elements."""
    if array.address % (vector * array.itemsize) == 0:
        return host.dense(array)
    copy = host.empty(array.shape, array.dtype)
    host.copy(copy, array)
    return copy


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
            self.values[name] = view(array.detach()) if self.library == "torch" else from_dlpack(array, -1)
        devices = {name: self.values[name].device for name in arrays}
        if len(set(devices.values())) > 1:
            raise ValueError(f"{kernel.name}: the arrays are on {devices}; expected one device")
        device = next(iter(devices.values()), CPU)
        self.host: Host
        if self.library == "torch":
            self.host = TorchHost(device, route.for_cuda_on_the_cpu() if device == CPU else "auto")
        else:
            self.host = NumpyHost(route.for_cuda_on_the_cpu()) if device == CPU else CupyHost(device)
        self.kernel = kernel._specialised_for(self.values)

    def native(self, name: str) -> Any:
        """An array that the host allocated, as the caller's kind of array."""
        array = self.values[name]
        return array.owner if self.library == "torch" else self.host.native(array)  # type: ignore[attr-defined]


class Launcher:
    """All of `Kernel` that a `Function` needs."""

    def __init__(
        self, source: str, name: str | None = None, *, macros: Mapping[str, object] | None = None
    ) -> None:
        names = entries(source)
        if len(names) != 1 if name is None else name not in names:
            found = ", ".join(names) or "no `__global__ void` function"
            raise ValueError(
                f"the source defines {found}; expected {name or 'one kernel, or a name to choose'}"
            )
        if re.search(r"template\s*<[^;{]*>\s*__global__", source):
            raise ValueError(f"a kernel cannot be a template; use macros, or {_GENERIC} for the arrays' type")
        self.name = name or names[0]
        self._source, self._macros = str(source), dict(macros or {})
        own = _GENERIC in self._macros or re.search(rf"(using|define)\s+{_GENERIC}\b|{_GENERIC}\s*;", source)
        self._follows_dtype = _GENERIC in source and not own
        self._kernels: dict[str, launch.CudaKernel] = {}
        usual = self._specialised("float32")
        compile_now([usual], {FILE: self._source})
        self._parameters = usual.parameters
        self._pointers = [p.name for p in self._parameters if p.pointer]
        self._written = [p.name for p in self._parameters if p.pointer and not p.const]
        wide = self._specialised("float64").parameters
        self._generic = [a.name for a, b in zip(self._parameters, wide, strict=True) if a != b and a.pointer]

    def __reduce__(self) -> tuple[Any, ...]:
        """Compiled code means nothing in another process."""
        return partial(type(self), macros=self._macros), (self._source, self.name)

    def __deepcopy__(self, memo: Any) -> Launcher:
        return self  # it never changes, and models that hold one get copied

    def _specialised(self, dtype: str) -> launch.CudaKernel:
        dtype = dtype if self._follows_dtype else "float32"
        if dtype not in self._kernels:
            if dtype not in C_TYPES:
                raise TypeError(f"{self.name}: {_GENERIC} cannot be {dtype}; expected {', '.join(C_TYPES)}")
            macros = self._macros | ({_GENERIC: C_TYPES[dtype]} if self._follows_dtype else {})
            text = f"{self._source} {macros}"
            headers = [file for word, file in (("half", "fp16"), ("bfloat16", "bf16")) if word in text]
            main = "".join(f"#include <cuda_{file}.h>\n" for file in headers) + f'#include "{FILE}"'
            sources = {"main": main, FILE: _with_c_linkage(self._source)}
            self._kernels[dtype] = launch.CudaKernel("main", self.name, macros, route.Overrides(sources))
        return self._kernels[dtype]

    def _specialised_for(self, values: Mapping[str, Any]) -> launch.CudaKernel:
        dtypes = [values[name].dtype for name in self._generic if values.get(name) is not None]
        return self._specialised(dtypes[0] if dtypes else "float32")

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
        dense = [
            _aligned(host, x, parameter.vector) if isinstance(x, Array) else x
            for parameter, x in zip(self._parameters, given, strict=True)
        ]
        try:
            arguments.kernel.launch(host, *shape, *dense, shared_bytes=shared_bytes)
        except (launch.CompileError, KernelFault) as error:
            raise explained(error, {FILE: self._source}) from None
        for parameter, array, copy in zip(self._parameters, given, dense, strict=True):
            if parameter.name in self._written and copy is not array:
                host.copy(array, copy)
