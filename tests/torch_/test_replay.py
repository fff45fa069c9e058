"""A call that repeats an earlier one's layout skips the planning, and must not inherit anything else."""

import weakref
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest
import torch
from oracle import (
    LEVELS,
    assert_close,
    assert_matches_reference,
    attend,
    attend_fused,
    attention_inputs,
    expected_from,
    fused_inputs,
    pool,
    roi_inputs,
    with_gradients,
)
from torch.utils.checkpoint import checkpoint

import rtkernels
from rtkernels.torch import autograd, backward_calls, private, replay, shortcut


def strided(inputs):
    return [x.transpose(0, 1).contiguous().transpose(0, 1) for x in inputs]


def halved(inputs):
    return [inputs[0].bfloat16(), *inputs[1:]]


def boxes(device):
    return [torch.rand(9, 5, device=device) + torch.tensor([0, 0, 1, 1, 0], device=device) for _ in range(2)]


CALLS = {
    "attention": (attend, attention_inputs),
    "encoder": (attend, partial(attention_inputs, queries=75)),
    "strided": (attend, lambda device: strided(attention_inputs(device))),
    "fused bfloat16": (attend_fused, lambda device: halved(fused_inputs(device))),
    "roi": (pool, roi_inputs),
    "roi channels-last": (pool, partial(roi_inputs, channels_last=True)),
    "roi sorted": (pool, partial(roi_inputs, boxes=40)),
    "iou": (partial(rtkernels.box_iou_rotated, aligned=True), boxes),
}


@pytest.mark.parametrize(("function", "make"), CALLS.values(), ids=CALLS)
def test_fresh_inputs_of_the_same_layout(device, function, make):
    first, second = make(device), make(device)
    with_gradients(function, first)
    assert_matches_reference(function, first)  # recorded
    known = len(replay._replays)
    for tensor in first:
        tensor.fill_(torch.nan)
    assert_matches_reference(function, second)
    assert len(replay._replays) == known
    assert known > 0 or (device == "cpu" and make is boxes)  # The CPU replays no overlaps.


def test_a_repeat_is_not_planned_again(device, monkeypatch):
    for _ in range(2):
        with_gradients(attend, attention_inputs(device)), pool(*roi_inputs(device, channels_last=True))
    monkeypatch.setattr(replay, "view", None)
    assert_matches_reference(attend, attention_inputs(device))
    inputs = roi_inputs(device, channels_last=True)
    assert_close([pool(*inputs)], expected_from(pool, inputs)[:1])


def test_level_sizes_are_read_each_time(device):
    inputs, shapes = attention_inputs(device), torch.tensor(LEVELS)
    for levels in (LEVELS, LEVELS, [(9, 7), (3, 4)]):
        found = attend(*inputs, shapes.copy_(torch.tensor(levels)))
        assert_close([found], expected_from(partial(attend, levels=levels), inputs)[:1])


def test_another_alignment_gets_its_own_kernel(device):
    value, *samples = attention_inputs(device)
    _, expected = attend(value, *samples), attend(value, *samples)
    shifted = value.new_empty(value.numel() + 1)[1:].view_as(value).copy_(value)
    assert_close([attend(shifted, *samples)], [expected])


@pytest.mark.parametrize("guards", [private.TensorGuards, None], ids=["guards", "no guards"])
def test_layouts_with_as_many_elements_are_told_apart(device, monkeypatch, guards):
    monkeypatch.setattr(private, "TensorGuards", guards)
    monkeypatch.setattr(shortcut, "_guards", {})
    monkeypatch.setattr(shortcut, "_latest", {})
    inputs = attention_inputs(device)
    narrow = attention_inputs(device, heads=1, channels=64, queries=10)
    for case in [inputs, strided(inputs), halved(inputs), narrow] * 4:
        assert_matches_reference(attend, case)
    with pytest.raises(TypeError, match="expected a torch tensor"):
        attend(inputs[0], inputs[1].cpu().numpy(), inputs[2])
    with pytest.raises(TypeError, match="int32"):
        attend(inputs[0].int(), *inputs[1:])


def test_one_tensor_given_twice_and_then_two(device):
    first, second = boxes(device)
    for _ in range(2):
        rtkernels.box_iou_rotated(first, first)
    with rtkernels.backend("reference"):
        expected = rtkernels.box_iou_rotated(first.double(), second.double())
    assert_close([rtkernels.box_iou_rotated(first, second)], [expected])


