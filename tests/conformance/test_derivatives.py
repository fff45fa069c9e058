"""Every operator's gradients, under autograd and under `torch.func`."""

from dataclasses import replace

import pytest
import torch
from examples import as_module, assert_close, assert_right, differentiable, through
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint

import rtkernels
from rtkernels.runtime import emulator
from rtkernels.testing.calls import incoming_gradient


def of_leaves(call):
    """The call as a function of its differentiable tensors, and those tensors."""
    return as_module(call, call.differentiable), call.tensors(call.differentiable)


def by_the_reference(compute, call):
    with rtkernels.backend("reference"):
        return compute(*of_leaves(call.on("cpu").map(torch.Tensor.double)))


@differentiable
def test_gradcheck(device, case):
    def fractional_part_only(x, leaf):
        return torch.where(x == x.round(), x, leaf)  # a whole number is an index, and is held still

    model, inputs = of_leaves(replace(case, dtype=torch.float64).call().on(device))
    assert torch.autograd.gradcheck(
        lambda *leaves: model(*map(fractional_part_only, inputs, leaves)),
        [x.clone().requires_grad_() for x in inputs],
        fast_mode=True,
        nondet_tol=1e-12 * (device == "cuda"),
    )


@differentiable
def test_each_gradient_alone(device, case):
    call = case.call().on(device)
    for key in call.differentiable:
        assert_right(replace(call, differentiable=(key,)))


def second(model, inputs, position):
    leaves = [x.detach().requires_grad_() for x in inputs]
    gradient = torch.autograd.grad(model(*leaves).square().sum(), leaves, create_graph=True)[position]
    return torch.autograd.grad(gradient.sum(), leaves, materialize_grads=True)


def forward_mode(model, inputs, position):
    with forward_ad.dual_level():
        dual = forward_ad.make_dual(inputs[position], incoming_gradient(inputs[position]))
        return forward_ad.unpack_dual(model(*inputs[:position], dual, *inputs[position + 1 :])).tangent


@differentiable
@pytest.mark.parametrize(
    ("derivative", "words"), [(second, "second derivative"), (forward_mode, "forward-mode")]
)
def test_other_derivatives_are_right_or_refused(case, derivative, words):
    call = replace(case, dtype=torch.float64).call()
    model, inputs = of_leaves(call)
    for position in range(len(inputs)):
        try:
            found = derivative(model, inputs, position)
        except NotImplementedError as error:
            assert words in str(error)
        else:
            with rtkernels.backend("reference"):
                assert_close(found, derivative(model, inputs, position))


@differentiable
def test_backward_uses_the_backend_of_its_forward(case):
    call = case.call().tracked()
    on_cpu = call.run().sum()
    with rtkernels.backend("emulator"):
        with emulator.dry_run() as launches:
            on_cpu.backward()
        assert not launches
        emulated = call.run().sum()
    with emulator.dry_run() as launches:
        emulated.backward()
    assert launches


@differentiable
def test_checkpointing(device, case):
    call = case.call().on(device)
    assert_right(call, through(lambda *x: checkpoint(as_module(call), *x, use_reentrant=False), call))
