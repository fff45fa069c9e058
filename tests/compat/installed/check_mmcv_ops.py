import math

import mmcv.ops
import pytest
import shapely
import torch
import torchvision
from mmcv.ops import diff_iou_rotated
from mmcv.ops.multi_scale_deform_attn import MultiScaleDeformableAttnFunction
from mmengine.utils.dl_utils import mmcv_full_available
from polygons import mmcvs_own_iou, polygon_ious, random_boxes

import rtkernels.compat


def test_mmcv_counts_as_compiled():
    assert mmcv_full_available()
    assert "rtkernels" in mmcv.ops.get_compiler_version()


def test_rotated_nms_as_mmcv_called_it_up_to_1_7_1():
    boxes = torch.tensor([[50, 50, 40, 10, 0.5], [52, 51, 40, 10, 0.55], [90, 20, 8, 8, 0]])
    scores, order = torch.tensor([0.9, 0.8, 0.7]), torch.arange(3)
    assert mmcv._ext.nms_rotated(boxes, scores, order, boxes, 0.5, False).tolist() == [0, 2]
    labelled = torch.cat([boxes, order[:, None]], 1)
    assert mmcv._ext.nms_rotated(labelled, scores, order, labelled, 0.5, True).tolist() == [0, 1, 2]


@pytest.mark.parametrize(("offset", "kept"), [(0, [1, 0]), (1, [1])])
def test_upright_nms_counts_the_last_pixel_when_asked(offset, kept):
    # The IoU is 2/6 as they stand, and 6/12 with a pixel added to each side's length.
    boxes = torch.tensor([[0.0, 0, 2, 2], [1, 0, 3, 2]])
    assert mmcv.ops.nms(boxes, torch.tensor([0.5, 0.9]), 0.4, offset)[1].tolist() == kept


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("aligned", [True, False])
def test_upright_roi_align_equals_the_rotated_one_at_angle_zero(aligned, dtype):
    torch.manual_seed(0)
    features = torch.randn(2, 3, 9, 11).to(dtype).requires_grad_()
    corners = torch.tensor([[1.0, 2, 3, 14, 11], [0, 5, 1, 9, 15]])
    centred = torch.tensor([[1.0, 8, 7, 12, 8, 0], [0, 7, 8, 4, 14, 0]])
    actual = mmcv.ops.RoIAlign((2, 3), 0.5, 2, aligned=aligned)(features, corners)
    with rtkernels.backend("reference"):
        expected = rtkernels.roi_align_rotated(features, centred, (2, 3), 0.5, 2, aligned)
    torch.testing.assert_close(actual, expected)
    incoming = torch.randn_like(actual)
    torch.testing.assert_close(*(torch.autograd.grad(out, features, incoming) for out in (actual, expected)))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_rotated_roi_align(dtype):
    torch.manual_seed(0)
    features = torch.randn(2, 3, 12, 14).to(dtype).requires_grad_()
    rois = torch.cat([torch.tensor([[0.0], [1], [1]]), random_boxes(3, 0)], dim=1)
    actual = mmcv.ops.RoIAlignRotated((2, 3), 0.5, 2, clockwise=True)(features, rois)
    with rtkernels.backend("reference"):
        expected = rtkernels.roi_align_rotated(features, rois, (2, 3), 0.5, 2, clockwise=True)
    torch.testing.assert_close(actual, expected)
    incoming = torch.randn_like(actual)
    torch.testing.assert_close(*(torch.autograd.grad(out, features, incoming) for out in (actual, expected)))


@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("gamma", [2.0, 0.0])
def test_focal_loss(gamma, weighted):
    torch.manual_seed(0)
    logits = (3 * torch.randn(6, 4, dtype=torch.float64)).requires_grad_()
    labels = torch.tensor([0, 3, 4, 1, 4, 2])  # 4 is the background.
    weight = torch.tensor([0.5, 2, 3, 4], dtype=torch.float64) if weighted else None
    actual = mmcv.ops.sigmoid_focal_loss(logits, labels, gamma, 0.3, weight, "none")
    expected = torchvision.ops.sigmoid_focal_loss(logits, torch.eye(5).double()[labels, :4], 0.3, gamma)
    if weighted:
        expected = expected * torch.tensor([0.5, 4, 1, 2, 1, 3])[:, None]
    torch.testing.assert_close(actual, expected)
    incoming = torch.randn_like(actual)
    torch.testing.assert_close(*(torch.autograd.grad(out, logits, incoming) for out in (actual, expected)))


def test_focal_loss_is_finite_for_certain_answers():
    logits = torch.tensor([[200.0, -200], [-200, 200]], requires_grad=True)
    loss = mmcv.ops.sigmoid_focal_loss(logits, torch.tensor([0, 0]), 0.5, 0.25, None, "sum")
    loss.backward()
    assert loss.item() == pytest.approx(200)
    assert logits.grad.tolist() == [[0, 0], [-0.25, 0.75]]


def test_iou_reads_only_the_first_five_columns():
    first, second = random_boxes(5, 0), random_boxes(7, 1)
    scored = torch.cat([first, torch.rand(5, 1)], dim=1).requires_grad_()
    torch.testing.assert_close(mmcv.ops.box_iou_rotated(scored, second), polygon_ious(first, second))
    assert mmcv.ops.box_iou_rotated(torch.zeros(0), second).shape == (0, 7)


def overlapping_pairs():
    first, second = random_boxes(200, 0, torch.float64), random_boxes(200, 1, torch.float64)
    second[:20] = first[:20]
    second[20:40] = first[20:40] + torch.tensor([0, 0, 0, 0, math.pi], dtype=torch.float64)
    second[40:60] = first[40:60] * torch.tensor([1, 1, 0.5, 1, 1])
    second[60, :2] = 500
    expected = polygon_ious(first[60:], second[60:]).diagonal()
    return first, second, torch.cat([torch.ones(40), torch.full([20], 0.5), expected])


