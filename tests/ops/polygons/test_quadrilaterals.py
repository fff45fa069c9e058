"""IoU and NMS of quadrilaterals, against shapely, closed forms and the rotated boxes."""

import math

import pytest
import torch
from polygon_cases import assert_near, lattice_rows, outlines, random_rows, ratios

import rtkernels
from rtkernels import box_iou_quadri, nms_quadri
from rtkernels.ops.boxes import cpu_nms
from rtkernels.ops.boxes.record import rotated_boxes
from rtkernels.ops.polygons.record import quadrilaterals
from rtkernels.runtime import route

SQUARE = torch.tensor([[0.0, 0, 2, 0, 2, 2, 0, 2]]).double()
SMALL_CHUNKS = route.register(route.Overrides(tuning={"nms_chunk": 64}))


def iou(device, first, second, *settings):
    return box_iou_quadri(first.to(device), second.to(device), *settings).cpu()


def corners_of(boxes):
    x, y, width, height, angle = boxes.double().T[..., None]
    u, v = torch.tensor([[-0.5, 0.5, 0.5, -0.5], [-0.5, -0.5, 0.5, 0.5]])
    return torch.view_as_real(x + 1j * y + (u * width + 1j * v * height) * torch.exp(1j * angle)).flatten(1)


def greedy(ious, scores, threshold, labels):
    gone, keep = torch.zeros(len(scores), dtype=torch.bool), []
    for index in scores.sort(descending=True, stable=True).indices.tolist():
        if not gone[index]:
            keep.append(index)
            gone |= (ious[index] > threshold) & (labels == labels[index])
    return keep


@pytest.mark.parametrize("rows", [random_rows, lattice_rows])
@pytest.mark.parametrize("mode", ["iou", "iof"])
def test_matches_shapely(anywhere, rows, mode):
    first, second = rows(70), rows(70)
    expected = ratios(outlines(first)[:, None], outlines(second), mode)
    found = iou(anywhere, first, second, mode)
    assert_near(found, expected)
    assert torch.equal(found == 0, expected == 0)
    assert_near(iou(anywhere, first, second, mode, True), expected.diagonal())


def test_a_square_inside_a_trapezoid(anywhere):
    trapezoid = torch.tensor([[-4.0, -1, 12, -1, 5, 5, -1, 5]]).double()
    assert_near(iou(anywhere, 2 * SQUARE, trapezoid) * 66, torch.tensor([[16]]))


def test_a_dart_is_not_its_hull_and_a_bow_tie_is(anywhere):
    dart, triangle, bow_tie = torch.tensor(
        [[0.0, 0, 2, 1, 4, 0, 2, 2], [0, 0, 4, 0, 2, 2, 2, 2], [0, 0, 2, 0, 0, 2, 2, 2]]
    ).double()
    assert_near(iou(anywhere, dart[None], triangle[None]), torch.tensor([[0.5]]))
    assert_near(iou(anywhere, bow_tie[None], SQUARE), torch.ones(1, 1))


@pytest.mark.parametrize("offset", [1e4, 1e9])
def test_far_from_the_origin_nothing_changes(anywhere, offset):
    first, second = ((random_rows(30) * 64).round() / 64 for _ in range(2))
    assert torch.equal(iou(anywhere, first + offset, second + offset), iou(anywhere, first, second))


def test_itself_in_any_order_and_what_it_contains_give_exactly_one(device):
    rows = torch.cat(
        [random_rows(100) * 1.1 + 1e5, corners_of(rotated_boxes(100) * torch.tensor([1, 1, 1, 1e-6, 1]))]
    )
    reordered = rows.unflatten(1, (4, 2)).flip(1).roll(2, 1).flatten(1)
    assert (iou(device, rows, rows, "iou", True) == 1).all()
    assert_near(iou(device, rows[:100], reordered[:100], "iou", True), torch.ones(100))
    assert (iou(device, random_rows(100) * 1e-6 + 0.3, SQUARE * 1e3, "iof") == 1).all()


