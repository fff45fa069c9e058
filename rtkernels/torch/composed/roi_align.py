"""Rotated RoIAlign as `sample`, for the derivatives of its boxes' gradient."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from rtkernels.ops.checks import expect_at_most
from rtkernels.ops.roi_align.rules import Pooling
from rtkernels.ops.sample import GATHER
from rtkernels.torch.pullback import pull_back
from rtkernels.torch.reference.pixels import widest_real

MAX_SAMPLES = 2**27  # of all boxes, each counting as many as the largest


def _per_bin(size: Tensor, bins: int, ratio: int) -> tuple[Tensor, int]:
    """Each box's samples in a bin along one side, and the most that any has."""
    if ratio > 0:
        return torch.full_like(size, ratio), ratio
    counts = (size.detach() / bins).ceil().clamp(0, MAX_SAMPLES)
    return counts, max(int(counts.max()), 1) if len(counts) else 1


def _along(size: Tensor, bins: int, counts: Tensor, most: int) -> tuple[Tensor, Tensor]:
    """[K, bins, most]: the samples' distances from the centre, and whether the box has them."""
    steps, counts = torch.arange(most, device=size.device), counts[:, None, None]
    places = torch.arange(bins, device=size.device)[:, None] + (steps + 0.5) / counts.clamp(min=1)
    return (places / bins - 0.5) * size[:, None, None], steps < counts


def _pool(call: Any, features: Sequence[Tensor], rois: Tensor, pooling: Pooling) -> Tensor:
    rois = rois.to(widest_real(*features, rois))
    sound = rois.isfinite().all(1)  # on a GPU the others get this far, and have no gradient
    image, *box, angle = torch.where(sound[:, None], rois, 0).unbind(1)
    ratio = (box[2] * box[3]).detach().clamp(min=0).sqrt() / pooling.finest_scale + 1e-6
    level = ratio.log2().floor().clamp(0, len(features) - 1).long()
    scale = torch.tensor(pooling.scales, dtype=rois.dtype, device=rois.device).gather(0, level)
    cx, cy = (x * scale - (0.5 if pooling.aligned else 0) for x in box[:2])
    width, height = (x * scale if pooling.aligned else (x * scale).clamp(min=1) for x in box[2:])

    across, most_across = _per_bin(width, pooling.width, pooling.sampling_ratio)
    down, most_down = _per_bin(height, pooling.height, pooling.sampling_ratio)
    samples = len(rois) * pooling.height * pooling.width * most_across * most_down
    expect_at_most(
        "the number of samples in a second or forward-mode derivative by the boxes", samples, MAX_SAMPLES
    )
    # From here on: [K, bin's row, bin's column, sample's row, sample's column].
    u, has_column = (x[:, None, :, None, :] for x in _along(width, pooling.width, across, most_across))
    v, has_row = (x[:, :, None, :, None] for x in _along(height, pooling.height, down, most_down))
    cx, cy, angle, level, sound, count = (
        x[:, None, None, None, None] for x in (cx, cy, angle, level, sound, across * down)
    )
    cos, sin = angle.cos(), (-angle if pooling.clockwise else angle).sin()
    points = torch.stack([cx + u * cos + v * sin, cy - u * sin + v * cos], -1)
    total: Any = 0
    for index, feature in enumerate(features):
        reads = has_row & has_column & sound & (level == index)
        own = torch.where(reads[..., None], points, math.nan).flatten(3, 4)[:, :, :, None]
        maps = feature.to(rois.dtype).permute(0, 2, 3, 1)[:, :, :, None]
        total = total + call(
            GATHER, maps, own, 1 / count.clamp(min=1), None, image.long(), None, "linear", "skirt", ()
        )
    return total[:, :, :, 0].permute(0, 3, 1, 2)


def roi_align_rotated_box_backward(
    call: Any, grad_output: Tensor, features: Sequence[Tensor], rois: Tensor, *pooling: Any
) -> Tensor:
    return pull_back(lambda boxes: [_pool(call, features, boxes, Pooling(*pooling))], [rois], [grad_output])[
        0
    ]
