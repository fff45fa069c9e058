"""Every call that needs a GPU. Kept short, since no test without one runs it against a real driver."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache, lru_cache, partial
from typing import Any

from rtkernels.runtime.arrays import Array
from rtkernels.runtime.launch import CompileError, Kernel


def install_hint() -> str:
    version = getattr(getattr(sys.modules.get("torch"), "version", None), "cuda", None) or ""
    major = "12" if version.startswith("12") else "13"
    return (
        f"Install it with `pip install cupy-cuda{major}x` (rtkernels' cuda{major} extra; the number must "
        "match your CUDA's), then run `rtkernels check`."
    )


@cache
def load_cupy() -> Any:
    try:
        import cupy
    except OSError as error:
        raise RuntimeError(
            f"CuPy failed to start ({error}). Set CUPY_CACHE_DIR to a writable folder."
        ) from error
    except ImportError as error:
        raise RuntimeError(f"rtkernels needs CuPy for CUDA arrays ({error}). {install_hint()}") from error
    return cupy


@cache
def compiler_options() -> tuple[str, ...]:
    """CuPy 13 defaults to C++11, and whether CuPy adds the CUDA headers depends on its release."""
    headers = None
    with suppress(ImportError):
        from cuda.pathfinder import find_nvidia_header_directory

        headers = find_nvidia_header_directory("cudart")
    return ("--std=c++17", f"-I{headers}") if headers else ("--std=c++17",)


@cache
def _index(device: str) -> int:
    return int(device.partition(":")[2])


class _StreamHandle:
    def __init__(self, pointer: int) -> None:
        self.pointer = pointer

    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, self.pointer


@lru_cache(maxsize=256)
def _stream(pointer: int) -> Any:
    streams = load_cupy().cuda
    if hasattr(streams.Stream, "from_external"):  # CuPy 14
        return streams.Stream.from_external(_StreamHandle(pointer))
    return streams.ExternalStream(pointer)


def _compile(kernel: Kernel) -> Any:
    cupy = load_cupy()
    try:
        return cupy.RawModule(code=kernel.text, options=compiler_options()).get_function(kernel.entry)
    except cupy.cuda.compiler.CompileException as error:
        raise CompileError(str(error)) from None
    except (ImportError, OSError, RuntimeError) as error:
        raise RuntimeError(f"CuPy cannot compile kernels here ({error}). {install_hint()}") from error


def _load(kernel: Kernel, device: str) -> tuple[Any, int]:
    """The kernel's function on this device, and the context that it belongs to."""
    cupy = load_cupy()
    with cupy.cuda.Device(_index(device)):
        cupy.cuda.runtime.setDevice(_index(device))  # a new thread has no context until this
        return _compile(kernel).kernel, cupy.cuda.driver.ctxGetCurrent()


def launcher(
    kernel: Kernel, device: str, grid: tuple[int, ...], block: tuple[int, ...], shared_bytes: int
) -> Callable[..., None]:
    """Gives `start(stream, *elements)`. It skips RawKernel's call, which converts each argument anew."""
    if device not in kernel.compiled:
        kernel.compiled.setdefault(device, _load(kernel, device))
    (function, context), driver = kernel.compiled[device], load_cupy().cuda.driver
    launch = partial(driver.launchKernel, function.ptr, *grid, *block, shared_bytes)
    current_context = driver.ctxGetCurrent

    def start(stream: int, *elements: Any) -> None:
        staging, outer = kernel.staging, current_context()
        staging.pack_into(staging.memory, 0, *elements)
        if outer == context:
            launch(stream, staging.table, 0)
            return
        driver.ctxSetCurrent(context)
        try:
            launch(stream, staging.table, 0)
        finally:
            driver.ctxSetCurrent(outer)

    return start


def current_stream(device: str) -> int:
    cupy = load_cupy()
    with cupy.cuda.Device(_index(device)):
        return cupy.cuda.get_current_stream().ptr


@contextmanager
def using_stream(device: str, stream: int) -> Iterator[None]:
    """Makes another library's stream CuPy's current one, which also ties scratch memory to it."""
    with load_cupy().cuda.Device(_index(device)), _stream(stream):
        yield


def wait_for(device: str, stream: int) -> None:
    with load_cupy().cuda.Device(_index(device)):
        _stream(stream).synchronize()


def allocate(count: int, device: str) -> Any:
    cupy = load_cupy()
    with cupy.cuda.Device(_index(device)):
        return cupy.cuda.alloc(count)


def fill_zero(array: Array, stream: int) -> None:
    cupy = load_cupy()
    if array.size:
        with cupy.cuda.Device(_index(array.device)):
            cupy.cuda.runtime.memsetAsync(array.address, 0, array.size * array.itemsize, stream)


def download(array: Array, stream: int) -> Any:
    """A NumPy copy of a dense array. Waits for the stream."""
    import numpy as np

    copy, runtime = np.empty(array.shape, array.dtype), load_cupy().cuda.runtime
    with load_cupy().cuda.Device(_index(array.device)):
        runtime.memcpyAsync(copy.ctypes.data, array.address, copy.nbytes, runtime.memcpyDeviceToHost, stream)
    wait_for(array.device, stream)
    return copy


def as_cupy(array: Array) -> Any:
    """For arrays whose owner came from `allocate`."""
    dtype: Any = array.dtype
    if dtype == "bfloat16":
        from ml_dtypes import bfloat16 as dtype
    cupy = load_cupy()
    strides = tuple(stride * array.itemsize for stride in array.strides)
    with cupy.cuda.Device(_index(array.device)):
        return cupy.ndarray(array.shape, dtype, array.owner, strides)
