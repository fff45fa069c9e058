"""Rotated RoIAlign in plain PyTorch, a box at a time."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from rtkernels.ops.roi_align.rules import PoolArgs, Pooling, bad_roi, level_of
from rtkernels.ops.sampling.reference import interpolate, laid_out_as, widest_real
from rtkernels.runtime.route import current_filter


def _sample_offsets(
    size: Tensor, bins: int, ratio: int, middle: float, radius: float
) -> tuple[Tensor, Tensor, int]:
    """Along one side: the samples' distances from the centre, their bins, and the samples per bin.

    Adaptive samples further than `radius` from `middle` are left out.
    """
    extent = size.item()
    per_bin = ratio if ratio > 0 else max(math.ceil(extent / bins), 0)
    first, end = 0, bins * per_bin
    if ratio <= 0 < per_bin:
        first, end = (
            min(max(round((bound / extent + 0.5) * end) + slack, 0), end)
            for bound, slack in ((middle - radius, -1), (middle + radius, 1))
        )
    start = first + 0.5 - bins * per_bin / 2
    steps = torch.arange(end - first, device=size.device, dtype=size.dtype) + start
    owners = torch.tensor([i // per_bin for i in range(first, end)], device=size.device, dtype=torch.long)
    return steps * (size / max(bins * per_bin, 1)), owners, per_bin


def _pool_box(image: Tensor, box: Tensor, scale: float, pooling: Pooling) -> Tensor:
    """image [H, W, C] and box (cx, cy, w, h, radians) to [C, h, w]."""
    height, width, channels = image.shape
    cx, cy = box[:2] * scale - (0.5 if pooling.aligned else 0)
    box_width, box_height = box[2:4] * scale if pooling.aligned else (box[2:4] * scale).clamp(min=1)
    angle = -box[4] if pooling.clockwise else box[4]
    cos, sin = angle.cos(), angle.sin()
    to_x, to_y, radius = width / 2 - cx, height / 2 - cy, math.hypot(width, height) / 2 + 2
    if filter := current_filter():
        radius += min(2 * max(map(filter.reach, (filter.border_x, filter.border_y))), 1e18)
    map_u, map_v = (to_x * cos - to_y * sin).item(), (to_x * sin + to_y * cos).item()
    u, columns, across = _sample_offsets(box_width, pooling.width, pooling.sampling_ratio, map_u, radius)
    v, rows, down = _sample_offsets(box_height, pooling.height, pooling.sampling_ratio, map_v, radius)
    x, y = cx + u * cos + v[:, None] * sin, cy - u * sin + v[:, None] * cos
    counts = (x >= -1) & (x <= width) & (y >= -1) & (y <= height)
    samples = interpolate(image[None], x[None], y[None], counts[None], clamped=True)[0].flatten(0, 1)
    sums = image.new_zeros(pooling.height * pooling.width, channels)
    sums = sums.index_add(0, (rows[:, None] * pooling.width + columns).flatten(), samples)
    return (sums / float(max(across * down, 1))).T.unflatten(1, pooling.size)


def roi_align_rotated(args: PoolArgs[Tensor]) -> Tensor:
    features, rois, pooling = args.features, args.rois, args.pooling
    real, images = widest_real(*features, rois), features[0].shape[0]
    maps = [feature.to(real).permute(0, 2, 3, 1) for feature in features]
    # An empty sum of every input, so that those that no box reads get a zero gradient.
    zero = torch.stack([tensor[:0].sum() for tensor in (*maps, rois.to(real))]).sum()
    pooled = [zero.expand(0, features[0].shape[1], *pooling.size)]
    for row, roi in enumerate(rois.to(real)):
        values = [x.item() for x in roi]  # older torch has no `tolist` under `torch.func`
        if not all(map(math.isfinite, values)) or not -1 < values[0] < images:
            raise bad_roi(row, values, images)
        level = level_of(math.sqrt(max(values[3] * values[4], 0)), pooling, int)
        image = maps[level][int(values[0])]
        pooled.append(_pool_box(image, roi[1:], pooling.spatial_scales[level], pooling)[None])
    return laid_out_as(features[0], torch.cat(pooled) + zero)


def on_their_levels(rois: Tensor, pooling: Pooling) -> tuple[Tensor, Tensor]:
    """Each box's level; and the boxes in the pixels of their levels, with counter-clockwise angles."""
    image, centre, size, angle = rois.split([1, 2, 2, 1], 1)
    levels = level_of(size.detach().prod(1).sqrt(), pooling, Tensor.long)
    scales = torch.tensor(pooling.spatial_scales, dtype=rois.dtype, device=rois.device)
    scale = scales.gather(0, levels)[:, None]
    centre, size = centre * scale, size * scale
    centre, size = (centre - 0.5, size) if pooling.aligned else (centre, size.clamp(min=1))
    return levels, torch.cat([image, centre, size, -angle if pooling.clockwise else angle], 1)
