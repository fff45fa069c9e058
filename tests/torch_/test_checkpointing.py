"""A checkpoint recomputes with the backend or sampler of its forward pass, wherever backward runs."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from functools import partial

import pytest
import torch
from oracle import assert_close, attend, attention_inputs
from torch.utils.checkpoint import checkpoint

import rtkernels
from rtkernels import lab
from rtkernels.torch import private

WIDE = lab.Sampler(lambda d: 1 - abs(d) / 2, radius=2)
kinds = pytest.mark.parametrize("reentrant", [False, True])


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
def test_a_block_around_the_checkpoint(reentrant, block, backward):
    saving = partial(checkpoint, layer, use_reentrant=reentrant)
    found = gradients(saving, block, None if backward == "outside" else block, "thread" in backward)
    assert_close(found, gradients(layer, block))


@kinds
def test_a_block_around_backward_alone_changes_nothing(reentrant):
    assert_close(gradients(partial(checkpoint, layer, use_reentrant=reentrant), None, WIDE), gradients(layer))


@kinds
def test_a_block_between_two_checkpoints_covers_only_what_is_inside_it(reentrant):
    def network(run, *inputs):
        before = layer(*inputs)
        with WIDE:
            inside = run(layer, *inputs)
        return before * inside * layer(*inputs)

    saving = partial(checkpoint, use_reentrant=reentrant)
    expected = gradients(partial(network, lambda function, *x: function(*x)))
    assert_close(gradients(partial(saving, partial(network, saving))), expected)


def test_a_checkpoint_that_cannot_be_reached_names_the_block(monkeypatch):
    monkeypatch.setattr(private, "checkpoints_around", lambda _: [(None, "recompute_fn", False)])
    with pytest.raises(RuntimeError, match="`with` block around it"):
        gradients(partial(checkpoint, layer, use_reentrant=False), WIDE)
