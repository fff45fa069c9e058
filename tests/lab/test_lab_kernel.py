import signal
import threading

import numpy as np
import pytest
import torch

import rtkernels
from rtkernels import lab
from rtkernels.runtime import emulator

CUBE = """
// __global__ void commented_out() {}
__global__ void cube(const scalar_t* x, float scale, scalar_t* y, int n) {
  int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i < n) y[i] = scale * float(x[i]) * float(x[i]) * float(x[i]);
}
extern "C" __global__ void __launch_bounds__(256) slope(
    const scalar_t* grad_y, const scalar_t* x, float scale, scalar_t* grad_x, int n) {
  int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i < n) grad_x[i] = 3 * scale * float(x[i]) * float(x[i]) * float(grad_y[i]);
}
"""
RULES = {"y": lambda x: x.shape, "n": lambda x: x.size}
ROW_SUMS = """
__global__ void row_sums(const float* x, float* sums, int columns) {
  extern __shared__ float partial[];
  partial[threadIdx.x] = 0;
  for (int i = threadIdx.x; i < columns; i += blockDim.x) partial[threadIdx.x] += x[blockIdx.x * columns + i];
  BARRIER;
  if (threadIdx.x == 0) for (int i = 0; i < blockDim.x; ++i) sums[blockIdx.x] += partial[i];
}
"""


@pytest.fixture(scope="module")
def cube():
    return lab.Kernel(CUBE, "cube")


@pytest.fixture(scope="module")
def trainable(cube):
    return cube.function(**RULES, backward=lab.Kernel(CUBE, "slope"))


