"""The kernels under the real compiler, with CuPy's options."""

import re

import numpy as np
import pytest

from rtkernels.ops.attention import cuda as attention_cuda
from rtkernels.ops.attention.rules import Form as AttentionForm
from rtkernels.ops.roi_align import cuda as roi_cuda
from rtkernels.ops.roi_align.rules import Form as RoiForm
from rtkernels.ops.sampling import cuda as sampling
from rtkernels.ops.sampling.filters import BILINEAR, DISCRETE, ROI_BILINEAR
from rtkernels.runtime.arrays import from_numpy
from rtkernels.runtime.copying import copy_kernel
from rtkernels.runtime.cuda import nvrtc, source
from rtkernels.runtime.cuda.launch import CudaKernel
from rtkernels.runtime.host import NumpyHost
from rtkernels.runtime.route import BUILT_IN, Overrides


def attention(
    sink=None, dtype="float32", channels=32, points=(4,) * 4, reference=0, filter=BILINEAR, candidate=False
):
    real = "float64" if dtype == "float64" else "float32"
    form = AttentionForm(channels, points, filter, dtype, real, real, real, reference, real)
    plan = attention_cuda.scatter_plan if candidate and sink else attention_cuda.plan
    return plan(form, 16, Overrides(tuning={"attention_patch_forward": candidate}), sink).kernel


def roi(name, sink="", dtype="float32", levels=1, planar_maps=False, planar_bins=False):
    return roi_cuda.plan(name, roi_form(dtype), levels, 16, planar_maps, planar_bins, BUILT_IN, sink).kernel


def roi_form(dtype="float32"):
    return RoiForm(256, dtype, "float32", "float64" if dtype == "float64" else "float32", ROI_BILINEAR)


def gather(dtype="float32", levels=1, planar=False):
    return roi_cuda.gather_plan(roi_form(dtype), levels, 16, planar, dtype, BUILT_IN).kernel


USUAL = {
    "attention": attention,
    "attention bfloat16 fused": lambda: attention(dtype="bfloat16", reference=2),
    "attention backward": lambda: attention(sampling.ATOMIC),
    "attention backward float16 fused": lambda: attention(sampling.ATOMIC, "float16", reference=4),
    "attention fixed point": lambda: attention(sampling.FIXED_POINT),
    "roi": lambda: roi("roi_forward"),
    "roi pyramid bfloat16 nchw": lambda: roi("roi_forward", "", "bfloat16", 4, planar_bins=True),
    "roi backward": lambda: roi("roi_backward", sampling.ATOMIC, levels=4),
    "roi box backward": lambda: roi("roi_box_backward"),
    "attention scatter": lambda: attention(sampling.ATOMIC, candidate=True),
    "roi gather": gather,
}
# These have no branch on the architecture that the usual ones lack, so each is compiled for one.
OTHERS = {
    "attention measure": lambda: attention(sampling.MEASURE),
    "attention 71 channels": lambda: attention(channels=71),
    "attention backward 71 channels": lambda: attention(sampling.ATOMIC, channels=71),
    "attention rf-detr": lambda: attention(channels=16, points=(2,)),
    "attention d-fine discrete": lambda: attention(sampling.ATOMIC, points=(3, 6, 3), filter=DISCRETE),
    "attention float64": lambda: attention(dtype="float64", reference=2),
    "attention backward float64": lambda: attention(sampling.FIXED_POINT, "float64", reference=4),
    "roi few boxes nchw": lambda: roi("roi_forward", planar_maps=True, planar_bins=True),
    "roi backward float64": lambda: roi("roi_backward", sampling.ATOMIC, "float64", planar_bins=True),
    "roi measure": lambda: roi("roi_backward", sampling.MEASURE),
    "roi fixed point": lambda: roi("roi_backward", sampling.FIXED_POINT, "float16"),
    "finish": lambda: sampling.finish_kernel("float32"),
    "sum": lambda: sampling.sum_kernel("float64", "float16"),
    "transpose": lambda: roi_cuda.transpose_kernel("bfloat16", "float32"),
    "copy": lambda: copy_kernel("float16", "bfloat16", 4),
    "copy integers": lambda: copy_kernel("int64", "int32", 2),
    "attention patch": lambda: attention(candidate=True),
    "attention patch bfloat16 fused": lambda: attention(dtype="bfloat16", reference=2, candidate=True),
    "attention scatter fixed point": lambda: attention(sampling.FIXED_POINT, candidate=True),
    "attention scatter measure": lambda: attention(sampling.MEASURE, "float16", reference=4, candidate=True),
    "attention scatter float64": lambda: attention(sampling.FIXED_POINT, "float64", 71, candidate=True),
    "roi window": lambda: roi_cuda.window_plan(roi_form(), 1, BUILT_IN).kernel,
    "roi window pyramid bfloat16": lambda: roi_cuda.window_plan(roi_form("bfloat16"), 4, BUILT_IN).kernel,
    "roi gather pyramid float16 nchw": lambda: gather("float16", 4, True),
    "roi lay out": lambda: roi_cuda.lay_out_kernel(roi_form(), 4, BUILT_IN),
}
CASES = [(name, architecture) for name in USUAL for architecture in nvrtc.ARCHITECTURES]
CASES += [(name, nvrtc.ARCHITECTURES[i % 4]) for i, name in enumerate(OTHERS)]


