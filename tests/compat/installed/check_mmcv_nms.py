"""Every NMS of mmcv, against its docstring written out as a plain loop."""

import math

import numpy as np
import pytest
import torch
import torchvision
from mmcv import _ext, ops
from polygons import crowded_boxes


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def as_rotated(boxes):
    return torch.nn.functional.pad(torchvision.ops.box_convert(boxes, "xyxy", "cxcywh"), (0, 1))


FORMS = {
    "nms": torch.clone,
    "soft_nms": torch.clone,
    "nms_rotated": as_rotated,
    "nms_quadri": lambda boxes: boxes[:, [0, 1, 2, 1, 2, 3, 0, 3]],
}


def config(kind, **settings):
    return {"type": kind, "iou_threshold": 0.5, **({"method": "naive"} if "soft" in kind else {}), **settings}


@pytest.mark.parametrize("kind", ["nms", "nms_rotated", "nms_quadri"])
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32, torch.float64])
def test_an_iou_equal_to_the_threshold_suppresses_nothing(kind, dtype):
    scores, labels = torch.tensor([0.9, 0.8]), torch.tensor([900, 900])
    for tenths in range(1, 10):
        boxes = FORMS[kind](torch.tensor([[0, 0, 10, 10], [0, 0, 10, tenths]], dtype=dtype))
        for threshold, kept in ((tenths / 10, [0, 1]), (tenths / 10 - 1e-6, [0])):
            assert getattr(ops, kind)(boxes, scores, threshold)[1].tolist() == kept
            settings = config(kind, iou_threshold=threshold)
            assert ops.batched_nms(boxes, scores, labels, settings)[1].tolist() == kept


def greedy(boxes, scores, labels, threshold):
    close = (torchvision.ops.box_iou(boxes.double(), boxes.double()) > threshold) & (
        labels[:, None] == labels
    )
    kept = []
    for index in scores.argsort(descending=True).tolist():
        kept += [] if close[index, kept].any() else [index]
    return kept


@pytest.mark.parametrize("kind", FORMS)
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
@pytest.mark.parametrize("split_thr", [10000, 10])
def test_batched_nms_keeps_classes_apart_and_no_duplicates(kind, dtype, split_thr):
    # Even numbers of either sign, which every dtype holds exactly, and labels that none tells apart.
    boxes = ((crowded_boxes(96)[0] / 2).round() * 2 - 200).to(dtype)
    scores, labels = ((torch.randperm(96) + 1) / 128).to(dtype), 2**24 + torch.randint(3, (96,))
    given, settings = FORMS[kind](boxes), config(kind, iou_threshold=0.5123, split_thr=split_thr)
    dets, keep = ops.batched_nms(given, scores, labels, settings)
    assert keep.tolist() == greedy(boxes, scores, labels, 0.5123)
    assert dets.dtype == dtype and torch.equal(dets, torch.cat([given, scores[:, None]], 1)[keep])
    assert torch.equal(ops.batched_nms(given, scores, labels, settings | {"max_num": 5})[1], keep[:5])
    together = ops.batched_nms(given, scores, labels, settings, class_agnostic=True)[1]
    assert together.tolist() == greedy(boxes, scores, labels * 0, 0.5123)
    nothing, keep = ops.batched_nms(given[:0], scores[:0], labels[:0], settings)
    assert nothing.shape == (0, dets.shape[1]) and keep.shape == (0,)


@pytest.mark.parametrize("kind", FORMS)
@pytest.mark.parametrize("far", [1e30, math.inf])
def test_batched_nms_with_negative_and_huge_coordinates(kind, far):
    # mmcv moves the second class by the largest coordinate plus one, which lays it on the first.
    boxes, scores = torch.tensor([[0.0, 0, 10, 10], [-11, -11, -1, -1]]), torch.tensor([0.9, 0.8, 0.7])
    assert len(ops.batched_nms(FORMS[kind](boxes), scores[:2], torch.tensor([0, 1]), config(kind))[1]) == 2
    boxes = torch.tensor([[0.0, 0, 10, 10], [0, 0, 10, 9], [50, 50, 60, far]])
    assert ops.batched_nms(FORMS[kind](boxes), scores, torch.ones(3), config(kind))[1].tolist() == [0, 2]


def test_batched_nms_with_a_function_and_with_no_config():
    boxes, scores = crowded_boxes(48)
    labels = torch.randint(3, (48,))
    keep = ops.batched_nms(boxes, scores, labels, {"type": ops.nms, "iou_threshold": 0.5})[1]
    assert keep.tolist() == greedy(boxes, scores, labels, 0.5)
    assert torch.equal(ops.batched_nms(boxes, scores, labels, None)[0][:, 4], scores.sort(descending=True)[0])


def test_upright_nms_of_more_boxes_than_torchvision_gets():
    boxes, scores = crowded_boxes(36000)
    assert torch.equal(ops.nms(boxes, scores, 0.3)[1], torchvision.ops.nms(boxes, scores, 0.3))


