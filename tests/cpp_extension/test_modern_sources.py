"""Registered operators, autograd, CUDA's runtime, CUB and Thrust."""

import random

import pytest
import torch

DTYPES = [torch.float16, torch.bfloat16, torch.float64, torch.int8, torch.int64]


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_registered_operator_with_atomics(modern, place, dtype):
    bins, weights = torch.randint(4, (40,), device=place), torch.randint(-2, 3, (40,), device=place)
    expected = torch.zeros(4, dtype=torch.long, device=place).index_add(0, bins, 2 * weights)
    assert torch.equal(torch.ops.fixture.histogram(bins, weights.to(dtype)), expected.to(dtype))


def test_an_autograd_function_in_cpp(modern, place):
    bins, weights = torch.randint(4, (9,), device=place), torch.randn(9, dtype=torch.double, device=place)
    inputs = bins, weights.requires_grad_()
    assert torch.autograd.gradcheck(torch.ops.fixture.differentiable, inputs, nondet_tol=1e-12)


def test_memory_symbols_and_launches_by_address(modern, place):
    x = torch.randn(100, device=place)
    (_, before), (y, after) = (modern.reversed_polynomial(x, given) for given in ([0, 0, 0], [1, 2, 3]))
    x[-1] = 0
    torch.testing.assert_close(y, (1 + 2 * x + 3 * x * x).flip(0))
    assert after == before + 1


def test_a_launch_that_no_gpu_takes(modern):
    with pytest.raises(RuntimeError, match=r"count_kernel: invalid configuration.*\[2000, 1, 1\]"):
        modern.too_wide()


@pytest.mark.parametrize("count", [1, 1500])
def test_cub(algorithms, place, count):
    x, keys = torch.randn(count, device=place), torch.randint(-99, 99, (count,), device=place).int()
    order = (keys >> 1 & 7).argsort(stable=True)
    sums = (keys.cumsum(0) - keys).int()
    expected = [sums, x.cummax(0)[0], x.min(), keys[order], x[order], x.sort(descending=True)[0]]
    torch.testing.assert_close(algorithms.with_cub(x, keys), expected, atol=0, rtol=0)


def test_thrust(algorithms):
    chance = random.Random(0)
    keys = [chance.randint(-20, 20) for _ in range(300)]
    order, unique = sorted(range(300), key=lambda i: abs(keys[i])), sorted({*map(abs, keys)})
    totals = [sum(i for i in order if abs(keys[i]) == key) for key in unique]
    assert algorithms.with_thrust(keys) == (keys.index(max(keys)), order, unique, totals, unique[1])