@pytest.mark.parametrize("library", [np.asarray, torch.from_numpy])
def test_a_launch_writes_in_place_through_any_strides(cube, library):
    x, y = np.arange(600, dtype=np.float32).reshape(2, 300) / 100, np.zeros((300, 4), np.float32)
    cube(library(x), 2, library(y[:, ::2].T), x.size)
    np.testing.assert_allclose(y[:, ::2].T, 2 * x**3, rtol=1e-6)
    assert not y[:, 1::2].any()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((np.ones(3, "f"), 1.0, np.ones(3, "f")), r"cube\(x, scale, y, n\) got 3"),
        ((np.ones(3, "f"), 1.0, np.ones(3, "d"), 3), "argument y: .*float64.* expected an array of float32"),
        ((np.ones(3, "f"), 1.0, torch.ones(3), 3), "argument y: got a Tensor"),
        (([1.0], 1.0, np.ones(3, "f"), 3), "argument x: got a list"),
        ((np.ones(3, "f"), "1", np.ones(3, "f"), 3), "argument scale"),
        ((np.ones(3, "f"), 1.0, np.ones(3, "f"), 2.5), "argument n"),
        ((np.ones(3, "f"), 1.0, np.ones(3, "f"), 2**31), "does not fit in int32"),
        ((np.ones(3, "f"), 1.0, np.broadcast_to(np.ones(1, "f"), 3), 3), "read-only"),
        ((torch.ones(3), 1.0, torch.ones(3, requires_grad=True), 3), "unseen by autograd"),
    ],
)
def test_arguments_are_checked_against_the_signature(cube, arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        cube(*arguments)


def test_a_function_returns_the_callers_kind_of_array_and_has_gradients(trainable):
    assert trainable(np.array([2.0], np.float32), scale=0.5).tolist() == [4.0]
    x = torch.tensor([[1.0, -2.0]], requires_grad=True)
    (gradient,) = torch.autograd.grad(trainable(x, 2.0).relu_().sum(), x, create_graph=True)
    assert gradient.tolist() == [[6.0, 0.0]]
    with pytest.raises(NotImplementedError, match="slope has no backward"):
        gradient.sum().backward()


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_numbers_and_arithmetic_follow_a_half_type(dtype):
    axpy = lab.Kernel("__global__ void axpy(scalar_t a, const scalar_t x[], scalar_t* y) { *y += a * *x; }")
    y = torch.ones(1, dtype=dtype)
    axpy(1.5, 3 * y, y, threads=1)
    assert y.item() == 5.5


def test_shared_memory_goes_up_to_what_the_largest_gpu_has():
    code = """extern __shared__ int big[];
    __global__ void k(int* y, int n) { big[n] = n; __syncthreads(); *y = big[n]; }"""
    kernel, y, most = lab.Kernel(code), np.zeros(1, np.int32), 227 << 10
    kernel(y, most // 4 - 1, threads=1, shared_bytes=most)
    assert y[0] == most // 4 - 1
    with pytest.raises(ValueError, match=f"the limit is {most}"):
        kernel(y, 0, threads=1, shared_bytes=most + 1)


def test_backward_may_be_python_or_missing(cube):
    x = torch.tensor([2.0], requires_grad=True)
    cube.function(**RULES, backward=lambda grad_y, y, x: 3 * grad_y * y / x)(x, 1.0).backward()
    assert x.grad.item() == 12
    with pytest.raises(NotImplementedError, match="cube has no backward"):
        cube.function(**RULES)(x, 1.0).backward()


@pytest.mark.parametrize(
    ("rules", "message"),
    [
        ({}, "writes y"),
        ({**RULES, "m": 1}, "asks for 'm'"),
        ({"y": lambda z: z.shape}, "asks for 'z'"),
        ({**RULES, "backward": lambda grad_z: grad_z}, "asks for 'grad_z'"),
    ],
)
def test_a_rule_that_cannot_work_is_refused_at_once(cube, rules, message):
    with pytest.raises(TypeError, match=message):
        cube.function(**rules)


def test_check_passes_a_sound_function_in_every_dtype(trainable):
    report = lab.check(trainable, lambda x, scale: scale * x**3, lambda n: (torch.randn(n), 0.5))
    assert report, report
    assert "other dtypes 2 of 2 pass" in " ".join(repr(report).split())
    wrong = lab.check(trainable, lambda x, scale: scale * x**2 * x.detach(), lambda n: (torch.randn(n), 0.5))
    assert wrong.failure.kind == "wrong gradient"


@pytest.mark.parametrize(("barrier", "kind"), [("__syncthreads()", None), ("", "race")])
def test_dynamic_shared_memory_needs_its_barrier(barrier, kind):
    row_sums = lab.Kernel(ROW_SUMS, macros={"BARRIER": barrier}).function(
        sums=lambda x: x.shape[0],
        columns=lambda x: x.shape[1],
        blocks=lambda x: x.shape[0],
        threads=64,
        shared_bytes=256,
    )
    report = lab.check(row_sums, lambda x: x.sum(1), lambda n: torch.randn(3, n))
    assert getattr(report.failure, "kind", None) == kind


def test_check_shrinks_the_size_of_a_failing_case():
    short = lab.Kernel(CUBE, "cube").function(**RULES, blocks=1, threads=100)
    failure = lab.check(short, lambda x, scale: x**3, lambda n: (torch.rand(n) + 1, 1)).failure
    assert failure.inputs.args[0].shape == (101,)


FAULTS = """
__device__ int deep(int n) { volatile int pad[9]; pad[0] = n; return n ? deep(n + 1) + pad[0] : 0; }
__global__ void faulty(int* out, int which) {
  if (which == 1) *out = deep(1);
  if (which == 2) while (which) __syncthreads();
  if (which == 3) assert(which < 3);
  if (which == 4) memset(out, 0, 1000 * which);
  if (which == 5) ((void (*)())(long long)which)();
  *out = 7;
}
"""


@pytest.fixture(scope="module")
def faulty():
    return lab.Kernel(FAULTS)


@pytest.mark.parametrize(
    ("which", "message"),
    [
        (1, "stack overflow"),
        (2, "endless loop"),
        (3, "which < 3"),
        (4, "out-of-bounds write"),
        (5, "crashed"),
    ],
)
def test_the_process_outlives_a_faulty_kernel(faulty, which, message):
    out = np.zeros(1, np.int32)
    for backend in ["emulator"] + ["auto"] * (message != "endless loop"):
        with (
            rtkernels.backend(backend),
            emulator.settings(patience=10_000),
            pytest.raises(lab.KernelFault, match=message),
        ):
            faulty(out, which, threads=1)
    faulty(out, 0, threads=1)
    assert out[0] == 7


def test_an_interrupt_stops_a_launch(faulty):
    out = np.zeros(1, np.int32)
    faulty(out, 0, threads=1)
    outer = signal.signal(signal.SIGINT, signal.default_int_handler)
    interrupt = threading.Timer(0.3, signal.raise_signal, [signal.SIGINT])
    try:
        with pytest.raises(KeyboardInterrupt):
            interrupt.start()
            faulty(out, 2, threads=1)
    finally:
        interrupt.join()
        signal.signal(signal.SIGINT, outer)


@pytest.mark.gpu
def test_a_function_runs_on_torchs_and_cupys_gpu_arrays(trainable):
    import cupy

    x = torch.tensor([1.0, 2.0], device="cuda", requires_grad=True)
    trainable(x, 1.0).sum().backward()
    assert x.grad.tolist() == [3.0, 12.0]
    assert trainable(cupy.from_dlpack(x.detach()), 1.0).get().tolist() == [1.0, 8.0]
