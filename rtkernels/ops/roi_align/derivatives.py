"""Rotated RoIAlign as `sample`, for the derivatives of its boxes' gradient."""

from __future__ import annotations

import math
from functools import partial
from typing import Any

import torch
from torch import Tensor

from rtkernels.ops.checks import expect_at_most
from rtkernels.ops.declaration import Caller
from rtkernels.ops.roi_align.reference import on_their_levels
from rtkernels.ops.roi_align.rules import BoxBackwardArgs
from rtkernels.ops.sample import GATHER, GatherArgs, Where
from rtkernels.ops.sampling.reference import widest_real
from rtkernels.torch.pullback import gradients_by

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


def _pool(call: Caller, args: BoxBackwardArgs[Tensor]) -> Tensor:
    rois, pooling = args.rois.to(widest_real(*args.features, args.rois)), args.pooling
    sound = rois.isfinite().all(1)  # on a GPU the others get this far, and have no gradient
    level, boxes = on_their_levels(torch.where(sound[:, None], rois, 0), pooling)
    image, cx, cy, width, height, angle = boxes.unbind(1)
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
    cos, sin = angle.cos(), angle.sin()
    points = torch.stack([cx + u * cos + v * sin, cy - u * sin + v * cos], -1)
    total: Any = 0
    for index, feature in enumerate(args.features):
        reads = has_row & has_column & sound & (level == index)
        own = torch.where(reads[..., None], points, math.nan).flatten(3, 4)[:, :, :, None]
        maps = feature.to(rois.dtype).permute(0, 2, 3, 1)[:, :, :, None]
        where = Where(own, 1 / count.clamp(min=1), batch=image.long(), border="skirt")
        total = total + call(GATHER, GatherArgs(maps, where))
    return total[:, :, :, 0].permute(0, 3, 1, 2)


def roi_align_rotated_box_backward(call: Caller, args: BoxBackwardArgs[Tensor]) -> Tensor:
    return gradients_by(["rois"], partial(_pool, call), args, args.grad_output)[0]
