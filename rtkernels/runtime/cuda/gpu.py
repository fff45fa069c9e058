"""Every call that needs a GPU. Kept short, since no test without one runs it against a real driver."""

from __future__ import annotations

import re
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, lru_cache, partial
from typing import Any

from rtkernels.runtime.arrays import Array
from rtkernels.runtime.cuda import nvrtc, toolkit
from rtkernels.runtime.cuda.launch import CompileError, CudaKernel

# Statuses of CUDA's driver and runtime.
_INVALID_VALUE = 1
_NO_MEMORY = 2
_NO_CODE_FOR_GPU = 209
_OLD_DRIVER = (35, 36, 200, 222, 803, 804)
_MISSING_HEADER = re.compile(r'open source file "cuda_(fp16|bf16)\.h"')


@cache
def load_cupy() -> Any:
    try:
        import cupy
    except OSError as error:
        raise RuntimeError(
            f"CuPy failed to start ({error}). Set CUPY_CACHE_DIR to a writable folder."
        ) from error
    except ImportError as error:
        if error.name != "cupy":
            raise RuntimeError(
                f"CuPy is installed but does not load ({error}). Keep exactly one of cupy-cuda12x and "
                "cupy-cuda13x, the one that matches your CUDA."
            ) from error
        version = getattr(getattr(sys.modules.get("torch"), "version", None), "cuda", None) or ""
        major = "12" if version.startswith("12") else "13"
        raise RuntimeError(
            f"rtkernels needs CuPy for CUDA arrays ({error}). Run `pip install cupy-cuda{major}x` "
            f"(rtkernels' cuda{major} extra; the number must match your CUDA's), then `rtkernels check`."
        ) from error
    return cupy


@cache
def compiler_options() -> tuple[str, ...]:
    """CuPy 13 defaults to C++11, and CuPy's cache key has the options but not the headers' content."""
    try:
        folders, digest = toolkit.include_folders(), nvrtc.identity()
    except toolkit.NoCompiler:  # CuPy may yet find one, or will say what is missing
        return ("--std=c++17",)
    return "--std=c++17", f"-DRTKERNELS_HEADERS=h{digest[:16]}", *(f"-I{folder}" for folder in folders)


def _explained(error: Exception) -> RuntimeError:
    """Why CuPy could not reach a GPU, or compile and load a kernel on it, and what to do."""
    cuda, cause = load_cupy().cuda, str(error).strip()
    from_gpu = isinstance(error, (cuda.driver.CUDADriverError, cuda.runtime.CUDARuntimeError))
    status = getattr(error, "status", None) if from_gpu else None
    major = cuda.driver.get_build_version() // 1000
    if status == _NO_MEMORY:
        problem = "CUDA out of memory. There is none left to load a kernel"
        remedy = "Free some, as with torch.cuda.empty_cache(), or make a first call before the GPU fills."
    elif status in _OLD_DRIVER:
        problem = f"The NVIDIA driver is missing or too old for this CuPy's CUDA {major}"
        remedy = "Update it, or replace CuPy with the build for the CUDA version that `nvidia-smi` shows."
    elif status == _NO_CODE_FOR_GPU:
        problem = "This GPU is newer than any that NVRTC compiles for"
        remedy = "Upgrade CuPy and NVRTC to releases that know it (rtkernels' cuda13 extra)."
    elif from_gpu:
        problem = "The GPU cannot be used"
        remedy = "Check `nvidia-smi`, or find an earlier kernel's fault with CUDA_LAUNCH_BLOCKING=1."
    elif "invalid value for --gpu-architecture" in cause:
        problem = f"This GPU is older than any that CUDA {major}'s NVRTC compiles for"
        remedy = "CUDA 12 goes back to sm_50: replace CuPy with cupy-cuda12x (rtkernels' cuda12 extra)."
    elif isinstance(error, cuda.compiler.CompileException) and not _MISSING_HEADER.search(cause):
        return CompileError(cause)
    elif isinstance(error, OSError) and error.errno:
        problem, remedy = "CuPy cannot write its cache", "Set CUPY_CACHE_DIR to a writable folder."
    else:
        problem = f"CuPy lacks CUDA {major}'s NVRTC or headers"
        suffix = "-cu12" if major == 12 else ""
        packages = f"cuda-pathfinder nvidia-cuda-nvrtc{suffix} nvidia-cuda-runtime{suffix}"
        remedy = f"Keep your CuPy, and run `pip install {packages}`."
    return RuntimeError(f"{problem} ({cause}). {remedy}")


@cache
def _index(device: str) -> int:
    """All work on a device passes here first, so this is where an unusable driver shows."""
    runtime = load_cupy().cuda.runtime
    try:
        runtime.getDeviceCount()
    except RuntimeError as error:
        raise _explained(error) from error
    return int(device.partition(":")[2])


def _on(device: str) -> Any:
    return load_cupy().cuda.Device(_index(device))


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


