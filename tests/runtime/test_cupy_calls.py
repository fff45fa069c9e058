"""The one file that calls CuPy, against a stand-in for CuPy, and against CuPy over a mock driver.

This shows that the calls are made in order with the right values; test_gpu.py shows that a driver takes them.
"""

import contextlib
import ctypes
import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import rtkernels
from rtkernels.runtime.arrays import from_numpy
from rtkernels.runtime.cuda import gpu
from rtkernels.runtime.cuda.launch import CompileError, CudaKernel
from rtkernels.runtime.host import NumpyHost
from rtkernels.runtime.route import Overrides

SOURCE = 'extern "C" __global__ void own(bool flag, float* out, List<int, 3> steps, double factor) {}'
TYPES = ctypes.c_bool, ctypes.c_void_p, ctypes.c_int * 3, ctypes.c_double


def stand_in(log, state):
    """Device n has the context 100 + n, and its function is 200 + n."""

    @contextlib.contextmanager
    def on_device(index):
        outer = state.context
        yield
        state.context = outer

    def module(code, options, name_expressions):
        log.append(("compile", state.context))
        function = SimpleNamespace(ptr=state.context + 100)
        return SimpleNamespace(get_function=lambda name: SimpleNamespace(kernel=function))

    def launch(function, *shape_and_arguments):
        *shape, stream, table, extra = shape_and_arguments
        places = (ctypes.c_void_p * len(TYPES)).from_address(table)
        flag, out, steps, factor = (kind.from_address(at) for kind, at in zip(TYPES, places, strict=True))
        state.arguments = flag.value, out.value, steps[:], factor.value
        assert shape == [5, 2, 1, 64, 1, 1, 48] and not extra
        log.append(("launch", function, state.context, stream))

    driver = SimpleNamespace(
        launchKernel=launch,
        ctxGetCurrent=lambda: state.context,
        ctxSetCurrent=lambda context: setattr(state, "context", context),
    )
    runtime = SimpleNamespace(
        getDeviceCount=lambda: 2, setDevice=lambda index: driver.ctxSetCurrent(100 + index)
    )
    return SimpleNamespace(
        RawModule=module, cuda=SimpleNamespace(Device=on_device, driver=driver, runtime=runtime)
    )


@pytest.mark.parametrize("accumulate", [False, True])
def test_a_product_takes_strided_views_of_our_memory(monkeypatch, accumulate):
    def ndarray(shape, dtype, memory, strides):
        return np.ndarray(shape, dtype, memory, 0, strides)  # which refuses memory that is too short

    cupy = stand_in([], SimpleNamespace(context=100))
    vars(cupy).update(ndarray=ndarray, matmul=np.matmul)
    cupy.cuda.UnownedMemory = lambda address, size, *_: (ctypes.c_char * size).from_address(address)
    cupy.cuda.MemoryPointer = lambda memory, offset: memory
    monkeypatch.setattr(gpu, "load_cupy", lambda: cupy)
    monkeypatch.setattr(gpu, "_index", lambda device: 0)
    out, left, right = (x[1:].transpose(1, 0, 2) for x in np.random.default_rng(0).random((3, 4, 2, 3)))
    expected = left @ right + accumulate * out
    gpu.multiply(*map(from_numpy, (out, left, right)), accumulate)
    np.testing.assert_allclose(out, expected)


def test_launches_go_to_the_hosts_device_and_stream(monkeypatch):
    log, state, out = [], SimpleNamespace(context=100), from_numpy(np.zeros(4, np.float32))
    monkeypatch.setattr(gpu, "load_cupy", lambda: stand_in(log, state))
    monkeypatch.setattr(gpu, "_index", gpu._index.__wrapped__)
    kernel, host = CudaKernel("own.cu", "own", {}, Overrides({"own.cu": SOURCE})), NumpyHost()
    for device, stream in (("cuda:1", 0), ("cuda:1", 0x7F00DEAD0000), ("cuda:0", 0)):
        host.backend, host.device, host.stream = "cuda", device, stream
        kernel.launch(host, (5, 2), 64, True, out, (7, -8, 9), 0.1, shared_bytes=48)
        assert state.arguments == (True, out.address, [7, -8, 9], 0.1) and state.context == 100
    assert log == [
        ("compile", 101),
        ("launch", 201, 101, 0),
        ("launch", 201, 101, 0x7F00DEAD0000),
        ("compile", 100),
        ("launch", 200, 100, 0),
    ]


def explanation(monkeypatch, fail):
    """What a load says when real CuPy's `fail()` stands where the compiler would be called."""
    cupy = gpu.load_cupy()
    monkeypatch.setattr(gpu, "_index", lambda device: 0)
    monkeypatch.setattr(cupy.cuda, "Device", contextlib.nullcontext)
    monkeypatch.setattr(cupy.cuda.runtime, "setDevice", lambda index: None)
    monkeypatch.setattr(gpu, "_compile", lambda kernel: fail(cupy.cuda))
    with pytest.raises(RuntimeError) as caught:
        gpu.load(CudaKernel("own.cu", "own", {}, Overrides({"own.cu": SOURCE})), "cuda:0")
    assert "pip install cupy" not in str(caught.value)
    return caught.value


def throw(error):
    raise error


def nvrtc(text, architecture):
    return lambda c: c.compiler._NVRTCProgram(text, method="cubin").compile([f"-arch=sm_{architecture}"])


