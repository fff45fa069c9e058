"""Attention's extension calls on torch tensors are replayed, and write their gradients in place."""

from types import ModuleType
from unittest import mock

import pytest
import torch
from launches import launches

import rtkernels
from rtkernels import ext
from rtkernels.compat import _research
from rtkernels.ops import attention
from rtkernels.verify.verifier import misaligned

LEVELS = torch.tensor([[4, 5], [2, 3]]), torch.tensor([0, 20])


def random_call(device="cpu", dtype=torch.float32):
    """The five inputs and the incoming gradient, then the output and gradients in float64."""
    value, incoming = torch.rand(2, 26, 3, 8, dtype=dtype), torch.rand(2, 7, 24, dtype=dtype)
    samples = torch.rand(2, 7, 3, 2, 4, 2), torch.rand(2, 7, 3, 2, 4)
    leaves = [x.double().requires_grad_() for x in (value, *samples)]
    with rtkernels.backend("reference"):
        output = rtkernels.ms_deform_attn(leaves[0], LEVELS[0], *leaves[1:])
    truth = output.detach(), *torch.autograd.grad(output, leaves, incoming.double())
    return [x.to(device) for x in (value, *LEVELS, *samples, incoming)], truth


def destinations(call):
    return [torch.full_like(call[at], torch.nan) for at in (0, 3, 4)]


def assert_right(found, truth):
    for ours, theirs in zip(found, truth, strict=True):
        assert not ours.requires_grad
        torch.testing.assert_close(
            ours.cpu(), theirs.to(ours.dtype), rtol=2e-3 if ours.itemsize == 2 else 0, atol=1e-4
        )


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_only_the_first_two_calls_are_planned(monkeypatch, device, dtype):
    monkeypatch.setattr(attention, "_dense_inputs", planned := mock.Mock(wraps=attention._dense_inputs))
    _research.fill_extension(dino := ModuleType("extension"))
    for _ in range(4):
        call, truth = random_call(device, dtype)
        gradients = destinations(call)
        call[0].requires_grad_()
        ext.ms_deform_attn_backward(*call, *gradients, im2col_step=64)
        assert_right([dino.ms_deform_attn_forward(*call[:5], 64), *gradients], truth)
        assert_right(dino.ms_deform_attn_backward(*call, 64), truth[1:])
    assert planned.call_count == 3 * 2


@pytest.mark.parametrize(("dtype", "conversions"), [(torch.float32, []), (torch.float16, ["copy_"])])
def test_no_gradient_is_copied(dtype, conversions):
    call, _ = random_call(dtype=dtype)
    gradients = destinations(call)
    found = launches(lambda: ext.ms_deform_attn_backward(*call, *gradients))
    assert found == ["attention_backward", "zero_", *conversions]


def test_destinations_that_a_replay_must_not_write_straight_to(device):
    for kind in ["plain"] * 3 + ["inputs"] * 3 + ["misaligned"] * 3:
        call, truth = random_call(device)
        gradients = [call[at] for at in (0, 3, 4)] if kind == "inputs" else destinations(call)
        gradients = [*map(misaligned, gradients)] if kind == "misaligned" else gradients
        ext.ms_deform_attn_backward(*call, *gradients)
        assert_right(gradients, truth[1:])


def test_a_replay_still_refuses_other_level_starts_and_bad_destinations():
    call, _ = random_call()
    for _ in range(3):
        ext.ms_deform_attn_forward(*call[:5])
    with pytest.raises(ValueError, match="level_start_index"):
        ext.ms_deform_attn_forward(*call[:2], torch.tensor([6, 0]), *call[3:5])
    with pytest.raises(ValueError, match="grad_attn_weight has shape"):
        ext.ms_deform_attn_backward(*call, *destinations(call)[:2], torch.empty(3))