def _compile(kernel: CudaKernel) -> Any:
    module = load_cupy().RawModule(
        code=kernel.text, options=compiler_options(), name_expressions=kernel.names or None
    )
    return module.get_function(kernel.names[0] if kernel.names else kernel.entry)


def load(kernel: CudaKernel, device: str) -> tuple[Any, int]:
    """The kernel's function on this device, and the context that it belongs to."""
    return _load(lambda: _compile(kernel).kernel, device)


def load_image(image: bytes, device: str) -> tuple[Any, int]:
    """CuPy's module for machine code or PTX, and its context."""
    module = load_cupy().cuda.Module()
    return module, _load(partial(module.load, image), device)[1]


def _load(make: Callable[[], Any], device: str) -> tuple[Any, int]:
    cuda, index = load_cupy().cuda, _index(device)
    try:
        with cuda.Device(index):
            cuda.runtime.setDevice(index)  # a new thread has no context until this
            return make(), cuda.driver.ctxGetCurrent()
    except (cuda.compiler.CompileException, ImportError, OSError, RuntimeError) as error:
        raise _explained(error) from None


def _allow_shared(kernel: CudaKernel, device: str, function: Any, shared_bytes: int) -> None:
    """Beyond 48 KB a function must opt in. Its limit only rises, since earlier launches may be replayed."""
    driver = load_cupy().cuda.driver
    limit = driver.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
    try:
        with _on(device):
            if shared_bytes > driver.funcGetAttribute(limit, function.ptr):
                driver.funcSetAttribute(function.ptr, limit, shared_bytes)
    except driver.CUDADriverError as error:
        if error.status != _INVALID_VALUE:
            raise _explained(error) from None
        most = _on(device).attributes["MaxSharedMemoryPerBlockOptin"]
        raise ValueError(
            f"{kernel.entry}: shared_bytes is {shared_bytes}, but this GPU gives a block {most} bytes, "
            "static shared memory included"
        ) from None


def launcher(
    kernel: CudaKernel, device: str, grid: tuple[int, ...], block: tuple[int, ...], shared_bytes: int
) -> Callable[..., None]:
    """Gives `start(stream, *elements)`. It skips RawKernel's call, which converts each argument anew."""
    if device not in kernel.compiled:
        kernel.compiled.setdefault(device, load(kernel, device))
    (function, context), driver = kernel.compiled[device], load_cupy().cuda.driver
    if shared_bytes > kernel.shared_bytes_unasked:
        _allow_shared(kernel, device, function, shared_bytes)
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


@cache
def card(device: str) -> str:
    """Its model and architecture."""
    found = load_cupy().cuda.runtime.getDeviceProperties(_index(device))
    return f"{found['name'].decode(errors='replace')}, sm_{found['major']}{found['minor']}"


def current_stream(device: str) -> int:
    with _on(device):
        return load_cupy().cuda.get_current_stream().ptr


@contextmanager
def using_stream(device: str, stream: int) -> Iterator[None]:
    """Makes another library's stream CuPy's current one, which also ties scratch memory to it."""
    with _on(device), _stream(stream):
        yield


def wait_for(device: str, stream: int) -> None:
    with _on(device):
        _stream(stream).synchronize()


def allocate(count: int, device: str) -> Any:
    with _on(device):
        return load_cupy().cuda.alloc(count)


def fill_zero(array: Array, stream: int) -> None:
    if array.size:
        with _on(array.device):
            load_cupy().cuda.runtime.memsetAsync(array.address, 0, array.size * array.itemsize, stream)


def multiply(out: Array, left: Array, right: Array, accumulate: bool) -> None:
    """With cuBLAS, on CuPy's current stream."""
    cupy = load_cupy()

    def borrowed(array: Array) -> Any:
        size, strides = array.extent()[1] - array.address, [x * array.itemsize for x in array.strides]
        memory = cupy.cuda.UnownedMemory(array.address, size, array, _index(array.device))
        return cupy.ndarray(array.shape, array.dtype, cupy.cuda.MemoryPointer(memory, 0), tuple(strides))

    with _on(out.device):
        target, factors = borrowed(out), (borrowed(left), borrowed(right))
        if accumulate:
            target += cupy.matmul(*factors)
        else:
            cupy.matmul(*factors, out=target)


def download(array: Array, stream: int) -> Any:
    """A NumPy copy of a dense array. Waits for the stream."""
    import numpy as np

    copy, runtime = np.empty(array.shape, array.dtype), load_cupy().cuda.runtime
    with _on(array.device):
        runtime.memcpyAsync(copy.ctypes.data, array.address, copy.nbytes, runtime.memcpyDeviceToHost, stream)
    wait_for(array.device, stream)
    return copy


def as_cupy(array: Array) -> Any:
    """For arrays whose owner came from `allocate`."""
    dtype: Any = array.dtype
    if dtype == "bfloat16":
        from ml_dtypes import bfloat16 as dtype
    strides = tuple(stride * array.itemsize for stride in array.strides)
    with _on(array.device):
        return load_cupy().ndarray(array.shape, dtype, array.owner, strides)