def test_rotated_nms_keeps_labels_apart():
    boxes = torch.tensor([[5.0, 5, 8, 4, 0.3], [5, 5, 8, 4, 0.35], [30, 5, 8, 4, 0]], dtype=torch.bfloat16)
    scores, labels = torch.tensor([0.5, 0.9, 0.7]), torch.tensor([1000, 1001, 1001])
    assert ops.nms_rotated(boxes, scores, 0.5)[1].tolist() == [1, 2]
    assert ops.nms_rotated(boxes, scores, 0.5, labels)[1].tolist() == [1, 2, 0]


@pytest.mark.parametrize(("method", "offset"), [("naive", 0), ("linear", 1), ("gaussian", 0)])
@pytest.mark.parametrize(("threshold", "lowest", "least"), [(0.4, 0, 0.01), (0, 0, 0.01), (0.4, -0.9, -1)])
def test_soft_nms_equals_taking_one_box_at_a_time(method, offset, threshold, lowest, least):
    boxes, scores = crowded_boxes(240)
    scores += lowest  # Lowering a negative score raises it.
    ious = torchvision.ops.box_iou(*[boxes + torch.tensor([0, 0, offset, offset])] * 2)
    close = ious >= threshold
    decay = {"naive": ~close, "linear": 1 - ious * close, "gaussian": (-(ious**2) / 0.3).exp()}[method]
    dets, indices = ops.soft_nms(boxes, scores, threshold, 0.3, least, method, offset)
    assert torch.equal(dets[:, :4], boxes[indices])
    waiting = torch.ones(240, dtype=torch.bool)
    for index, score in zip(indices.tolist(), dets[:, 4].tolist(), strict=True):
        assert waiting[index] and score == pytest.approx(scores[index].item())
        assert score == pytest.approx(scores[waiting].max().item())  # among equal scores, any will do
        scores, waiting[index] = scores * decay[index], False
        waiting &= scores >= least
    assert not waiting.any()


def test_soft_nms_returns_nothing_under_min_score():
    boxes = torch.tensor([[0.0, 0, 1, 1], [5, 5, 6, 6]])
    assert ops.soft_nms(boxes[:0], torch.zeros(0))[0].shape == (0, 5)
    assert ops.soft_nms(boxes, torch.tensor([0.1, 0.2]), min_score=0.5)[0].shape == (0, 5)
    assert ops.soft_nms(boxes, torch.tensor([0.1, 0.7]), min_score=0.7)[1].tolist() == [1]


@pytest.mark.parametrize("method", ["linear", "gaussian"])
def test_soft_nms_leaves_boxes_without_area_alone(method):
    boxes, scores = torch.tensor([[3.0, 1, 3, 1]] * 3), torch.tensor([0.5, 0.25, 0])
    assert ops.soft_nms(boxes, scores, method=method)[0][:, 4].tolist() == [0.5, 0.25]


def test_nms_match():
    boxes, scores = crowded_boxes(480)
    close = (torchvision.ops.box_iou(boxes, boxes) >= 0.6).tolist()
    left, expected = scores.argsort(descending=True).tolist(), []
    while left:
        expected.append([other for other in left if close[left[0]][other]])
        left = [other for other in left if other not in expected[-1]]
    groups = ops.nms_match(torch.cat([boxes, scores[:, None]], dim=1), 0.6)
    assert [group.tolist() for group in groups] == expected
    assert len(ops.nms_match(torch.tensor([[0, 0, 10, 10, 0.9], [0, 0, 10, 7, 0.8]]), 0.7)) == 1


def test_soft_nms_and_nms_match_take_what_mmcv_takes():
    boxes, scores = crowded_boxes(96)
    rows = torch.cat([boxes, scores[:, None]], dim=1)
    dets, indices = ops.soft_nms(boxes, scores, 0.6)
    as_arrays = ops.soft_nms(rows.numpy()[:, :4], rows.numpy()[:, 4], iou_thr=0.6)
    assert all(map(np.array_equal, as_arrays, (dets.numpy(), indices.numpy())))
    groups = [group.tolist() for group in ops.nms_match(rows, 0.6)]
    assert [group.tolist() for group in ops.nms_match(rows.numpy(), 0.6)] == groups
    assert ops.nms_match(rows[:0], 0.6) == []
    # The extension's own functions, which mmcv's SoftNMSop and other people's code call.
    assert _ext.nms_match(rows, iou_threshold=0.6) == groups
    assert torch.equal(_ext.softnms(boxes, scores, rows, 0.6, 0.5, 1e-3, 1, 0), indices)
    assert torch.equal(rows[: len(dets)], dets)


def test_soft_nms_and_nms_match_refuse_wrong_shapes():
    boxes, scores = crowded_boxes(48)
    with pytest.raises(ValueError, match="boxes and scores have shapes"):
        ops.soft_nms(boxes, scores[1:])
    with pytest.raises(ValueError, match="labels have shape"):
        ops.batched_nms(boxes, scores, torch.zeros(49), config("soft_nms"))
    with pytest.raises(ValueError, match="dets has shape"):
        ops.nms_match(boxes, 0.5)
