"""What is particular to second and forward-mode derivatives. tests/conformance checks their values."""

import pytest
import sympy
import torch
from oracle import assert_close, attend, attention_inputs, pool, roi_inputs
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint

import rtkernels
from rtkernels import lab
from rtkernels.torch import replay, shortcut


def penalty(function, inputs):
    leaves = [x.detach().requires_grad_() for x in inputs]
    gradients = torch.autograd.grad(function(*leaves).square().sum(), leaves, create_graph=True)
    return torch.autograd.grad(sum(x.square().sum() for x in gradients), leaves)


def by_the_reference(function, inputs):
    with rtkernels.backend("reference"):
        return penalty(function, [x.cpu().double() for x in inputs])


def test_a_gradient_penalty_under_checkpointing(device):
    inputs = attention_inputs(device)
    found = penalty(lambda *x: checkpoint(attend, *x, use_reentrant=False), inputs)
    assert_close([x.cpu() for x in found], by_the_reference(attend, inputs))


def test_a_gradient_penalty_through_the_dispatcher(monkeypatch):
    monkeypatch.setattr(shortcut, "ENABLED", False)
    for function, inputs in ((attend, attention_inputs()), (pool, roi_inputs())):
        assert_close(penalty(function, inputs), by_the_reference(function, inputs))


def test_one_tensor_in_two_places():
    def function(value, locations):
        return attend(value, locations, locations[..., 0])

    inputs = attention_inputs()[:2]
    assert_close(penalty(function, inputs), by_the_reference(function, inputs))


def test_first_derivatives_keep_their_own_kernels(monkeypatch):
    calls, run, leaves = [], replay.run, [x.requires_grad_() for x in attention_inputs()]
    monkeypatch.setattr(replay, "run", lambda *x: calls.append(x[0].name) or run(*x))
    torch.autograd.grad(attend(*leaves).sum(), leaves, create_graph=True)
    assert calls == ["ms_deform_attn", "ms_deform_attn_backward"]


def test_forward_mode_through_a_backward_pass_whose_result_is_a_view(device):
    features, rois = roi_inputs(device)
    result = pool(features.requires_grad_(), rois)
    tangent = torch.randn_like(result)
    with forward_ad.dual_level():
        incoming = forward_ad.make_dual(torch.ones_like(result), tangent)
        found = forward_ad.unpack_dual(torch.autograd.grad(result, features, incoming, retain_graph=True)[0])
        assert_close([found.tangent], torch.autograd.grad(result, features, tangent))


def test_a_huge_box_has_second_derivatives_by_the_features_and_a_limit_by_the_boxes():
    features, rois = roi_inputs()
    rois[0, 3:5] = 1e5

    def by_features(x):
        return rtkernels.roi_align_rotated(x, rois, 2)

    assert_close(penalty(by_features, [features]), by_the_reference(by_features, [features]))
    with pytest.raises(ValueError, match=r"by the boxes is .* the limit is"):
        penalty(pool, [features, rois])


def test_what_only_selects_passes_tangents_on():
    boxes, scores = torch.tensor([[0.0, 0, 2, 2, 0], [9, 9, 2, 2, 0]]), torch.tensor([0.1, 0.9])
    _, found = torch.func.jvp(lambda x: rtkernels.nms_rotated(x, scores, 0.5)[0], (boxes,), (boxes,))
    assert torch.equal(found[:, :5], boxes.flip(0)) and not found[:, 5].any()


def test_under_a_sampler_they_are_refused():
    value, *others = inputs = attention_inputs()
    with lab.Sampler(lambda d: sympy.Max(0, 1 - d), 1):
        with pytest.raises(NotImplementedError, match="under a Sampler or Variant"):
            penalty(attend, inputs)
        with pytest.raises(NotImplementedError, match="under a Sampler or Variant"):
            torch.func.jvp(lambda x: attend(x, *others), (value,), (value,))


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_forward_mode_needs_no_autograd_around_it(mode):
    def tangent(*inputs):
        return torch.func.jvp(attend, inputs, tuple(x.flip(0) for x in inputs))[1]

    inputs = attention_inputs()
    with mode():
        found = tangent(*inputs)
    with rtkernels.backend("reference"):
        assert_close([found], [tangent(*[x.double() for x in inputs])])


def test_a_half_value_has_a_half_tangent():
    value, locations, weights = attention_inputs()
    value, direction = value.bfloat16(), torch.randn_like(locations)
    _, found = torch.func.jvp(lambda x: attend(value, x, weights), (locations,), (direction,))
    with rtkernels.backend("reference"):
        _, expected = torch.func.jvp(lambda x: attend(value.float(), x, weights), (locations,), (direction,))
    assert found.dtype == torch.bfloat16
    assert_close([found], [expected])
