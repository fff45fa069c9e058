"""Aligned IoU as a loss."""

import math

import pytest
import torch
from box_cases import AWKWARD_PAIRS, assert_near, exact_iou, lattice_boxes, random_boxes

import rtkernels
from rtkernels import box_iou_rotated


def gradients(first, second, device, mode="iou", incoming=None):
    leaves = [boxes.to(device).clone().requires_grad_() for boxes in (first, second)]
    ious = box_iou_rotated(*leaves, mode, aligned=True)
    return torch.autograd.grad(ious, leaves, torch.ones_like(ious) if incoming is None else incoming)


@pytest.mark.parametrize(("mode", "clockwise"), [("iou", True), ("iou", False), ("iof", True)])
def test_gradcheck(anywhere, mode, clockwise):
    pair = [random_boxes(9, 15, seed, torch.float64) for seed in (0, 1)]
    pair[0][:2, 4] = pair[1][:2, 4] = torch.tensor([0, 0.7])  # parallel edges
    pair[1][2] = pair[0][2] * torch.tensor([1, 1, 0.1, 0.1, 2])  # one inside the other
    pair[1][3, 0] = 500  # apart
    leaves = [boxes.to(anywhere).requires_grad_() for boxes in pair]
    assert torch.autograd.gradcheck(lambda a, b: box_iou_rotated(a, b, mode, True, clockwise), leaves)


def test_matches_differences_of_shapely(device):
    first, second = (random_boxes(300, 20, seed).double() for seed in (2, 3))
    steps = torch.eye(5).double() * 1e-6
    a, b = first[:, None], second[:, None]
    found = gradients(first.float(), second.float(), device)
    assert_near(found[0], (exact_iou(a + steps, b) - exact_iou(a - steps, b)) / 2e-6, 1e-6)
    assert_near(found[1], (exact_iou(a, b + steps) - exact_iou(a, b - steps)) / 2e-6, 1e-6)


def test_identical_boxes_are_at_rest(device):
    boxes = torch.cat([random_boxes(100), lattice_boxes(50).float()])
    assert not any(gradient.any() for gradient in gradients(boxes, boxes, device))


def test_degenerate_pairs_have_modest_gradients(anywhere):
    boxes = random_boxes(100, dtype=torch.float64)
    turned = boxes[:, [0, 1, 3, 2, 4]] + boxes.new_tensor([0, 0, 0, 0, math.pi / 2])
    awkward = [boxes.new_tensor([pair[side] for pair in AWKWARD_PAIRS.values()]) for side in (0, 1)]
    first = torch.cat([boxes, boxes, lattice_boxes(500), awkward[0]])
    second = torch.cat([boxes, turned, lattice_boxes(500, 1), awkward[1]])
    for gradient in gradients(first, second, anywhere):
        assert gradient[:, :4].abs().max() < 4  # a few times 1 / the shortest side
        assert gradient[:, 4].abs().max() < 21  # the largest aspect ratio


def test_descent_finds_the_target(device):
    target = random_boxes(20).to(device)
    boxes = (target + torch.randn_like(target) * target.new_tensor([1, 1, 0.5, 0.5, 0.2])).requires_grad_()
    optimiser = torch.optim.Rprop([boxes], 0.05)
    for _ in range(80):
        optimiser.zero_grad()
        (1 - box_iou_rotated(boxes, target, aligned=True)).sum().backward()
        optimiser.step()
    assert exact_iou(boxes, target).mean() > 0.98


def test_pairwise_takes_boxes_that_need_gradients_and_gives_none(anywhere):
    boxes = random_boxes(6, 10).to(anywhere).requires_grad_()
    ious = box_iou_rotated(boxes, boxes)
    assert not ious.requires_grad
    assert_near(ious, exact_iou(boxes[:, None], boxes), 1e-6)


def test_the_reference_has_second_derivatives():
    pair = [random_boxes(3, 5, seed, torch.float64).requires_grad_() for seed in (0, 1)]
    with rtkernels.backend("reference"):
        assert torch.autograd.gradgradcheck(lambda a, b: box_iou_rotated(a, b, aligned=True), pair)
