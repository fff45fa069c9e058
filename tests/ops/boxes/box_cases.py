"""Boxes to test on, and shapely as the oracle."""

import math

import numpy as np
import pytest
import torch

# Two float32 boxes and their exact IoU. Nearly all come from public bug reports on other libraries.
AWKWARD_PAIRS = {
    "apart; they overlap if the angle sign is wrong": (
        [160.0, 153.0, 230.0, 23.0, 0.6457718],
        [190.0, 127.0, 80.0, 21.0, 0.80285144],
        0.0,
    ),
    "nearly the same box": (
        [296.66202, 458.73883, 23.51573, 47.677002, -0.001535046],
        [296.66202, 458.73883, 23.51573, 47.67702, -0.0015350345],
        0.999999588260531,
    ),
    "the same box": (
        [0.0, 0.0, 180.64223, 136.36337, 0.95596486],
        [0.0, 0.0, 180.64223, 136.36337, 0.95596486],
        1.0,
    ),
    "collinear edges, narrower": (
        [339.15, 230.95, 308.21835, 33.123466, 1.5331517],
        [339.15, 230.95, 295.21835, 33.123466, 1.5331517],
        0.9578221093519718,
    ),
    "collinear edges, wider": (
        [339.15, 230.95, 308.21835, 33.123466, 1.5331517],
        [339.15, 230.95, 311.21835, 33.123466, 1.5331517],
        0.9903604656715633,
    ),
    "a sliver": (
        [135.07, 406.72, 7.9445e-07, 1971.1, 1.7708],
        [151.008, 436.2173, 302.0159, 313.7347, 3.1184],
        2.5966447704271695e-09,
    ),
    "crossed at the centre": (
        [0.0, 0.0, 5.0, 10.0, 0.5235988],
        [0.0, 0.0, 10.0, 5.0, 1.0471976],
        0.40582742435736885,
    ),
    "near duplicates that float16 NMS kept": (
        [233.25, 276.0, 160.0, 50.625, -3.0371094],
        [233.625, 276.75, 160.875, 52.65625, -2.9980469],
        0.9252786734759827,
    ),
    "a box of almost no size": (
        [903.34, 1034.4, 1.81e-07, 1e-07, -0.312],
        [215.25, 75.75, 33.204, 12.649, 0.32175],
        0.0,
    ),
    "the same long box": (
        [672.4067, 290.7776, 791.0275, 38.9333, 0.59594965],
        [672.4067, 290.7776, 791.0275, 38.9333, 0.59594965],
        1.0,
    ),
    "a few pixels wide": (
        [46.83, 44.03, 3.9, 1.63, 0.0],
        [46.83, 44.03, 1.63, 3.9, 1.45],
        0.8548337171420903,
    ),
    "a shared corner and two shared edges": (
        [4.0, 5.0, 8.0, 10.0, 0.0],
        [3.0, 4.0, 6.0, 8.0, 0.0],
        0.6,
    ),
}


def random_boxes(count, extent=60, seed=0, dtype=torch.float32):
    rng = np.random.default_rng(seed)
    columns = (
        rng.uniform(0, extent, (count, 2)),
        rng.uniform(3, 30, (count, 2)),
        rng.uniform(-4, 4, (count, 1)),
    )
    return torch.tensor(np.hstack(columns), dtype=dtype)


def lattice_boxes(count, seed=0):
    """Whole numbers and eighth turns: many equal boxes, shared edges and IoUs that are simple fractions."""
    rng = np.random.default_rng(seed)
    angles = rng.choice([0, 0, 0, 1, 2, 4], (count, 1)) * math.pi / 4
    return torch.tensor(np.hstack([rng.integers(0, 6, (count, 2)), rng.integers(1, 5, (count, 2)), angles]))


def _corners(boxes, origin):
    x, y, width, height, angle = (boxes[..., i, None] for i in range(5))
    u, v = width * [0.5, 0.5, -0.5, -0.5], height * [-0.5, 0.5, 0.5, -0.5]
    x, y = x - origin[..., :1], y - origin[..., 1:2]
    corners = x + u * np.cos(angle) - v * np.sin(angle), y + u * np.sin(angle) + v * np.cos(angle)
    return np.stack(corners, -1)


def exact_iou(first, second, mode="iou"):
    """Of clockwise boxes [..., 5] that broadcast, in float64."""
    first, second = np.broadcast_arrays(*(boxes.detach().cpu().double().numpy() for boxes in (first, second)))
    shapely = pytest.importorskip("shapely")  # the GPU script runs where the dev extra is not installed
    outlines = [shapely.polygons(_corners(boxes, first)) for boxes in (first, second)]
    shared = shapely.area(shapely.intersection(*outlines))
    areas = [boxes[..., 2] * boxes[..., 3] for boxes in (first, second)]
    return torch.tensor(shared / (areas[0] if mode == "iof" else areas[0] + areas[1] - shared))


def greedy(ious, scores, threshold, labels=None):
    """NMS as it is defined, from a matrix of IoUs."""
    beats = (ious > threshold).cpu().numpy()
    if labels is not None:
        beats &= (labels[:, None] == labels).cpu().numpy()
    keep, scores = [], scores.tolist()
    for index in sorted(range(len(scores)), key=lambda i: (-scores[i], i)):
        if not beats[keep, index].any():
            keep.append(index)
    return keep


def assert_near(found, expected, tolerance):
    torch.testing.assert_close(found.cpu().double(), expected.cpu().double(), rtol=0, atol=tolerance)
