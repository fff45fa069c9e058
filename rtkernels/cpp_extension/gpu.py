"""Loads an extension's kernels on a GPU and launches them. Nothing else here needs CuPy."""

from __future__ import annotations

import ctypes
from collections.abc import Callable
from functools import cache
from types import SimpleNamespace
from typing import Any

import torch

from rtkernels.cpp_extension import machine_code
from rtkernels.cpp_extension.private import gpu_count
from rtkernels.runtime import ptx
from rtkernels.runtime.cuda import gpu, nvrtc

_SHARED_BYTES_UNASKED = 48 << 10
_MOST_DYNAMIC_SHARED = 8  # CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
# Later cards get this one's PTX, as from a build for "9.0+PTX", and the CPU can run the same text.
_NEWEST_ARCHITECTURE = 90


@cache
def count() -> int:
    return gpu_count()


def current() -> int:
    """torch's current GPU, or -1 if there is none."""
    return torch.cuda.current_device() if count() else -1


@cache
def _capability(index: int) -> int:
    major, minor = torch.cuda.get_device_capability(index)
    return 10 * major + minor


def architecture() -> int:
    """What `__CUDA_ARCH__` is to be: the oldest GPU's."""
    wanted = min([*map(_capability, range(count())), _NEWEST_ARCHITECTURE])
    known = nvrtc.architectures()
    return max((each for each in known if each <= wanted), default=min(known))


def attribute(number: int, index: int) -> int:
    return gpu.load_cupy().cuda.runtime.deviceGetAttribute(number, index)


class Modules:
    """Each is loaded when one of its kernels or variables is first wanted on a GPU."""

    def __init__(self, program: ptx.Program) -> None:
        self._program = program
        self._loaded: dict[tuple[str, int], tuple[Any, int]] = {}

    def _module(self, symbol: str, index: int) -> tuple[Any, int, str]:
        """The module that has this kernel or variable, its context, and the symbol's name in it."""
        part = machine_code.part_with(self._program, symbol, _capability(index))
        if (part.key, index) not in self._loaded:
            self._loaded[part.key, index] = gpu.load_image(part.image(), f"cuda:{index}")
        return *self._loaded[part.key, index], machine_code.name_on_gpu(symbol)

    def variable(self, symbol: str, index: int) -> torch.Tensor:
        """Its bytes on the GPU."""
        (module, _, name), region = self._module(symbol, index), self._program.variable(symbol)
        with torch.cuda.device(index):
            data, shape = (module.get_global_var(name), False), (region.end - region.begin,)
            described = {"data": data, "shape": shape, "typestr": "|u1", "version": 2}
            return torch.as_tensor(
                SimpleNamespace(__cuda_array_interface__=described), device=f"cuda:{index}"
            )

    def starter(self, symbol: str, label: str, index: int, parameters: int) -> Callable[..., None]:
        """Gives `start(*grid, *block, shared_bytes)`, for a kernel whose arguments lie at `parameters`."""
        from rtkernels.torch import private  # late, since the package registers our own operators

        driver, (module, context, name) = gpu.load_cupy().cuda.driver, self._module(symbol, index)
        offsets = [offset for offset, _ in self._program.parameters(symbol)]
        table = (ctypes.c_void_p * len(offsets))(*(parameters + offset for offset in offsets))
        function, stream_of, allowed = None, private.current_stream, 0

        def start(*shape: int) -> None:
            nonlocal function, allowed
            if (outer := driver.ctxGetCurrent()) != context:
                driver.ctxSetCurrent(context)
            try:
                function = function or module.get_function(name)
                if shape[6] > allowed:
                    static = driver.funcGetAttribute(driver.CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES, function.ptr)
                    if static + shape[6] > _SHARED_BYTES_UNASKED:
                        driver.funcSetAttribute(function.ptr, _MOST_DYNAMIC_SHARED, shape[6])
                    allowed = shape[6]
                driver.launchKernel(function.ptr, *shape, stream_of(index), ctypes.addressof(table), 0)
            except driver.CUDADriverError as error:
                raise RuntimeError(f"{label} could not be launched: {error}") from None
            finally:
                if outer != context:
                    driver.ctxSetCurrent(outer)

        return start
