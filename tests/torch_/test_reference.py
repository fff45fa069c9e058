"""The oracle itself, against other people's code and closed forms."""

import math

import pytest
import torch
import torchvision
from oracle import (
    LEVELS,
    assert_close,
    attend,
    attention_inputs,
    expected_from,
    pool,
    roi_inputs,
    with_gradients,
)

import rtkernels
from rtkernels.ops.attention.record import grid_sample_attention


def test_attention_is_grid_sample():
    inputs = [x.double() for x in attention_inputs()]
    peer = with_gradients(lambda value, *samples: grid_sample_attention(value, LEVELS, *samples), inputs)
    assert_close(peer, expected_from(attend, inputs))


@pytest.mark.parametrize("aligned", [True, False])
@pytest.mark.parametrize("ratio", [0, 3])
def test_upright_boxes_are_torchvisions(aligned, ratio):
    features, rois = (x.double() for x in roi_inputs(boxes=20))
    rois[:, 5] = 0
    rois[:, 3:5] += 1.5  # torchvision grows small unaligned boxes from a corner, not the centre
    corners = torch.cat([rois[:, :1], rois[:, 1:3] - rois[:, 3:5] / 2, rois[:, 1:3] + rois[:, 3:5] / 2], 1)
    peer = with_gradients(
        lambda x: torchvision.ops.roi_align(x, corners, (3, 2), 0.75, ratio, aligned), [features]
    )
    assert_close(
        peer, expected_from(lambda x: pool(x, rois, scale=0.75, ratio=ratio, aligned=aligned), [features])
    )


@pytest.mark.parametrize("clockwise", [False, True])
@pytest.mark.parametrize("name", ["reference", "auto", "emulator"])
def test_a_map_of_coordinates_gives_back_the_bin_centres(name, clockwise):
    y, x = torch.meshgrid(torch.arange(40.0) + 0.5, torch.arange(50.0) + 0.5, indexing="ij")
    with rtkernels.backend(name):
        found = pool(
            torch.stack([x, y] * 4)[None], torch.tensor([[0, 24, 19, 16, 6, 0.4]]), clockwise=clockwise
        )
    angle = -0.4 if clockwise else 0.4
    v, u = torch.meshgrid(torch.tensor([-2.0, 0, 2]), torch.tensor([-4.0, 4]), indexing="ij")
    expected = [
        24 + u * math.cos(angle) + v * math.sin(angle),
        19 - u * math.sin(angle) + v * math.cos(angle),
    ]
    torch.testing.assert_close(found[0, :2], torch.stack(expected))


def test_the_reference_has_a_right_second_derivative():
    inputs = [
        x.double().requires_grad_()
        for x in attention_inputs(images=1, queries=1, heads=1, channels=1, points=1)
    ]
    with rtkernels.backend("reference"):
        assert torch.autograd.gradgradcheck(attend, inputs, fast_mode=True)
