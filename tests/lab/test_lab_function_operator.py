"""`Kernel.function` is an operator like the built-in ones."""

import io
import pickle

import numpy as np
import pytest
import torch

from rtkernels import lab

SOURCE = """
#define EACH for (int i = blockIdx.x * blockDim.x + threadIdx.x; i < n; i += gridDim.x * blockDim.x)
__global__ void grow(const scalar_t* x, const scalar_t* shift, float rate, scalar_t* y, int* positive,
                     int n) {
  EACH y[i] = exp(rate * (x[i] + (shift ? *shift : 0))), positive[i] = x[i] > 0;
}
__global__ void slope(const scalar_t* grad_y, const scalar_t* y, float rate, scalar_t* grad_x, int n) {
  EACH grad_x[i] = rate * y[i] * grad_y[i];
}
"""


def like_x(x):
    return x.shape


def size(x):
    return x.size


def by_python(grad_y, y, rate):
    return rate * y * grad_y, (rate * y * grad_y).sum()[None]


RULES = {"y": like_x, "positive": like_x, "n": size, "threads": 32}


@pytest.fixture(scope="module")
def kernel():
    return lab.Kernel(SOURCE, "grow")


@pytest.fixture(scope="module")
def functions(kernel):
    slope = lab.Kernel(SOURCE, "slope")
    backwards = {"python": by_python, "kernel": slope, "function": slope.function(grad_x=lambda y: y.shape)}
    return {name: kernel.function(**RULES, backward=backward) for name, backward in backwards.items()}


@pytest.fixture(params=["python", "kernel", "function"])
def grow(request, functions):
    return functions[request.param]


def test_it_compiles_whole_and_once_for_all_sizes(grow):
    def loss(x):
        y, positive = grow(x, None, rate=0.5)
        return (y * positive).sum()

    torch.compiler.reset()
    compiled = torch.compile(loss, fullgraph=True, dynamic=True, backend="aot_eager")
    for shape in ((3, 5), (7, 40)):
        x = torch.randn(shape, requires_grad=True)
        with torch._dynamo.config.patch(error_on_recompile=True):
            compiled(x).backward()
        torch.testing.assert_close(x.grad, 0.5 * (0.5 * x).exp() * (x > 0))


def test_torch_func_differentiates_and_maps_it(grow):
    x, shift = torch.randn(4, 3), torch.tensor([0.25])
    expected = (2 * (x + shift)).exp()
    y, positive = torch.vmap(grow, (1, None, None), 1)(x, shift, 2)
    torch.testing.assert_close((y, positive), (expected, (x > 0).int()))
    gradient = torch.func.grad(lambda x: grow(x, shift, 2)[0].sum())
    torch.testing.assert_close([gradient(x), torch.vmap(gradient)(x)], [2 * expected] * 2)
    jacobian = torch.func.jacrev(lambda x: grow(x, shift, 2)[0])(x[0])
    torch.testing.assert_close(jacobian, (2 * expected[0]).diag())


def test_a_python_backward_has_its_own_derivative(functions):
    x, shift = (torch.randn(n, dtype=torch.float64, requires_grad=True) for n in (3, 1))
    assert torch.autograd.gradgradcheck(lambda *inputs: functions["python"](*inputs, 0.5)[0], (x, shift))


def test_forward_mode_is_refused(grow):
    with pytest.raises(NotImplementedError, match="no forward-mode derivative"):
        torch.func.jvp(lambda x: grow(x, None, 2)[0], (torch.ones(3),), (torch.ones(3),))


def test_a_missing_gradient_is_an_error_only_when_backward_runs(kernel, functions):
    x, shift = torch.zeros(3, requires_grad=True), torch.ones(1, requires_grad=True)
    with pytest.raises(NotImplementedError, match="gives no grad_shift"):
        functions["kernel"](x, shift, 1)[0].sum().backward()
    y, _ = torch.compile(kernel.function(**RULES), fullgraph=True, backend="aot_eager")(x, None, 1)
    assert y.tolist() == [1, 1, 1]
    with pytest.raises(NotImplementedError, match="grow has no backward"):
        y.sum().backward()


def test_a_rule_may_need_real_integers(kernel):
    def count(x):
        return 1 << x.size.bit_length() - 1

    first = torch.compile(
        kernel.function(**RULES | {"n": count}), fullgraph=True, dynamic=True, backend="eager"
    )
    assert [first(torch.zeros(n), None, 1)[0].sum().item() for n in (5, 9)] == [4, 8]


def test_only_what_backward_names_is_kept(functions):
    x = torch.zeros(3, requires_grad=True)
    changed = x.clone()
    y, _ = functions["kernel"](changed, None, 2)
    changed += 1
    assert torch.autograd.grad(y.sum(), x, retain_graph=True)[0].tolist() == [2, 2, 2]
    with pytest.raises(RuntimeError, match="modified by an inplace"):
        y.add_(1).sum().backward()


def test_numbers_come_from_any_library(functions):
    grow, x = functions["kernel"], torch.ones(1)
    for rate in (np.float32(2), torch.tensor([2.0]), np.array(2)):
        torch.testing.assert_close(grow(x, None, rate)[0], (2 * x).exp())
    with pytest.raises(TypeError, match="argument rate: a number has no gradient"):
        grow(x, None, torch.ones((), requires_grad=True))
    with pytest.raises(TypeError, match="argument shift is a ndarray"):
        grow(x, np.ones(1, "f"), 1)


def test_it_pickles_after_it_has_run_and_exports(functions):
    class Model(torch.nn.Module):
        def forward(self, x):
            return again(x, None, 2)[0]

    functions["kernel"](torch.ones(2), None, 1)
    again, x = pickle.loads(pickle.dumps(functions["kernel"])), torch.randn(2, requires_grad=True)
    torch.export.save(torch.export.export(Model(), (torch.ones(2),)), file := io.BytesIO())
    torch.export.load(file).module()(x).sum().backward()
    torch.testing.assert_close(x.grad, 2 * (2 * x).exp())
