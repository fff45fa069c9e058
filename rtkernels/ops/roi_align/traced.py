"""The reference again for `torch.jit.trace`, with its loop over the boxes compiled to TorchScript."""

from __future__ import annotations

import math

import torch
from torch import Tensor
from torch.nn import functional

from rtkernels.ops.roi_align.reference import on_their_levels
from rtkernels.ops.roi_align.rules import PoolArgs
from rtkernels.ops.sampling.reference import widest_real


def _offsets(size: Tensor, bins: int, ratio: int) -> Tensor:
    """Along one side of a box, its samples' distances from the centre."""
    count = bins * (ratio if ratio > 0 else max(math.ceil(float(size) / bins), 0))
    return ((torch.arange(count, dtype=size.dtype, device=size.device) + 0.5) / count - 0.5) * size


@torch.jit.script_if_tracing
def _pool_boxes(
    maps: list[Tensor], levels: Tensor, rois: Tensor, height: int, width: int, ratio: int
) -> Tensor:
    """`rois` are in the pixels of their levels, with counter-clockwise angles."""
    pooled = rois.new_zeros(rois.size(0), maps[0].size(1), height, width)
    for row in range(rois.size(0)):
        image, cx, cy, box_width, box_height, angle = rois[row].unbind()
        level = maps[int(levels[row])]
        if not bool(rois[row].isfinite().all()) or not bool((image > -1) & (image < level.size(0))):
            raise ValueError(f"rois[{row}] is not finite, or its batch index is out of range")
        u, v = _offsets(box_width, width, ratio), _offsets(box_height, height, ratio).unsqueeze(1)
        x, y = cx + u * angle.cos() + v * angle.sin(), cy - u * angle.sin() + v * angle.cos()
        if x.numel() > 0 and level.numel() > 0:
            counts = (x >= -1) & (x <= level.size(3)) & (y >= -1) & (y <= level.size(2))
            grid = torch.stack([(2 * x + 1) / level.size(3) - 1, (2 * y + 1) / level.size(2) - 1], 2)
            samples = functional.grid_sample(level[int(image)][None], grid[None], "bilinear", "border", False)
            pooled[row] = functional.adaptive_avg_pool2d(samples[0].masked_fill(~counts, 0), (height, width))
    return pooled


def roi_align_rotated(args: PoolArgs[Tensor]) -> Tensor:
    real, pooling = widest_real(*args.features, args.rois), args.pooling
    maps, boxes = [level.to(real) for level in args.features], on_their_levels(args.rois.to(real), pooling)
    return _pool_boxes(maps, *boxes, *pooling.size, pooling.sampling_ratio).to(args.features[0].dtype)
