"""Planted faults: the emulator must catch what a GPU would get wrong in silence."""

import numpy as np
import pytest
import torch

import rtkernels
from rtkernels.runtime import emulator, route
from rtkernels.runtime.arrays import from_numpy
from rtkernels.runtime.cuda import source
from rtkernels.runtime.cuda.launch import CompileError, CudaKernel
from rtkernels.runtime.emulator import KernelFault
from rtkernels.runtime.host import NumpyHost
from rtkernels.runtime.route import Overrides


def attention_inputs(queries=5, channels=32, points=4):
    shape = 2, queries, 2, 2, points
    return torch.randn(2, 75, 2, channels), torch.rand(*shape, 2) * 1.5 - 0.25, torch.randn(shape)


def attend(value, locations, weights):
    return rtkernels.ms_deform_attn(value, [(7, 9), (4, 3)], locations, weights)


def planted(file, right, wrong):
    text = source.read(file)
    assert text.count(right) == 1
    return route.choose("emulator", route.register(Overrides({file: text.replace(right, wrong)})))


def test_an_overrun():
    with (
        planted("attention_forward.cu", "out + query.row * CHANNELS", "out + (query.row + 1) * CHANNELS"),
        pytest.raises(KernelFault, match=r"attention_forward.*out-of-bounds write of 16 bytes"),
    ):
        attend(*attention_inputs())


def test_a_misaligned_vector_load():
    with (
        planted("attention_forward.cu", "plane(value +", "plane(value + 1 +"),
        pytest.raises(KernelFault, match="misaligned"),
    ):
        attend(*attention_inputs())


@pytest.mark.parametrize("order", [0, 1])
def test_a_missing_barrier(order):
    with (
        planted("roi.cuh", "__syncthreads();", ""),
        emulator.settings(order=order),
        pytest.raises(KernelFault, match="barrier"),
    ):
        features = torch.randn(1, 8, 11, 13).contiguous(memory_format=torch.channels_last)
        rtkernels.roi_align_rotated(features, torch.tensor([[0, 6, 5, 8, 6, 0.5]] * 6), (3, 2))


def test_a_missing_warp_barrier():
    with (
        planted("attention.cuh", "footprint;\n      __syncwarp();", "footprint;"),
        pytest.raises(KernelFault, match="barrier"),
    ):
        attend(*attention_inputs())


def test_a_plain_sum_where_an_atomic_belongs():
    value, *samples = attention_inputs(channels=1, points=1, queries=50)
    with planted(
        "gradient_sink.cuh",
        "atomicAdd(own + Outgoing::after_first(held), weight * term[0])",
        "*own += weight * term[0]",
    ):
        output = attend(value.requires_grad_(), *samples)
    with pytest.raises(KernelFault, match="race on grad_value"):
        output.sum().backward()


def test_the_emulator_works_again_after_a_fault():
    test_an_overrun()
    inputs = attention_inputs()
    with rtkernels.backend("emulator"):
        found = attend(*inputs)
    torch.testing.assert_close(found, attend(*inputs))


def kernel(text):
    return CudaKernel(
        "own.cu", "scale", {"ITEM_T": "float"}, Overrides({"own.cu": f'#include "common.cuh"\n{text}'})
    )


SCALE = """extern "C" __global__ void scale(ITEM_T* out, const ITEM_T* in, List<int, 2> steps, float factor) {
  out[threadIdx.x] = in[threadIdx.x] * factor + steps.at[1];
}"""


def test_arguments_get_the_signatures_types():
    out, values = np.zeros(4, np.float32), np.arange(4, dtype=np.float32)
    kernel(SCALE).launch(NumpyHost("emulator"), 1, 4, from_numpy(out), from_numpy(values), (0, 10), 2)
    assert out.tolist() == [10, 12, 14, 16]


@pytest.mark.parametrize(
    ("position", "wrong", "error", "message"),
    [
        (0, from_numpy(np.zeros(4)), TypeError, "argument out: .*float64.* expected an array of float32"),
        (0, from_numpy(np.broadcast_to(np.float32(0), 4)), TypeError, "argument out: .*read-only"),
        (1, 3, TypeError, "argument in: got 3"),
        (2, (1, 2, 3), ValueError, "argument steps: got 3 values; expected 2"),
        (2, (1, 2**31), ValueError, "argument steps: 2147483648 does not fit in int32"),
        (2, (1, 2.5), TypeError, "argument steps"),
        (3, "2", TypeError, "argument factor"),
        (4, 0, TypeError, r"scale\(out, in, steps, factor\) got 5 arguments"),
    ],
)
def test_arguments_are_checked(position, wrong, error, message):
    arguments = [from_numpy(np.zeros(4, np.float32))] * 2 + [(0, 0), 1.0]
    arguments[position : position + 1] = [wrong]
    with pytest.raises(error, match=message):
        kernel(SCALE).launch(NumpyHost("emulator"), 1, 4, *arguments)


def test_a_compile_error_names_the_line_after_an_include():
    with pytest.raises(CompileError, match=r"own\.cu\(3\)"):
        kernel(SCALE.replace("* factor", "* typo")).launch(NumpyHost("emulator"), 1, 4, None, None, (0, 0), 1)
