"""mmcv's polygon functions. The numbers are those that mmcv's own tests expect (Apache-2.0)."""

import mmrotate.models
import numpy as np
import torch
from mmcv import _ext, ops
from mmrotate.evaluation.functional.mean_ap import tpfp_default

SET = [1.0, 1, 2, 2, 1, 2, 2, 1, 1, 3, 3, 1, 2, 3, 3, 2, 1.5, 1.5]
SETS = torch.tensor([SET, [x + 0.5 for x in SET]])
SQUARES = torch.tensor([[1.0, 1, 1, 2, 2, 2, 2, 1], [1, 1, 1, 3, 3, 3, 3, 1]])


def assert_near(found, expected):
    torch.testing.assert_close(found, torch.tensor(expected, dtype=torch.float32), rtol=0, atol=1e-4)


def test_quadrilateral_iou():
    assert_near(ops.box_iou_quadri(SQUARES, SQUARES), [[1, 0.25], [0.25, 1]])
    assert_near(ops.box_iou_quadri(SQUARES, SQUARES.flip(0), "iof", True), [1, 0.25])
    assert ops.box_iou_quadri(torch.empty(0), SQUARES).shape == (0, 2)


def test_mmrotates_map_passes_scores_too():
    detections = np.c_[SQUARES.numpy(), [0.9, 0.8]]
    right, _ = tpfp_default(detections, SQUARES[1:].numpy(), np.empty((0, 8)), 0.5, "qbox")
    assert right.tolist() == [[0, 1]]


def test_nms_keeps_labels_apart():
    scores, labels = torch.tensor([0.25, 0.5]), torch.tensor([0, 1])
    dets, keep = ops.nms_quadri(SQUARES, scores, 0.2)
    assert keep.tolist() == [1] and dets.tolist() == [[*SQUARES[1].tolist(), 0.5]]
    assert ops.nms_quadri(SQUARES, scores, 0.2, labels)[1].tolist() == [1, 0]
    labelled = torch.cat([SQUARES, labels[:, None]], 1)
    assert _ext.nms_quadri(labelled, scores, labels, labelled, 0.2, True).tolist() == [1, 0]


def test_convex_iou_and_giou():
    ious = ops.convex_iou(SETS.clone().requires_grad_(), SQUARES)
    assert_near(ious, [[0.2857, 0.8750], [0.0588, 0.4286]])
    assert not ious.requires_grad
    giou, gradient = ops.convex_giou(SETS, SQUARES)
    assert_near(giou, [0.2857, 0.3831])
    edge = [-0.1076, -0.0801, -0.0801, -0.1076, -0.0367, -0.0734, -0.0734, -0.0367]
    assert_near(gradient[1], [-0.1848, -0.1848, *[0] * 6, *edge, 0, 0])
    # The first set's other corners lie in line with its target's sides, where slopes jump.
    assert_near(gradient[0, 12:16], [-0.0408, -0.0816, -0.0816, -0.0408])


def test_the_smallest_rectangles_have_mmcvs_order_of_corners():
    found = ops.min_area_polygons(torch.tensor([SET, [1, 1, 8, 8, *SET[4:]]]))
    assert_near(found, [[3, 1, 1, 1, 1, 3, 3, 3], [8, 8, 2.3243, 0.0541, 0.0541, 1.6757, 5.7297, 9.6216]])


def test_points_in_polygons_needs_no_gpu():
    points = torch.tensor([[3.0, 3], [4, 4], [1, 1], [3, 2.5], [1, 0]]) * 100
    polygons = (
        torch.tensor([[2.0, 2, 4, 4, 5, 2, 4, 1], [4, 4, 5, 5, 6, 3, 5, 2], [3, 3, 6, 7, 7, 7, 7, 1]]) * 100
    )
    found, written = ops.points_in_polygons(points, polygons), torch.ones(5, 3)
    _ext.points_in_polygons_forward(points, polygons, written)
    assert found.nonzero().tolist() == [[1, 2], [3, 0]] and torch.equal(found, written)


def test_a_step_down_either_convex_loss_lowers_it(monkeypatch):
    monkeypatch.setattr(torch.Tensor, "cuda", lambda self: self)  # The second loss needs --cpu for this call.
    sets, targets, weights = (SETS * 10 + torch.rand(2, 18)).requires_grad_(), SQUARES * 10, torch.ones(2)
    for loss in (mmrotate.models.ConvexGIoULoss(), mmrotate.models.BCConvexGIoULoss()):
        before = loss(sets, targets, weights)
        assert loss(sets - 30 * torch.autograd.grad(before, sets)[0], targets, weights) < before - 0.001
