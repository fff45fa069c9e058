"""A kernel's function in training code: autocast, rules in torch's words, and the launch of `backward`."""

import pytest
import torch

from rtkernels import lab

SOURCE = """
#define I (blockIdx.x * blockDim.x + threadIdx.x)
__global__ void copy(const float* x, float* y, int n) { if (I < n) y[I] = x[I]; }
__global__ void add(const scalar_t* a, const scalar_t* b, scalar_t* y, int n) {
  if (I < n) y[I] = a[I] + b[I];
}
__global__ void sums(const float* x, float* y, int rows, int columns) {
  if (I < rows) for (int j = 0; j < columns; ++j) y[I] += x[I * columns + j];
}
__global__ void by_element(const float* grad_y, float* grad_x, int rows, int columns) {
  if (I < rows * columns) grad_x[I] = grad_y[I / columns];
}
__global__ void by_row(const float* grad_y, float* grad_x, int rows, int columns) {
  if (I < rows) for (int j = 0; j < columns; ++j) grad_x[I * columns + j] += grad_y[I];
}
__global__ void one_block(const float* grad_y, float* grad_x, int rows, int columns) {
  for (int i = threadIdx.x; i < rows * columns; i += blockDim.x) atomicAdd(grad_x + i, grad_y[i / columns]);
}
__global__ void unguarded(const float* grad_y, float* grad_x, int columns) {
  grad_x[I] = grad_y[I / columns];
}
__global__ void take(const float* x, const int* at, float* y, int n) { if (I < n) y[I] = x[at[I]]; }
__global__ void put(const float* grad_y, const int* at, float* grad_x, int n) {
  if (I < n) grad_x[at[I]] = grad_y[I];
}
__global__ void both(const float* grad_y, float* grad_a, float* grad_b, int n) {
  if (I < n) grad_b[I] = grad_y[I], atomicAdd(grad_a, grad_y[I]);
}
__global__ void shift(const float* a, const float* b, float* y, int n) { if (I < n) y[I] = *a + b[I]; }
"""


def kernel(name):
    return lab.Kernel(SOURCE, name)


@pytest.mark.parametrize("compiled", [False, True])
def test_a_float_kernel_trains_under_autocast(compiled):
    copy = kernel("copy").function(y=lambda x: x.shape, n=lambda x: x.numel(), backward=lambda grad_y: grad_y)
    layer, x = torch.nn.Linear(2, 3), torch.ones(2)

    def model(x):
        return copy(layer(x))

    with torch.autocast("cpu", torch.bfloat16):
        y = (torch.compile(model, fullgraph=True, backend="aot_eager") if compiled else model)(x)
        assert y.dtype == torch.float32 and torch.equal(y, layer(x).float())
    y.sum().backward()
    assert layer.weight.grad.tolist() == [[1, 1]] * 3
    with pytest.raises(TypeError, match="expected an array of float32"):
        copy(x.bfloat16())


def test_autocast_widens_mixed_arrays_and_serves_a_plain_launch():
    add, x = kernel("add").function(y=lambda a: a.shape, n=lambda a: a.size), torch.ones(2).bfloat16()
    with torch.autocast("cpu", torch.bfloat16):
        assert [add(x, x).dtype, add(x, x.float()).dtype] == [torch.bfloat16, torch.float32]
        kernel("copy")(3 * x, y := torch.zeros_like(x), 2)
    assert y.tolist() == [3, 3]


@pytest.mark.parametrize("compiled", [False, True])
def test_rules_speak_torch(compiled):
    function = kernel("copy").function(
        y=lambda x: (x.size(-1), *x.size()[: x.dim() - 1]),
        n=lambda x: x.size * x.ndim - x.numel(),
    )
    if compiled:
        function = torch.compile(function, fullgraph=True, dynamic=True, backend="aot_eager")
    for shape in ((2, 3), (4, 5)):
        x = torch.randn(shape)
        with torch._dynamo.config.patch(error_on_recompile=True):
            assert torch.equal(function(x), x.view(shape[::-1]))
    with pytest.raises(AttributeError, match="a rule cannot ask for an array's stride"):
        kernel("copy").function(y=1, n=lambda x: x.stride(0))(x)


def gradient_of_sums(backward, **launch):
    rules = {"y": lambda x: x.size(0), "rows": lambda x: x.size(0), "columns": lambda x: x.size(1)}
    sums, x = kernel("sums").function(**rules, **launch, backward=kernel(backward)), torch.ones(3, 200)
    return torch.autograd.grad(sums(x.requires_grad_()), x, torch.arange(1.0, 4))[0]


@pytest.mark.parametrize(
    ("backward", "launch"),
    [
        ("by_element", {}),
        ("by_row", {}),
        ("one_block", {}),
        ("by_row", {"blocks": 1}),
        ("one_block", {"blocks": 1}),
    ],
)
def test_backward_reaches_a_gradient_that_is_larger_than_the_output(backward, launch):
    assert torch.equal(gradient_of_sums(backward, **launch), torch.arange(1.0, 4)[:, None].expand(3, 200))


@pytest.mark.parametrize(("backward", "launch"), [("by_element", {"blocks": 1}), ("unguarded", {})])
def test_a_launch_that_cannot_reach_it_is_an_error(backward, launch):
    with pytest.raises(ValueError, match="256 threads: too few to write the 600 elements of grad_x"):
        gradient_of_sums(backward, **launch)


def test_a_scatter_needs_no_more_threads():
    take = kernel("take").function(y=1, n=1, blocks=1, backward=kernel("put"))
    take(x := torch.ones(999, requires_grad=True), torch.tensor([900]).int()).backward()
    assert x.grad.nonzero().tolist() == [[900]]


def test_a_backward_function_reaches_its_larger_gradient_too():
    both = kernel("both").function(grad_a=1, grad_b=lambda n: n)
    shift = kernel("shift").function(y=lambda b: b.shape, n=lambda b: b.size, backward=both)
    a, b = torch.ones(1, requires_grad=True), torch.ones(999, requires_grad=True)
    shift(a, b).sum().backward()
    assert a.grad == b.grad.sum() == 999
