"""Rotated IoU against shapely and closed forms, above all on degenerate boxes."""

import itertools
import math

import pytest
import torch
from box_cases import AWKWARD_PAIRS, assert_near, exact_iou, lattice_boxes, random_boxes

import rtkernels
from rtkernels import box_iou_rotated

COUNT = 300


def both_ways(first, second, device, mode="iou"):
    """The aligned result, which must also be the diagonal of the pairwise one."""
    first, second = first.to(device), second.to(device)
    ious = box_iou_rotated(first, second, mode, aligned=True)
    assert_near(box_iou_rotated(first[:30], second[:30], mode).diagonal(), ious[:30], 1e-12)
    assert ((ious >= 0) & (ious <= 1)).all()
    return ious.cpu()


@pytest.mark.parametrize("name", AWKWARD_PAIRS)
def test_awkward_pairs(anywhere, name):
    *pair, expected = AWKWARD_PAIRS[name]
    boxes = torch.tensor(pair)
    assert both_ways(boxes, boxes.flip(0), anywhere).tolist() == pytest.approx(
        [expected] * 2, rel=1e-6, abs=0
    )


def _changed(boxes, columns, change):
    boxes = boxes.clone()
    boxes[:, columns] = change(boxes[:, columns])
    return boxes


def _slid(boxes, along, across):
    """Moved by shares of its own width and height."""
    u, v, cos, sin = boxes[:, 2] * along, boxes[:, 3] * across, boxes[:, 4].cos(), boxes[:, 4].sin()
    return _changed(
        boxes, [0, 1], lambda centre: centre + torch.stack([u * cos - v * sin, u * sin + v * cos], 1)
    )


def _powers(low, high, columns=1):
    return 10 ** torch.empty(COUNT, columns).uniform_(low, high)


def _nudged(boxes):
    return torch.where(torch.rand(boxes.shape) < 0.5, boxes, boxes.nextafter(torch.randn(boxes.shape) * 1e30))


def _slivers(boxes):
    return _changed(boxes, [3], lambda height: height * _powers(-8, -3))


FAMILIES = {
    "random": lambda a, b: (a, b),
    "a bit or two apart": lambda a, b: (a, _nudged(a)),
    "nearly identical": lambda a, b: (a, a + torch.randn(COUNT, 5) * _powers(-7, -1)),
    "collinear edges": lambda a, b: (a, _slid(a, torch.rand(COUNT), 0)),
    "shared edge": lambda a, b: (a, _slid(a, 1, 0)),
    "shared corner": lambda a, b: (a, _slid(a, 1, -1)),
    "lattice": lambda a, b: (lattice_boxes(COUNT).float(), lattice_boxes(COUNT, 1).float()),
    "sliver and box": lambda a, b: (_slivers(a), b),
    "two slivers": lambda a, b: (sliver := _slivers(a), _nudged(sliver)),
    "speck and box": lambda a, b: (_changed(a, [2, 3], lambda size: size * _powers(-30, -3)), b),
    "two specks": lambda a, b: (a * (scale := torch.tensor([1e-30] * 4 + [1])), b * scale),
    "subnormal": lambda a, b: (a * (scale := torch.tensor([1e-41] * 4 + [1])), b * scale),
    "enormous": lambda a, b: (a * (scale := torch.tensor([5e36] * 4 + [1])), b * scale),
    "1e18 away": lambda a, b: tuple(_changed(x, [0], lambda at: at + 1e18) for x in (a, b)),
    "1e18 apart": lambda a, b: (a, _changed(b, [0, 1], lambda at: at - 1e18)),
    "many turns": lambda a, b: tuple(_changed(x, [4], lambda angle: angle * _powers(0, 12)) for x in (a, b)),
    "any number of turns": lambda a, b: (a, _changed(b, [4], lambda angle: angle * _powers(12, 37))),
}


@pytest.mark.parametrize("family", FAMILIES)
def test_matches_shapely(anywhere, family):
    first, second = FAMILIES[family](random_boxes(COUNT, 25), random_boxes(COUNT, 25, seed=1))
    expected = exact_iou(first, second)
    assert_near(both_ways(first, second, anywhere), expected, 1e-6)
    assert_near(both_ways(second, first, anywhere), expected, 1e-6)
    assert_near(both_ways(first, second, anywhere, "iof"), exact_iou(first, second, "iof"), 1e-6)


def test_a_box_matches_itself_exactly(device):
    boxes = random_boxes(COUNT) * _powers(-18, 18, 5)
    for dtype, mode in itertools.product((torch.float32, torch.float64), ("iou", "iof")):
        assert (both_ways(boxes.to(dtype), boxes.to(dtype), device, mode) == 1).all()


def test_boxes_apart_give_exactly_zero(anywhere):
    boxes = random_boxes(100, dtype=torch.float64)
    ious = box_iou_rotated(boxes.to(anywhere), boxes.to(anywhere)).cpu()
    assert torch.equal(ious == 0, exact_iou(boxes[:, None], boxes) == 0)


def test_a_speck_on_an_edge_is_half_inside(device):
    specks = torch.tensor([[50, 3, 1e-25, 1e-25, 0.3], [50, 50, 1e-25, 1e-25, 0.7]], device=device)
    box = torch.tensor([[0.0, 0, 100, 100, 0]], device=device)
    assert box_iou_rotated(specks, box, "iof").flatten().tolist() == pytest.approx([0.5, 0.25])


def _turned_scene(boxes):
    x, y, width, height, angle = boxes.unbind(1)
    return torch.stack([-y, x, width, height, angle + math.pi / 2], 1)


