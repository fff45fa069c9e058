"""A checkpoint recomputes with the backend or sampler of its forward pass, wherever backward runs."""

import itertools
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from functools import partial

import pytest
import torch
from commands import execute_python
from oracle import assert_close, attend, attention_inputs
from torch.autograd.graph import saved_tensors_hooks
from torch.distributed import _composable
from torch.utils.checkpoint import checkpoint

import rtkernels
from rtkernels import lab

WIDE = lab.Sampler(lambda d: 1 - abs(d) / 2, radius=2)


class Recomputed(torch.autograd.Function):
    """A checkpoint that shares nothing with torch's, in the style whose forward sees no context."""

    @staticmethod
    def forward(function, *inputs):
        return function(*inputs)

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.function = inputs[0]
        ctx.save_for_backward(*inputs[1:])

    @staticmethod
    def backward(ctx, gradient):
        leaves = [x.detach().requires_grad_() for x in ctx.saved_tensors]
        with torch.enable_grad():
            ctx.function(*leaves).backward(gradient)
        return None, *[x.grad for x in leaves]


def by_own_hooks(function, *inputs):
    places, saved = itertools.count(), []

    def unpack(place):
        if not saved:
            with torch.enable_grad(), saved_tensors_hooks(lambda x: saved.append(x.detach()), lambda _: None):
                function(*inputs)
        return saved[place]

    with saved_tensors_hooks(lambda _: next(places), unpack):
        return function(*inputs)


def composable(function, *inputs):
    module = torch.nn.Module()
    module.forward = function
    return _composable.checkpoint(module)(*inputs)


CHECKPOINTS = {
    "torch's": partial(checkpoint, use_reentrant=False),
    "reentrant": partial(checkpoint, use_reentrant=True),
    "composable": composable,
    "own Function": Recomputed.apply,
    "own hooks": by_own_hooks,
}
kinds = pytest.mark.parametrize("saved", CHECKPOINTS.values(), ids=CHECKPOINTS)


def gradients(function, forward_block=None, backward_block=None, thread=False):
    torch.manual_seed(0)
    inputs = [x.requires_grad_() for x in attention_inputs()]
    with forward_block or nullcontext():
        loss = function(*inputs).sum()
    with backward_block or nullcontext(), ThreadPoolExecutor(1) as other:
        other.submit(loss.backward).result() if thread else loss.backward()
    return [x.grad for x in inputs]


def layer(*inputs):
    return attend(*inputs).sin()


@kinds
@pytest.mark.parametrize("block", [WIDE, rtkernels.backend("reference")], ids=["sampler", "reference"])
@pytest.mark.parametrize("backward", ["outside", "inside", "on another thread"])
def test_a_block_around_the_checkpoint(saved, block, backward):
    saving = partial(saved, layer)
    found = gradients(saving, block, None if backward == "outside" else block, "thread" in backward)
    assert_close(found, gradients(layer, block))


@kinds
def test_a_block_around_backward_alone_changes_nothing(saved):
    assert_close(gradients(partial(saved, layer), None, WIDE), gradients(layer))


@kinds
def test_a_block_between_two_checkpoints_covers_only_what_is_inside_it(saved):
    def network(run, *inputs):
        before = layer(*inputs)
        with WIDE:
            inside = run(layer, *inputs)
        return before * inside * layer(*inputs)

    expected = gradients(partial(network, lambda function, *x: function(*x)))
    assert_close(gradients(partial(saved, partial(network, saved))), expected)


@kinds
def test_a_compiled_function_inside_a_checkpoint(saved):
    saving = partial(saved, torch.compile(layer, backend="aot_eager"))
    assert_close(gradients(saving, WIDE), gradients(layer, WIDE))
    assert_close(gradients(saving, None, WIDE), gradients(layer))


def test_blocks_inside_a_compiled_function():
    def network(*inputs):
        with rtkernels.backend("auto"), WIDE:
            return layer(*inputs)

    compiled = torch.compile(network, fullgraph=True, backend="aot_eager")
    assert_close(gradients(compiled), gradients(layer, WIDE))


def test_a_backward_may_open_a_block_of_its_own():
    class Surrogate(Recomputed):
        @staticmethod
        def backward(ctx, gradient):
            with WIDE:
                return Recomputed.backward(ctx, gradient)

    assert_close(gradients(partial(Surrogate.apply, layer)), gradients(layer, WIDE))


def test_the_first_block_of_a_process_covers_a_checkpoint():
    execute_python("""
        import torch, rtkernels
        from torch.utils.checkpoint import checkpoint
        from rtkernels.runtime import route
        seen, x = [], torch.ones(1, requires_grad=True)
        with rtkernels.backend("reference"):
            y = checkpoint(lambda x: seen.append(route.current.route) or x.sin(), x, use_reentrant=False)
        y.backward()
        assert seen == ["reference"] * 2
    """)
