"""What a binding lends an operator for one call: device, stream, threads and a way to allocate."""

from __future__ import annotations

import ctypes
import mmap
import os
from collections.abc import Callable
from math import prod
from typing import Any

import numpy as np

from rtkernels.runtime import copying, emulator
from rtkernels.runtime.arrays import CPU, ITEMSIZE, Array, Shape, Stream, dense_strides
from rtkernels.runtime.cuda import gpu
from rtkernels.runtime.cuda.launch import CudaKernel
from rtkernels.runtime.route import resolve

HUGE_PAGE = 2 << 20
_CACHE_LINE = 64
_SMALL_BYTES = 8192
_SmallBuffer = ctypes.c_char * (_SMALL_BYTES + _CACHE_LINE)

if hasattr(mmap, "MADV_HUGEPAGE"):
    _madvise = ctypes.CDLL(None).madvise
    _madvise.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]


def prefer_huge_pages(address: int, count: int) -> None:
    """Without this, first-touch page faults take as long as the kernel that fills a large buffer."""
    if count >= 2 * HUGE_PAGE and hasattr(mmap, "MADV_HUGEPAGE"):
        start = address + -address % mmap.PAGESIZE
        _madvise(start, (address + count - start) // mmap.PAGESIZE * mmap.PAGESIZE, mmap.MADV_HUGEPAGE)


class Host:
    """`backend` is "cpu", "cuda", "emulator" or "translator". Subclasses allocate."""

    __slots__ = ("backend", "deterministic", "device", "stream", "threads", "variant")

    def __init__(
        self, device: str, route: str = "auto", threads: int = 1, stream: int = 0, deterministic: bool = False
    ) -> None:
        backend, self.variant = resolve(route)
        if backend == "auto":
            backend = "cpu" if device == CPU else "cuda"
        elif backend not in ("emulator", "translator"):
            raise TypeError(f'backend("{backend}") takes torch tensors only')
        elif device != CPU:
            raise ValueError(f'backend("{backend}") got an array on {device}; expected one on the CPU')
        self.backend = backend
        self.device = device
        self.threads = threads
        self.stream = stream
        self.deterministic = deterministic

    def empty(self, shape: Shape, dtype: str, strides: Shape | None = None) -> Array:
        """Uninitialised memory, 16-byte aligned. `strides` may reorder the axes but leave no gaps."""
        raise NotImplementedError

    def zeros(self, shape: Shape, dtype: str, strides: Shape | None = None) -> Array:
        return self.clear(self.empty(shape, dtype, strides))

    def clear(self, array: Array) -> Array:
        """Fills a whole array that has no gaps with zeros, and returns it."""
        if self.device == CPU:
            ctypes.memset(array.address, 0, array.size * array.itemsize)
        else:
            gpu.fill_zero(array, self.stream)
        return array

    def scratch(self, count: int, dtype: str) -> Array:
        """CPU memory for a kernel's own use. For a small buffer, a framework's allocator is too slow."""
        size = count * ITEMSIZE[dtype]
        if size > _SMALL_BYTES:
            return self._large_scratch(count, dtype)
        memory = _SmallBuffer()
        address = ctypes.addressof(memory)
        return Array(address + -address % _CACHE_LINE, (count,), (1,), dtype, CPU, memory)

    def _large_scratch(self, count: int, dtype: str) -> Array:
        return self.empty((count,), dtype)

    def perform(self, step: Callable[..., None], *arguments: Any) -> None:
        """Calls `step` with each `Array` replaced by its address.

        A binding may record these steps with the allocations and copies between them, and replay them for
        later inputs of the same layout, if the operator's declaration allows it.
        """
        step(*[x.address if type(x) is Array else x for x in arguments])

    def copy(self, destination: Array, source: Array) -> None:
        """Between arrays of one shape, with any strides and dtypes."""
        copying.copy(self, destination, source)

    def multiplies_halves(self, dtype: str) -> bool:
        """Whether `multiply` takes factors of this half type, and sums them into a float32 `out`."""
        return False

    def multiply(self, out: Array, left: Array, right: Array, accumulate: bool = False) -> None:
        """out = left @ right, or +=, by the framework's routine. Stacks of matrices, float32 or float64."""
        if self.device != CPU:
            return gpu.multiply(out, left, right, accumulate)
        target = out.numpy()
        with np.errstate(all="ignore"):
            target[...] = left.numpy() @ right.numpy() + (target if accumulate else 0)

    def shorten(self, array: Array, lengths: Array) -> Array:
        """A vector from `empty`, cut to the last of `lengths`. Waits for the kernels that write those."""
        found = lengths.numpy() if self.device == CPU else gpu.download(lengths, self.stream)
        return array.view((int(found[-1]),))

    def start_kernel(
        self, kernel: CudaKernel, grid: Shape, block: Shape, shared_bytes: int, elements: list[Any]
    ) -> None:
        """The last step of `CudaKernel.launch`, and the only one in which GPU and CPU differ."""
        if self.backend == "cuda":
            start = gpu.launcher(kernel, self.device, grid, block, shared_bytes)
        else:
            checked = self.backend == "emulator"
            start = emulator.launcher(kernel, elements, grid, block, shared_bytes, self.threads, checked)
        self.perform(start, Stream(self.stream), *elements)

    def dense(self, array: Array, dtype: str | None = None) -> Array:
        """The array itself if it is contiguous and of this dtype, else such a copy."""
        if (dtype is None or dtype == array.dtype) and (
            array.strides == dense_strides(array.shape) or array.contiguous
        ):
            return array
        result = self.empty(array.shape, dtype or array.dtype)
        self.copy(result, array)
        return result


def default_threads() -> int:
    """For hosts with no setting of their own: OMP_NUM_THREADS, else the cores we may run on."""
    setting = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0]
    if setting.isdecimal() and int(setting):
        return int(setting)
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


class NumpyHost(Host):
    __slots__ = ()

    def __init__(self, route: str = "auto", threads: int | None = None, deterministic: bool = False) -> None:
        super().__init__(CPU, route, threads or default_threads(), 0, deterministic)

    def empty(self, shape: Shape, dtype: str, strides: Shape | None = None) -> Array:
        memory = np.empty(prod(shape) * ITEMSIZE[dtype] + _CACHE_LINE, np.uint8)
        address = memory.ctypes.data
        return Array(
            address + -address % _CACHE_LINE, shape, strides or dense_strides(shape), dtype, CPU, memory
        )

    @staticmethod
    def native(array: Array) -> Any:
        """The NumPy array for a result. bfloat16 is ml_dtypes' type, as it was in the input."""
        if array.dtype != "bfloat16":
            return array.numpy()
        import ml_dtypes

        return array.numpy().view(ml_dtypes.bfloat16)


class CupyHost(Host):
    """Allocates from CuPy's pool, and works on CuPy's current stream of the device."""

    __slots__ = ()

    def __init__(self, device: str, route: str = "auto", deterministic: bool = False) -> None:
        super().__init__(device, route, 1, gpu.current_stream(device), deterministic)

    @property
    def dlpack_stream(self) -> int:
        """Our stream as `__dlpack__` wants it named: the default stream is 1, not 0."""
        return self.stream or 1

    def empty(self, shape: Shape, dtype: str, strides: Shape | None = None) -> Array:
        memory = gpu.allocate(prod(shape) * ITEMSIZE[dtype], self.device)
        return Array(memory.ptr, shape, strides or dense_strides(shape), dtype, self.device, memory)

    @staticmethod
    def native(array: Array) -> Any:
        """The CuPy array for a result."""
        return gpu.as_cupy(array)
