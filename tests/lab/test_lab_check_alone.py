"""`check` with no reference, and the lines that it did not run."""

import pytest
import torch
from torch.nn import functional

from rtkernels import lab

SOURCE = """
#define I (blockIdx.x * blockDim.x + threadIdx.x)
template <class T> __global__ void wave(const T* x, T* y, int n) {
  if (I >= n) return;
  if (x[I] > 100)
    y[I] = atomicAdd((int*)y, 1);
  else
    y[I] = sin(x[I]);
  FAULT;
}
"""
SLOPE = """__global__ void slope(const float* x, const float* grad_y, float* grad_x, int n) {
  int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i >= n) return;
  float factor = 1;
  if (i == WRONG_AT) factor = 1.5f;
  grad_x[i] = factor * grad_y[i] * cos(x[i]);
}"""


def check_wave(fault="", wrong_at=-1, wrap=lambda function: function):
    slope = lab.Kernel(SLOPE, macros={"WRONG_AT": wrong_at})
    wave = lab.Kernel(SOURCE, macros={"FAULT": fault})
    function = wave.function(y=lambda x: x.shape, n=lambda x: x.numel(), backward=slope)
    return lab.check(wrap(function), inputs=lambda n: torch.randn(n))


def test_a_sound_kernel_passes_and_the_lines_that_never_ran_are_listed():
    report = check_wave()
    assert report, report
    assert report.lines_not_run == [("kernel.cu", 6, "y[I] = atomicAdd((int*)y, 1);")]
    assert "kernel.cu, line 6: y[I]" in repr(report) and "no reference" in repr(report)


@pytest.mark.parametrize("wrap", [lambda f: f, lambda f: lambda x: 2 * f(x)], ids=["alone", "in a function"])
@pytest.mark.parametrize(
    ("fault", "kind"), [("y[I] += 0 * x[I + 1]", "overrun"), ("y[0] = sin(x[I])", "race")]
)
def test_faults_and_races_are_found(fault, kind, wrap):
    assert check_wave(fault, wrap=wrap).failure.kind == kind


def test_a_fault_in_backward_is_found():
    failure = check_wave(wrong_at="(grad_x[0] = 0, -1)").failure
    assert failure.kind == "race" and "slope" in failure.message


def test_one_wrong_element_of_a_gradient_is_found_among_many():
    failure = check_wave(wrong_at=700).failure
    assert failure.kind == "wrong gradient"
    assert "the gradient of x is" in failure.message and "at [700]" in failure.message


def scaled(factor):
    class Double(torch.autograd.Function):
        forward = staticmethod(lambda ctx, a, b, c: 2 * c.square())
        backward = staticmethod(lambda ctx, grad: (None, None, factor * grad))

    return Double.apply


@pytest.mark.parametrize("reference", [None, lambda a, b, c: 2 * c.square()])
def test_an_autograd_functions_apply(reference):
    inputs = (1, 2, torch.ones(3))
    report = lab.check(scaled(4), reference, inputs)
    assert report and report.name == "Double", report
    assert "the gradient of argument 2 is" in lab.check(scaled(4.1), reference, inputs).failure.message


AWKWARD = {
    "kinks": lambda x: (x.relu(), x.abs().max()),
    "jumps": lambda x: x * x.floor(),
    "a long sum": lambda x: (x + 1000).square().sum(),
    "the edge of a domain": lambda x: (x.abs() + 1e-6).log(),
    "large and small": lambda x: (8 * x).exp().cumsum(0),
    "a bilinear read": lambda x: functional.grid_sample(
        torch.arange(2500.0).sin().view(1, 1, 50, 50), x.expand(2, -1).T[None, None] / 2, align_corners=False
    ),
    "a pole": lambda x: 1 / x,
    "near ties": lambda x: x.sort()[0],
    "cancellation": lambda x: (x + 10).square().mean() - (x + 10).mean().square(),
    "softmax": lambda x: (5 * x).softmax(0),
}


@pytest.mark.parametrize("name", AWKWARD)
def test_right_gradients_of_awkward_functions_pass(name):
    report = lab.check(AWKWARD[name], inputs=lambda n: torch.randn(max(n, 1)))
    assert report, report


def complex_square(slope):
    class Square(torch.autograd.Function):
        @staticmethod
        def forward(ctx, z):
            ctx.save_for_backward(z)
            return z * z

        @staticmethod
        def backward(ctx, incoming):
            return slope(*ctx.saved_tensors, incoming)

    return Square.apply


@pytest.mark.parametrize("reference", [None, torch.square])
@pytest.mark.parametrize("dtype", [torch.complex64, torch.complex128])
def test_gradients_of_complex_inputs(reference, dtype):
    def check(slope):
        return lab.check(complex_square(slope), reference, lambda n: (torch.randn(n, 2, dtype=dtype).T,))

    assert check(lambda z, incoming: 2 * z.conj() * incoming)
    assert check(lambda z, incoming: 2 * z * incoming).failure.kind == "wrong gradient"
    assert check(lambda z, incoming: 2 * z.conj() * incoming.real).failure.kind == "wrong gradient"


@pytest.mark.parametrize("reference", [None, torch.square])
@pytest.mark.parametrize(("slope", "is_right"), [("conj(z[i])", True), ("z[i]", False)])
def test_gradients_of_a_complex_kernel(reference, slope, is_right):
    source = f"""
    #include <cuda/std/complex>
    using C = cuda::std::complex<float>;
    __global__ void square(const C* z, C* y, int n) {{
        int i = blockIdx.x * blockDim.x + threadIdx.x;
        if (i < n) y[i] = z[i] * z[i];
    }}
    __global__ void back(const C* z, const C* grad_y, C* grad_z, int n) {{
        int i = blockIdx.x * blockDim.x + threadIdx.x;
        if (i < n) grad_z[i] = 2.0f * {slope} * grad_y[i];
    }}"""
    rules = {"y": lambda z: z.shape, "n": lambda z: z.size}
    square = lab.Kernel(source, "square").function(**rules, backward=lab.Kernel(source, "back"))
    z = torch.tensor([1 + 2j, -0.5j, 3 - 1j])
    report = lab.check(square, reference, (z,))
    assert report if is_right else report.failure.kind == "wrong gradient"