@pytest.mark.parametrize(
    ("fail", "cause", "remedy"),
    [
        (lambda c: throw(c.runtime.CUDARuntimeError(35)), "driver is missing or too old", "Update it"),
        (lambda c: throw(c.runtime.CUDARuntimeError(2)), "CUDA out of memory.", "empty_cache"),
        (lambda c: throw(c.runtime.CUDARuntimeError(209)), "GPU is newer", "Upgrade CuPy and NVRTC"),
        (lambda c: throw(c.runtime.CUDARuntimeError(700)), "IllegalAddress", "CUDA_LAUNCH_BLOCKING"),
        (nvrtc("", 35), "GPU is older", "cupy-cuda12x"),
        (nvrtc("#include <cuda_fp16.h>", 80), "NVRTC or headers", "nvidia-cuda-runtime"),
        (lambda c: throw(RuntimeError("libnvrtc.so not found")), "libnvrtc.so", "nvidia-cuda-nvrtc"),
        (lambda c: throw(OSError(28, "No space left")), "No space left", "CUPY_CACHE_DIR"),
    ],
)
def test_a_failed_load_gives_its_cause_and_remedy(monkeypatch, fail, cause, remedy):
    error = explanation(monkeypatch, fail)
    assert type(error) is RuntimeError and cause in str(error) and remedy in str(error)


def test_a_mistake_in_the_source_stays_a_compile_error(monkeypatch):
    error = explanation(monkeypatch, nvrtc("int x = missing;", 80))
    assert type(error) is CompileError and '"missing" is undefined' in str(error)


def test_an_old_driver_is_explained_before_any_kernel(monkeypatch):
    runtime = gpu.load_cupy().cuda.runtime
    monkeypatch.setattr(runtime, "getDeviceCount", lambda: throw(runtime.CUDARuntimeError(35)))
    monkeypatch.setattr(gpu, "_index", gpu._index.__wrapped__)
    with pytest.raises(RuntimeError, match="driver is missing or too old"):
        gpu.current_stream("cuda:0")


def test_a_broken_cupy_is_not_called_missing(monkeypatch, tmp_path):
    (tmp_path / "cupy.py").write_text("raise ImportError('libcudart.so.12: no such file')")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "cupy", raising=False)
    with pytest.raises(RuntimeError, match=r"installed but does not load \(libcudart"):
        gpu.load_cupy.__wrapped__()


MOCK_DRIVER = """
#include <cstdio>
static void* context;
static char text[256];
extern "C" {
const char* last_launch() { return text; }
int cuCtxGetCurrent(void** out) { *out = context; return 0; }
int cuCtxSetCurrent(void* next) { context = next; return 0; }
int cuLaunchKernel(void* f, int gx, int gy, int gz, int bx, int by, int bz, int shared, void* stream,
                   void** args, void** extra) {
  const int* steps = (int*)args[2];
  snprintf(text, sizeof text, "%p in %p <<<%d %d %d, %d %d %d, %d, %p>>>(%d, %g, %d %d %d, %g) %d",
           f, context, gx, gy, gz, bx, by, bz, shared, stream,
           *(bool*)args[0], **(float**)args[1], steps[0], steps[1], steps[2], *(double*)args[3], !!extra);
  return 0;
}
}
"""


def test_real_cupy_hands_the_driver_these_arguments(tmp_path):
    library = tmp_path / "libcuda.so.1"
    build = ["g++", "-shared", "-fPIC", f"-Wl,-soname,{library.name}", "-o", library, "-x", "c++", "-"]
    subprocess.run(build, input=MOCK_DRIVER, text=True, check=True)
    script = Path(__file__).parent / "programs" / "cupy_over_mock_driver.py"
    environment = {**os.environ, "PYTHONPATH": str(Path(rtkernels.__file__).parents[1])}
    found = subprocess.check_output([sys.executable, script, library, SOURCE], env=environment, text=True)
    launch = "0x7f00f0000000 in 0x7f00c0000000 <<<5 2 1, 64 1 1, 48, 0x7f00dead0000>>>(1, 2.5, 7 -8 9, 0.1) 0"
    assert found.splitlines() == [launch] * 2


def test_a_lab_kernel_is_found_by_its_cpp_name_and_opts_in_to_shared_memory(monkeypatch):
    from rtkernels import lab

    real, limits, names = gpu.load_cupy().cuda.driver, [40 << 10], []

    class InvalidValue(RuntimeError):  # CuPy's own error needs a driver
        status = 1

    def set_limit(function, attribute, count):
        assert (function, attribute) == (200, 8)  # MAX_DYNAMIC_SHARED_SIZE_BYTES
        if count > 99 << 10:
            raise InvalidValue
        limits.append(count)

    def module(code, options, name_expressions):
        names.extend(name_expressions)
        return SimpleNamespace(get_function={names[0]: SimpleNamespace(kernel=SimpleNamespace(ptr=200))}.get)

    class Device(contextlib.nullcontext):
        attributes = property(lambda self: {"MaxSharedMemoryPerBlockOptin": 99 << 10})

    cupy = stand_in([], SimpleNamespace(context=100))
    cupy.RawModule, cupy.cuda.Device = module, Device
    vars(cupy.cuda.driver).update(
        CUDADriverError=InvalidValue,
        CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES=real.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES,
        funcGetAttribute=lambda attribute, function: limits[-1],
        funcSetAttribute=set_limit,
    )
    kernel = lab.Kernel("template <class T, int N> __global__ void k(T* y) {}", "k<5>")._specialisations.usual
    monkeypatch.setattr(gpu, "load_cupy", lambda: cupy)
    monkeypatch.setattr(gpu, "_index", lambda device: 0)
    for kilobytes in (8, 44, 96, 64):
        gpu.launcher(kernel, "cuda:0", (1, 1, 1), (1, 1, 1), kilobytes << 10)
    assert names == ["k<float, 5>"] and limits == [40 << 10, 44 << 10, 96 << 10]
    with pytest.raises(ValueError, match="this GPU gives a block 101376 bytes"):
        gpu.launcher(kernel, "cuda:0", (1, 1, 1), (1, 1, 1), 100 << 10)