def test_rectangles_agree_with_rotated_boxes(device):
    boxes = rotated_boxes(200).double()
    assert_near(
        iou(device, corners_of(boxes), corners_of(boxes)), rtkernels.box_iou_rotated(boxes, boxes), 1e-12
    )


def test_what_is_not_finite_or_has_no_area_overlaps_nothing(anywhere):
    rows = SQUARE.repeat(4, 1)
    rows[0, 3], rows[1, 4], rows[2], rows[3, 1::2] = math.nan, -math.inf, 1, 1
    assert not iou(anywhere, rows, torch.cat([rows, SQUARE])).any()
    leaves = [x.to(anywhere).requires_grad_() for x in (rows, SQUARE.repeat(4, 1))]
    for order in (leaves, leaves[::-1]):
        assert not any(
            x.any() for x in torch.autograd.grad(box_iou_quadri(*order, aligned=True).sum(), leaves)
        )


def test_gradients_at_shared_edges_are_the_mean_of_both_sides(device):
    targets = torch.cat([SQUARE, SQUARE + torch.tensor([1, 0] * 4), SQUARE / 2])
    rows = SQUARE.repeat(3, 1).to(device).requires_grad_()
    box_iou_quadri(rows, targets.to(device), aligned=True).sum().backward()
    for column, step in enumerate(torch.eye(8) * 2.0**-23):
        ahead, behind = (ratios(outlines(SQUARE + x), outlines(targets)) for x in (step, -step))
        assert_near(rows.grad[:, column], (ahead - behind) * 2.0**22, 1e-6)


def test_the_pairwise_form_has_no_gradient():
    assert not box_iou_quadri(SQUARE.clone().requires_grad_(), SQUARE).requires_grad


def test_the_cpu_and_the_cuda_source_give_the_same_bits():
    rows = torch.cat([random_rows(60) * 1.1 + 77.7, lattice_rows(30) * 0.1])
    with rtkernels.backend("emulator"):
        emulated = box_iou_quadri(rows, rows)
    assert torch.equal(emulated, box_iou_quadri(rows, rows))


def test_a_wrong_width_is_named():
    with pytest.raises(ValueError, match=r"bboxes2.*\[N, 8\]"):
        box_iou_quadri(SQUARE, SQUARE[:, :5])


@pytest.mark.parametrize(("threshold", "classes"), [(0, 1), (0.15, 2), (-1, 3)])
def test_nms_matches_greedy_on_shapely(anywhere, threshold, classes):
    rows, scores, labels = (
        random_rows(90, spread=30).float(),
        torch.randint(9, (90,)).float(),
        torch.randint(classes, (90,)),
    )
    expected = greedy(ratios(outlines(rows)[:, None], outlines(rows)), scores, threshold, labels)
    dets, keep = nms_quadri(rows.to(anywhere), scores.to(anywhere), threshold, labels.to(anywhere))
    assert keep.tolist() == expected
    assert torch.equal(dets.cpu(), torch.cat([rows, scores[:, None]], 1)[expected])


def test_nms_keeps_a_pair_at_exactly_the_threshold(anywhere):
    rows = torch.cat([SQUARE, SQUARE * torch.tensor([1, 0.5] * 4)]).float().to(anywhere)
    assert [len(nms_quadri(rows, rows.new_ones(2), threshold)[1]) for threshold in (0.5, 0.499)] == [2, 1]


def test_nms_across_chunks():
    rows, scores = random_rows(150, spread=40).float(), torch.rand(150)
    with rtkernels.backend("emulator"), route.choose(variant=SMALL_CHUNKS):
        keep = nms_quadri(rows, scores, 0.1)[1]
    assert torch.equal(keep, nms_quadri(rows, scores, 0.1)[1])


def test_nms_through_the_spatial_index(monkeypatch):
    monkeypatch.setattr(cpu_nms, "_LEAST_INDEXED", 1)
    rows, scores, labels = quadrilaterals(4300), torch.rand(4300), torch.randint(2, (4300,))
    expected = greedy(box_iou_quadri(rows, rows), scores, 0.2, labels)
    assert nms_quadri(rows, scores, 0.2, labels)[1].tolist() == expected
