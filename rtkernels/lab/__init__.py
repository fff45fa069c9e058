"""From an idea for a kernel to a checked, timed, trainable operator, in a notebook. See docs/lab.md.

Everything here works without a GPU: CUDA source then runs on the CPU.
"""

from rtkernels.lab._bench import bench, tune
from rtkernels.lab._check import check
from rtkernels.lab._filter_picture import show_filter
from rtkernels.lab._function import Function as Function
from rtkernels.lab._inputs import capture
from rtkernels.lab._kernel import Kernel
from rtkernels.lab._magic import load_ipython_extension as load_ipython_extension
from rtkernels.lab._magic import register_if_in_ipython as _register_if_in_ipython
from rtkernels.lab._pictures import photo, show_boxes, show_points
from rtkernels.lab._sampler import Sampler
from rtkernels.lab._sources import Source as Source
from rtkernels.lab._sources import source
from rtkernels.lab._variant import Variant
from rtkernels.runtime.cuda.launch import CompileError
from rtkernels.runtime.emulator import KernelFault

__all__ = [
    "CompileError",
    "Kernel",
    "KernelFault",
    "Sampler",
    "Variant",
    "bench",
    "capture",
    "check",
    "photo",
    "show_boxes",
    "show_filter",
    "show_points",
    "source",
    "tune",
]

_register_if_in_ipython()
