"""Every call that needs a GPU. Kept short, since no test without one runs it against real CuPy."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache, lru_cache
from typing import TYPE_CHECKING, Any

from rtkernels.runtime.arrays import Array

if TYPE_CHECKING:
    from rtkernels.runtime.launch import Kernel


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
    from rtkernels.runtime.launch import CompileError

    cupy = load_cupy()
    try:
        return cupy.RawModule(code=kernel.text, options=compiler_options()).get_function(kernel.entry)
    except cupy.cuda.compiler.CompileException as error:
        raise CompileError(str(error)) from None
    except (ImportError, OSError, RuntimeError) as error:
        raise RuntimeError(f"CuPy cannot compile kernels here ({error}). {install_hint()}") from error


def launch(
    kernel: Kernel,
    grid: tuple[int, ...],
    block: tuple[int, ...],
    values: list[Any],
    device: str,
    stream: int,
    shared_bytes: int = 0,
) -> None:
    with load_cupy().cuda.Device(_index(device)):
        function = kernel.compiled.get(device)
        if function is None:
            function = kernel.compiled[device] = _compile(kernel)
        function(grid, block, tuple(values), shared_mem=shared_bytes, stream=_stream(stream))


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
