"""Runs CUDA source on NumPy arrays: through the translator alone, or on a card."""

import ctypes
import struct

import numpy as np

from rtkernels.runtime import ptx
from rtkernels.runtime.cuda import gpu, nvrtc

OPTIONS = ["--std=c++17", "--device-as-default-execution-space", "-arch=compute_90", "-lineinfo"]


class Kernel:
    """The source's `extern "C"` kernel named k, unless `name` says otherwise."""

    def __init__(self, source, name="k"):
        self.ptx, self.name = nvrtc.cached_ptx(source, "k.cu", OPTIONS).ptx, name
        self.program = ptx.Program([self.ptx])

    def __call__(self, grid, block, *arguments, mode="fast", shared_bytes=0, **settings):
        shapes = [(*np.atleast_1d(sizes).tolist(), 1, 1)[:3] for sizes in (grid, block)]
        if mode == "gpu":
            return self._on_a_card(shapes, arguments, shared_bytes)
        memory, regions = (ctypes.c_int64 * 64)(), []
        for (offset, size), value in zip(self.program.parameters(self.name), arguments, strict=True):
            if isinstance(value, np.ndarray):
                begin, name = value.ctypes.data, f"array {len(regions)}"
                regions.append(
                    ptx.Region(begin, begin + value.nbytes, name, value.flags.writeable, value.itemsize)
                )
                value = begin
            code = {4: "f", 8: "d"} if isinstance(value, float) else {4: "i", 8: "q"}
            struct.pack_into(code[size], memory, offset, value)
        settings.setdefault("checks", ptx.Checks() if mode == "checked" else None)
        return self.program.launch(
            self.name, *shapes, shared_bytes, ctypes.addressof(memory), regions, **settings
        )

    def _on_a_card(self, shapes, arguments, shared_bytes):
        """The driver compiles the very PTX that the translator is given."""
        cupy, given = gpu.load_cupy(), []
        cupy.zeros(1)  # which makes a context
        (module := cupy.cuda.Module()).load(self.ptx.encode() + b"\0")
        function = module.get_function(self.name)
        for (_, size), value in zip(self.program.parameters(self.name), arguments, strict=True):
            number = np.dtype(f"{'f' if isinstance(value, float) else 'i'}{size}").type
            given.append(cupy.asarray(value) if isinstance(value, np.ndarray) else number(value))
        if shared_bytes:
            cupy.cuda.driver.funcSetAttribute(function.ptr, 8, shared_bytes)  # the most dynamic shared memory
        function(*shapes, tuple(given), shared_mem=shared_bytes)
        for array, copy in zip(arguments, given, strict=True):
            if isinstance(array, np.ndarray):
                array[...] = copy.get()