def test_differentiable_iou():
    first, second, expected = overlapping_pairs()
    torch.testing.assert_close(
        mmcv.ops.diff_iou_rotated_2d(first.view(2, -1, 5), second.view(2, -1, 5)), expected.view(2, -1)
    )
    pair = [boxes[None, 61:71].requires_grad_() for boxes in (first, second)]
    assert torch.autograd.gradcheck(mmcv.ops.diff_iou_rotated_2d, pair)


def test_negative_sizes_are_read_as_mmcv_reads_them():
    box = torch.tensor([[5.0, 5, 8, 4, 0.3]])
    signed = box * torch.tensor([[1, 1, -1, -1, 1], [1, 1, -1, 1, 1], [1, 1, 1, -1, 1]])
    assert mmcv.ops.box_iou_rotated(box, signed)[0].tolist() == pytest.approx([1, 0, 0])
    assert mmcv.ops.nms_rotated(torch.cat([box, signed]), -torch.arange(4.0), 0.5)[1].tolist() == [0, 2, 3]
    assert not rtkernels.box_iou_rotated(box, signed).any()


def test_differentiable_iou_follows_mmcvs_formula_for_negative_sizes():
    first, second = (boxes[None, 61:91] for boxes in overlapping_pairs()[:2])
    first[0, :20, 2] *= -1
    first[0, 10:, 3] *= -1
    first.requires_grad_()
    expected = mmcvs_own_iou(first, second)
    actual = mmcv.ops.diff_iou_rotated_2d(first, second)
    torch.testing.assert_close(actual, expected)
    torch.testing.assert_close(*(torch.autograd.grad(ious.sum(), first) for ious in (actual, expected)))


def test_sorted_vertices_enclose_their_hull_even_when_repeated():
    corners = [diff_iou_rotated.box2corners(boxes[None]) for boxes in overlapping_pairs()[:2]]
    inside, crossings = diff_iou_rotated.box_in_box(*corners), diff_iou_rotated.box_intersection(*corners)
    vertices, mask = diff_iou_rotated.build_vertices(*corners, *inside, *crossings)
    assert mask.sum(-1).max() > 8
    areas, _ = diff_iou_rotated.calculate_area(diff_iou_rotated.sort_indices(vertices, mask), vertices)
    hulls = [shapely.MultiPoint(v[m].tolist()).convex_hull for v, m in zip(vertices[0], mask[0], strict=True)]
    assert areas[0].tolist() == pytest.approx([hull.area for hull in hulls], rel=1e-4)


def test_iou_of_upright_prisms():
    first, second, flat = overlapping_pairs()

    def prisms(boxes, z, height):
        one = torch.ones_like(boxes[:, :1])
        return torch.cat([boxes[:, :2], z * one, boxes[:, 2:4], height * one, boxes[:, 4:]], dim=1)[None]

    areas = first[:, 2:4].prod(1), second[:, 2:4].prod(1)
    shared = 1.5 * flat / (1 + flat) * sum(areas)  # Heights 0 to 2 and 0.5 to 3.5.
    pair = prisms(first, 1, 2), prisms(second, 2, 3)
    torch.testing.assert_close(
        mmcv.ops.diff_iou_rotated_3d(*pair)[0], shared / (2 * areas[0] + 3 * areas[1] - shared)
    )
    assert not mmcv.ops.diff_iou_rotated_3d(pair[0], prisms(second, 9, 3)).any()
    assert torch.autograd.gradcheck(
        mmcv.ops.diff_iou_rotated_3d, [x[:, 61:66].requires_grad_() for x in pair]
    )


def test_cars_away_from_the_origin_in_float32():
    torch.manual_seed(0)
    cars = torch.tensor([0, 0, 0, 4, 2, 1.5, 0]) + (torch.rand(1, 500, 7) - 0.5) * torch.tensor(
        [100, 100, 9, 0, 0, 0, 6]
    )
    longer = cars + torch.tensor([0, 0, 0, 0.5, 0, 0, 0])
    for other, right in ((cars, 1), (longer, 4 / 4.5)):
        assert (mmcv.ops.diff_iou_rotated_3d(cars, other) - right).abs().max() < 1e-5
        corners = (diff_iou_rotated.box2corners(boxes[..., [0, 1, 3, 4, 6]]) for boxes in (cars, other))
        area, polygon = diff_iou_rotated.oriented_box_intersection_2d(*corners)
        assert (area - 8).abs().max() < 1e-3 and polygon.shape == (1, 500, 9, 2)


def test_half_values_do_not_round_the_locations():
    width = 1024
    value = (torch.arange(width) % 2).to(torch.bfloat16).view(1, width, 1, 1).requires_grad_()
    locations = torch.tensor([1001.5 / width, 0.5]).view(1, 1, 1, 1, 1, 2).requires_grad_()
    output = MultiScaleDeformableAttnFunction.apply(
        value, torch.tensor([[1, width]]), torch.tensor([0]), locations, torch.ones(1, 1, 1, 1, 1), 64
    )
    output.backward()
    assert output.item() == 1 and value.grad.flatten().nonzero().tolist() == [[1001]]


def test_anticlockwise_overlaps_of_boxes_with_their_scores_attached():
    """One box is the other moved by half its length along its own axis, which points up and to the right."""
    first, second = torch.tensor(
        [[[0, 0, 10, 2, math.atan2(3, 4), 0.9]], [[4, -3, 10, 2, math.atan2(3, 4), 0.8]]]
    )
    torch.testing.assert_close(
        mmcv.ops.box_iou_rotated(first, second, clockwise=False), torch.tensor([[1 / 3]])
    )
