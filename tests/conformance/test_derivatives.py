"""Every operator's gradients, under autograd and under `torch.func`."""

from dataclasses import replace

import pytest
import torch
from example_calls import (
    as_module,
    assert_close,
    assert_right,
    differentiable,
    hardware,
    of_any_order,
    of_known_size,
    through,
)
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint

import rtkernels
from rtkernels.runtime import emulator
from rtkernels.verify.calls import incoming_gradient
from rtkernels.verify.records import record_of
from rtkernels.verify.verifier import oracle


def of_leaves(call):
    """The call as a function of its differentiable tensors, and those tensors."""
    return as_module(call, call.differentiable), call.tensors(call.differentiable)


def by_the_reference(compute, call):
    with rtkernels.backend("reference"):
        return compute(*of_leaves(call.on("cpu").map(torch.Tensor.double)))


def holding_indices(model, inputs):
    def fractional_part_only(x, leaf):
        return torch.where(x == x.round(), x, leaf)  # a whole number is an index, and is held still

    return lambda *leaves: model(*map(fractional_part_only, inputs, leaves))


@differentiable
def test_gradcheck(device, case):
    model, inputs = of_leaves(replace(case, dtype=torch.float64).call().on(device))
    assert torch.autograd.gradcheck(
        holding_indices(model, inputs),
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
    return torch.autograd.grad(gradient, leaves, incoming_gradient(gradient), materialize_grads=True)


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
            assert words in str(error) and not record_of(call.function).any_order
        else:
            with rtkernels.backend("reference"):
                assert_close(found, derivative(model, inputs, position))


@hardware
@of_any_order
def test_gradgradcheck(device, case):
    model, inputs = of_leaves(replace(case, dtype=torch.float64).call().on(device))
    assert torch.autograd.gradgradcheck(
        holding_indices(model, inputs),
        [x.clone().requires_grad_() for x in inputs],
        fast_mode=True,
        check_fwd_over_rev=True,
        nondet_tol=1e-12 * (device == "cuda"),
    )


@of_any_order
@pytest.mark.parametrize("nesting", ["fwd rev", "fwd fwd", "rev fwd", "rev rev rev"])
def test_nested_transforms(case, nesting):
    """Along two directions through all the inputs. "fwd rev" is `torch.func.hessian`."""

    def derivative(model, inputs):
        first, second = ([incoming_gradient(x, seed) for x in inputs] for seed in (1, 2))

        def along(steps):
            moved = [x + steps[0] * a + steps[1] * b for x, a, b in zip(inputs, first, second, strict=True)]
            return model(*moved).sin().sum()

        for mode in nesting.split()[::-1]:
            along = getattr(torch.func, f"jac{mode}")(along)
        return along(inputs[0].new_zeros(2))

    call = replace(case, dtype=torch.float64).call()
    assert_close(derivative(*of_leaves(call)), by_the_reference(derivative, call))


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


def loss_of(model):
    return lambda *inputs: model(*inputs).square().sum()


def by_autograd(model, inputs):
    leaves = [x.detach().requires_grad_() for x in inputs]
    return torch.autograd.grad(loss_of(model)(*leaves), leaves)


def stacked(case, device):
    """Three calls that differ in their values, and their tensors along a new first axis."""
    calls = [replace(case, seed=seed).call().on(device) for seed in range(3)]
    return calls, [torch.stack(x) for x in zip(*(call.tensors() for call in calls), strict=True)]


@differentiable
def test_func_grad(device, case):
    call = case.call().on(device)
    model, inputs = of_leaves(call)
    found = torch.func.grad(loss_of(model), tuple(range(len(inputs))))(*inputs)
    assert_close(found, by_the_reference(by_autograd, call))


@differentiable
def test_jacrev(device, case):
    def sparse(model):
        return lambda *inputs: model(*inputs).flatten()[:: call.run().numel() // 3]

    call = case.call().on(device)
    model, inputs = of_leaves(call)
    assert_close(
        torch.func.jacrev(sparse(model), tuple(range(len(inputs))))(*inputs),
        by_the_reference(lambda f, x: torch.autograd.functional.jacobian(sparse(f), tuple(x)), call),
    )


def few_numbers(model, inputs):
    """The model as a function from two steps, along directions through all the inputs, to three outputs."""
    first, second = ([incoming_gradient(x, seed) for x in inputs] for seed in (1, 2))

    def along(steps):
        moved = [x + steps[0] * a + steps[1] * b for x, a, b in zip(inputs, first, second, strict=True)]
        found = model(*moved).sin().flatten()
        return torch.stack([found[start::3].sum() for start in range(3)])

    return along, inputs[0].new_zeros(2)


@differentiable
def test_vectorized_jacobian(case):
    call, jacobian = replace(case, dtype=torch.float64).call(), torch.autograd.functional.jacobian
    found = jacobian(*few_numbers(*of_leaves(call)), vectorize=True)
    assert_close(found, by_the_reference(lambda *x: jacobian(*few_numbers(*x)), call))


@of_any_order
@pytest.mark.parametrize("strategy", ["reverse-mode", "forward-mode"])
def test_vectorized_hessian(case, strategy):
    def hessian(model, inputs, **options):
        along, steps = few_numbers(model, inputs)
        return torch.autograd.functional.hessian(lambda x: along(x).sum(), steps, **options)

    call = replace(case, dtype=torch.float64).call()
    found = hessian(*of_leaves(call), vectorize=True, outer_jacobian_strategy=strategy)
    assert_close(found, by_the_reference(hessian, call))


@of_any_order
def test_vectorized_jacobian_in_forward_mode_and_differentiated(case):
    def twice(model, inputs, vectorize=False, strategy="reverse-mode"):
        (along, steps), jacobian = few_numbers(model, inputs), torch.autograd.functional.jacobian
        first = jacobian(along, steps, vectorize=vectorize, strategy=strategy)
        again = jacobian(lambda x: jacobian(along, x, True, vectorize=vectorize), steps, vectorize=vectorize)
        return first, again

    call = replace(case, dtype=torch.float64).call()
    assert_close(twice(*of_leaves(call), True, "forward-mode"), by_the_reference(twice, call))


@of_any_order
def test_autocast_leaves_derivatives_alone(case):
    def derivatives(model, inputs):
        directions = tuple(map(incoming_gradient, inputs))
        by_dual = [forward_mode(model, inputs, position) for position in range(len(inputs))]
        return torch.func.jvp(model, tuple(inputs), directions)[1], *by_dual

    call = replace(case, dtype=torch.float32).call()
    expected = derivatives(*of_leaves(call))
    with torch.autocast("cpu", torch.bfloat16):
        assert_close(derivatives(*of_leaves(call)), expected)


@of_known_size
def test_vmap_over_all_arguments_or_one(device, case):
    calls, batches = stacked(case, device)
    model, shared = as_module(calls[0]), calls[0].tensors()
    assert_close([*torch.vmap(model)(*batches)], [oracle(call)[0] for call in calls])
    for i, batch in enumerate(batches):

        def of_one(x, i=i):
            return model(*shared[:i], x, *shared[i + 1 :])

        assert_close([*torch.vmap(of_one, -1)(batch.movedim(0, -1))], [*map(of_one, batch)])


@differentiable
def test_per_sample_gradients(device, case):
    """The first tensor is shared, as a model's parameters are."""
    calls, (first, *batches) = stacked(case, device)
    model, everything = as_module(calls[0]), calls[0].tensors()
    wanted = tuple(i for i, x in enumerate(everything) if any(x is y for y in of_leaves(calls[0])[1]))
    gradients = torch.func.grad(loss_of(model), wanted)
    # The last argument is there for an operator that has no other tensor to map.
    mapped = torch.vmap(lambda *x: gradients(*x[:-1]), (None, *[0] * len(batches), 0))
    found = mapped(first[0], *batches, first)
    for sample, call in enumerate(calls):
        given = iter([first[0], *call.tensors()[1:]])
        expected = by_the_reference(by_autograd, call.map(lambda _, given=given: next(given), ints=True))
        assert_close([x[sample] for x in found], expected)
