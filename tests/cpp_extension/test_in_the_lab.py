"""`lab.check` on an extension's functions, and host functions in `%%cuda` cells."""

from types import SimpleNamespace

import torch

from rtkernels import lab
from rtkernels.lab._magic import _Magic


def test_check_compares_what_a_function_writes(old):
    inputs = torch.randn(70), torch.empty(70).zero_(), 3.0
    assert lab.check(old.scale, lambda x, y, factor: y.copy_(x * factor) is None, inputs)
    assert lab.check(old.scale, lambda x, y, factor: y.copy_(x) is None, inputs).failure.kind == "wrong value"


def test_check_finds_a_race_and_a_read_that_a_plain_call_forgives(old):
    assert lab.check(old.racy_reverse, inputs=(torch.randn(64),)).failure.kind == "race"
    failure = lab.check(old.overrun, inputs=(torch.ones(4), 4, 0)).failure
    assert failure.kind == "overrun" and "old_kernels.cu:29" in failure.message


def test_check_looks_inside_a_python_function_too(old):
    assert lab.check(lambda x: old.racy_reverse(x) + x, inputs=(torch.randn(64),)).failure.kind == "race"


CELL = """
__global__ void shift(const float* x, float* y, int n) {
  if (threadIdx.x < n) y[threadIdx.x] = x[threadIdx.x] + offset();
}
torch::Tensor shifted(torch::Tensor x) {
  auto y = torch::empty_like(x);
  shift<<<1, WIDTH>>>(x.data_ptr<float>(), y.data_ptr<float>(), x.numel());
  return y;
}"""


def test_a_cell_defines_its_host_functions_and_they_follow_their_helpers():
    names = {}
    magic = _Magic(SimpleNamespace(push=names.update, user_ns=names, execution_count=1))
    magic.cuda("", "__device__ float offset() { return 1; }")
    magic.cuda("WIDTH=32", CELL)
    assert names["shifted"](torch.zeros(3)).tolist() == [1, 1, 1] and isinstance(names["shift"], lab.Kernel)
    magic.cuda("", "__device__ float offset() { return 2; }")
    assert names["shifted"](torch.zeros(3)).tolist() == [2, 2, 2]