INVARIANCES = {
    "scale up": lambda boxes: boxes * boxes.new_tensor([3e11] * 4 + [1]),
    "scale down": lambda boxes: boxes * boxes.new_tensor([7e-14] * 4 + [1]),
    "translation": lambda boxes: boxes + boxes.new_tensor([12345.678, -9876.5, 0, 0, 0]),
    "quarter turn of the scene": _turned_scene,
    "quarter turn, sides swapped": lambda b: b[:, [0, 1, 3, 2, 4]] + b.new_tensor([0, 0, 0, 0, math.pi / 2]),
    "half turns": lambda b: _changed(
        b, 4, lambda angle: angle + math.pi * torch.randint(-99, 99, angle.shape).double()
    ),
}


@pytest.mark.parametrize("name", INVARIANCES)
def test_is_symmetric_and_unchanged_by(device, name):
    boxes = torch.cat([random_boxes(40, 20, dtype=torch.float64), lattice_boxes(40)])
    changed = [INVARIANCES[name](boxes).to(device) for _ in range(2)]
    assert_near(box_iou_rotated(*changed), box_iou_rotated(boxes.to(device), boxes.to(device)).T, 1e-11)


@pytest.mark.parametrize(("rows", "columns"), [(1, 1), (3, 63), (65, 129), (130, 5), (3, 4200)])
def test_every_pair_at_awkward_sizes(anywhere, rows, columns):
    first, second = random_boxes(rows, 40), random_boxes(columns, 40, seed=1)
    ious = box_iou_rotated(first.to(anywhere), second.to(anywhere))
    assert_near(ious, exact_iou(first[:, None], second), 1e-6)


@pytest.mark.parametrize("where", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_five_by_1_3_million(where):
    few, some = random_boxes(5), random_boxes(1000, seed=1)
    expected, many = exact_iou(few[:, None], some).repeat(1, 1300), some.repeat(1300, 1).to(where)
    assert_near(box_iou_rotated(few.to(where), many), expected, 1e-6)
    assert_near(box_iou_rotated(many, few.to(where)).T, expected, 1e-6)
    assert (box_iou_rotated(many, many, aligned=True) == 1).all()


@pytest.mark.parametrize(
    ("first_dtype", "second_dtype"),
    [(torch.float16,) * 2, (torch.bfloat16, torch.float32), (torch.float32, torch.float64)],
)
def test_the_result_is_rounded_once_to_the_first_dtype(anywhere, first_dtype, second_dtype):
    scale = torch.tensor([30] * 4 + [1])  # areas that float16 cannot hold
    first = (random_boxes(50, 20) * scale).to(first_dtype)
    second = (random_boxes(50, 20, seed=1) * scale).to(second_dtype)
    with torch.autocast(anywhere, torch.bfloat16):
        ious = both_ways(first, second, anywhere)
    assert ious.dtype == first_dtype
    assert_near(ious, exact_iou(first, second), torch.finfo(first_dtype).eps / 2)


def test_unsound_boxes_overlap_nothing_and_get_no_gradient(anywhere):
    good = torch.tensor([1.0, 2, 8, 6, 0.3])
    changes = [([column], value) for column in range(5) for value in (math.nan, math.inf, -math.inf)]
    changes += [(columns, value) for columns in ([2], [3], [2, 3]) for value in (0, -6)]
    bad = torch.stack([good.index_fill(0, torch.tensor(columns), value) for columns, value in changes])
    good = good.expand_as(bad)
    for pair, mode in itertools.product([(good, bad), (bad, good), (bad, bad)], ("iou", "iof")):
        leaves = [boxes.to(anywhere).clone().requires_grad_() for boxes in pair]
        ious = box_iou_rotated(*leaves, mode, aligned=True)
        results = ious, box_iou_rotated(*leaves, mode), *torch.autograd.grad(ious.sum(), leaves)
        assert all((result == 0).all() for result in results)


def test_empty_inputs(anywhere):
    none, some = torch.empty(0, 5, device=anywhere, requires_grad=True), random_boxes(3).to(anywhere)
    shapes = [box_iou_rotated(*pair).shape for pair in ((none, some), (some, none), (none, none))]
    assert shapes == [(0, 3), (3, 0), (0, 0)]
    box_iou_rotated(none, none, aligned=True).sum().backward()
    assert none.grad.shape == (0, 5)


@pytest.mark.parametrize("clockwise", [True, False])
def test_all_three_operators_turn_the_same_way(anywhere, clockwise):
    """A bar turned by an eighth covers a spot below and to the right of its centre only if clockwise."""
    boxes = torch.tensor(
        [[16, 16, 30, 6, math.pi / 4], [22, 22, 2, 2, 0], [22, 10, 2, 2, 0]], device=anywhere
    )
    bar, spots, covered = boxes[:1], boxes[1:], [clockwise, not clockwise]
    image = torch.zeros(1, 2, 32, 32, device=anywhere)
    image[0, 0, 21:23, 21:23] = image[0, 1, 9:11, 21:23] = 1
    roi = torch.cat([bar.new_zeros(1, 1), bar], 1)
    pooled = rtkernels.roi_align_rotated(image, roi, 1, sampling_ratio=64, clockwise=clockwise).flatten()
    shares = box_iou_rotated(bar, spots, "iof", clockwise=clockwise)[0]
    assert shares.tolist() == pytest.approx([4 / 180 * inside for inside in covered])
    assert_near(pooled, shares, 1e-3)
    _, keep = rtkernels.nms_rotated(boxes, boxes.new_tensor([3, 2, 1]), 0.01, clockwise=clockwise)
    assert keep.tolist() == [0, 2 if clockwise else 1]
