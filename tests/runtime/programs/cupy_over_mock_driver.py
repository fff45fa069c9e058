"""Run by test_cupy_calls.py with a mock driver library, in a process that has loaded no real one."""

import ctypes
import sys

import numpy as np

from rtkernels.runtime.arrays import from_numpy
from rtkernels.runtime.cuda import gpu
from rtkernels.runtime.cuda.launch import CudaKernel
from rtkernels.runtime.host import NumpyHost
from rtkernels.runtime.route import Overrides

mock = ctypes.CDLL(sys.argv[1], ctypes.RTLD_GLOBAL)
mock.last_launch.restype = ctypes.c_char_p
cupy = gpu.load_cupy()

function = cupy.cuda.function.Function.__new__(cupy.cuda.function.Function)
function.ptr = 0x7F00F0000000
kernel, host = CudaKernel("own.cu", "own", {}, Overrides({"own.cu": sys.argv[2]})), NumpyHost()
kernel.compiled["cuda:1"] = function, 0x7F00C0000000
host.backend, host.device, host.stream = "cuda", "cuda:1", 0x7F00DEAD0000
out = from_numpy(np.full(4, 2.5, np.float32))
for context in (0, 0x7F00C0000000):  # a new thread's, then the kernel's own
    cupy.cuda.driver.ctxSetCurrent(context)
    kernel.launch(host, (5, 2), 64, True, out, (7, -8, 9), 0.1, shared_bytes=48)
    print(mock.last_launch().decode())
    assert cupy.cuda.driver.ctxGetCurrent() == context