def test_a_repeated_backward_pass_makes_its_call_at_once(device, monkeypatch):
    first, second = (x.requires_grad_() for x in boxes(device))
    iou = partial(rtkernels.box_iou_rotated, aligned=True)
    incoming = torch.rand(9, device=device)
    expected = expected_from(iou, [first, second], incoming.cpu())[1:]

    def gradients_by(run, pair):
        return torch.autograd.grad(run(*pair), [x for x in pair if x.requires_grad], incoming)

    for pair, wanted in (
        ((first, second.detach()), [0]),
        ((first.detach(), second), [1]),
        ((first, second), [0, 1]),
    ):
        for run in (iou, partial(checkpoint, iou, use_reentrant=False)) * 2:
            found = gradients_by(run, pair)
            assert_close(found, [expected[at] for at in wanted])
    monkeypatch.setattr(autograd, "gradients", None)
    assert_close(gradients_by(iou, (first, second)), expected)


def test_a_backward_pass_with_one_tensor_twice_and_then_two(device, monkeypatch):
    monkeypatch.setattr(backward_calls, "_calls", {})
    first, second = (x.requires_grad_() for x in boxes(device))
    iou = partial(rtkernels.box_iou_rotated, aligned=True)
    for _ in range(3):
        iou(first, first).sum().backward()
    assert_matches_reference(iou, [first, second])


def test_a_small_roi_gradient_groups_each_calls_own_boxes(monkeypatch):
    features, rois = roi_inputs(channels_last=True)
    with_gradients(pool, [features, rois]), with_gradients(pool, [features, rois])
    monkeypatch.setattr(replay, "view", None)
    for images in (0, 1, torch.arange(len(rois)) % 2):
        rois[:, 0] = images
        assert_matches_reference(pool, [features, rois])


def test_a_bad_roi_is_still_refused():
    features, rois = roi_inputs(channels_last=True)
    pool(features, rois), pool(features, rois)
    rois[4, 0] = 2
    with pytest.raises(ValueError, match=r"rois\[4\] has batch index 2"):
        pool(features, rois)


def test_threads_share_a_replay(device):
    cases = [attention_inputs(device) for _ in range(4)]
    expected = [attend(*inputs) for inputs in cases]
    with ThreadPoolExecutor(4) as workers:
        found = list(workers.map(lambda inputs: attend(*inputs), cases * 25))
    assert_close(found, expected * 25)


@pytest.mark.parametrize(("function", "make"), CALLS.values(), ids=CALLS)
def test_a_replay_keeps_no_memory_alive(device, function, make):
    for _ in range(3):
        inputs = make(device)
        storages = [weakref.ref(x.untyped_storage()) for x in (*inputs, *with_gradients(function, inputs))]
        del inputs
        assert not any(storage() is not None for storage in storages)


def test_only_so_many_are_kept(monkeypatch):
    monkeypatch.setattr(replay, "_MOST_LAYOUTS", 3)
    monkeypatch.setattr(shortcut, "_MOST_SIZES", 3)
    monkeypatch.setattr(shortcut, "_guards", {})
    for queries in sorted([*range(1, 9)] * 3):
        assert_matches_reference(attend, attention_inputs(queries=queries))
        assert len(replay._replays) <= len(replay._seen) <= 3
        assert len(shortcut._guards) <= 3


def test_backward_uses_the_sizes_that_forward_saw(device):
    value, *samples = attention_inputs(device)
    expected = expected_from(attend, [value, *samples])[1]
    buffer = np.array(LEVELS)

    def changed_behind_autograd(value):
        buffer[:] = LEVELS
        output = attend(value, *samples, torch.from_numpy(buffer))
        buffer[:] = [(9, 7), (3, 4)]
        return output

    for function in [changed_behind_autograd] * 3 + [lambda x: attend(x, *samples, torch.tensor(LEVELS))]:
        assert_close(with_gradients(function, [value])[1:], [expected])


def test_an_operator_is_replayed_only_if_it_says_so(monkeypatch):
    monkeypatch.setattr("rtkernels.ops.attention.PLAIN.replays", None)
    inputs = attention_inputs()
    for _ in range(3):
        assert_close([attend(*inputs)], expected_from(attend, inputs)[:1])
    assert not replay._replays