def parameter_sizes(ptx):
    header = re.search(r"\.entry \w+\((.*?)\)", ptx, re.DOTALL)[1]
    found = re.findall(r"\.param .*?\.[a-z](\d+) .*?param_\d+(?:\[(\d+)\])?", header)
    return [int(bits) // 8 * int(count or 1) for bits, count in found]


@pytest.mark.parametrize(("name", "architecture"), CASES)
def test_compiles_to_registers_with_the_signature_that_we_read(name, architecture):
    kernel = (USUAL | OTHERS)[name]()
    report = nvrtc.compile_for(kernel, architecture)
    assert (report.spill_bytes, report.stack_bytes) == (0, 0)
    sizes = [(8 if p.pointer else np.dtype(p.dtype).itemsize) * (p.length or 1) for p in kernel.parameters]
    assert parameter_sizes(report.ptx) == sizes
    if name in ("attention", "attention bfloat16 fused", "roi", "roi pyramid bfloat16 nchw"):
        assert re.search(r"ld\.global\.nc\.v4\.[ubf]32", report.ptx), "no 16-byte loads"
    if name in ("attention backward", "roi backward", "attention scatter"):
        assert bool(re.search(r"(atom|red)\.global\S*\.v4\.f32", report.ptx)) == (architecture >= 90)


@pytest.mark.parametrize(("version", "caches"), [((12, 6), False), ((12, 9), True), ((13, 0), True)])
def test_the_report_survives_nvrtcs_own_cache(monkeypatch, version, caches):
    """That cache needs a driver, so a hit is acted out: it runs no ptxas, and so logs nothing."""
    compile_source = nvrtc.compile_source

    def as_if_cached(source, file, options, names):
        assert caches or "--no-cache" not in options, "older releases refuse the option"
        hit = caches and "--no-cache" not in options
        dropped = "--ptxas-options=-v" if hit else "--no-cache"
        return compile_source(source, file, [option for option in options if option != dropped], names)

    monkeypatch.setattr(nvrtc, "version", lambda: version)
    monkeypatch.setattr(nvrtc, "compile_source", as_if_cached)
    assert nvrtc.compile_for(copy_kernel("int64", "int32", 1), 80).registers > 0


ADD_DOUBLES = """
extern "C" __global__ void add(double* sums) {
  atomicAdd<>(sums, 0.25 + threadIdx.x);
  atomicAdd<>(sums + 1, __longlong_as_double(threadIdx.x == 3 ? -1 : 0));
}
"""


def test_cards_before_sm_60_add_doubles():
    """NVRTC 13 has no such target, so the header's condition is changed. `<>` passes over CUDA's own."""
    assert "double_atomics.cuh" in attention(sampling.ATOMIC, "float64").text
    header = source.read("double_atomics.cuh").replace("__CUDA_ARCH__ < 600", "1")
    sources = {"add.cu": ADD_DOUBLES, "double_atomics.cuh": header}
    kernel, sums = CudaKernel("add.cu", "add", {"REAL_T": "double"}, Overrides(sources=sources)), np.ones(2)
    kernel.launch(NumpyHost("emulator"), 3, 64, from_numpy(sums))
    assert sums[0] == 1 + 3 * (16 + 63 * 32) and np.isnan(sums[1])
