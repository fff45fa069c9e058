"""The reference under `torch.jit.trace`, which gives a file that plain libtorch runs.

The tracer freezes whatever Python decides, so only references that are known to decide nothing by their
tensors are traced. Loops over data are compiled to TorchScript.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from rtkernels.arrays.recording import cannot_record
from rtkernels.ops.boxes.rules import cut_for
from rtkernels.ops.roi_align.rules import Pooling
from rtkernels.torch.reference import REFERENCES
from rtkernels.torch.reference.boxes import rotated_overlap
from rtkernels.torch.reference.pixels import widest_real

_AS_THEY_ARE = ("ms_deform_attn", "ms_deform_attn_fused")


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


def _roi_align_rotated(features: Sequence[Tensor], rois: Tensor, *settings: Any) -> Tensor:
    real, pooling = widest_real(*features, rois), Pooling(*settings[:-1])
    image, centre, size, angle = rois.to(real).split([1, 2, 2, 1], 1)
    ratio = size.prod(1).clamp(min=0).sqrt() / pooling.finest_scale + 1e-6
    levels = ratio.log2().nan_to_num().clamp(0, len(features) - 1).long()
    scale = size.new_tensor(pooling.scales)[levels].unsqueeze(1)
    centre, size = centre * scale, size * scale
    centre, size = (centre - 0.5, size) if pooling.aligned else (centre, size.clamp(min=1))
    scaled = torch.cat([image, centre, size, -angle if pooling.clockwise else angle], 1)
    maps = [level.to(real) for level in features]
    pooled = _pool_boxes(maps, levels, scaled, pooling.height, pooling.width, pooling.sampling_ratio)
    return pooled.to(features[0].dtype)


@torch.jit.script_if_tracing
def _box_iou_rotated(bboxes1: Tensor, bboxes2: Tensor, mode: str, aligned: bool, clockwise: bool) -> Tensor:
    first, second = bboxes1.double(), bboxes2.double()
    if aligned:
        return rotated_overlap(first, second, mode, clockwise).to(bboxes1.dtype)
    bands = [rotated_overlap(band[:, None], second, mode, clockwise) for band in first.split(32)]
    return torch.cat(bands).to(bboxes1.dtype)


@torch.jit.script_if_tracing
def _greedy(boxes: Tensor, waiting: Tensor, labels: Tensor, cut: float, clockwise: bool) -> Tensor:
    keep = [waiting[:0]]
    while len(waiting) > 0:
        best, waiting = waiting[:1], waiting[1:]
        keep.append(best.clone())
        overlaps = rotated_overlap(boxes[best], boxes[waiting], "iou", clockwise) > cut
        waiting = waiting[~(overlaps & (labels[waiting] == labels[best]))]
    return torch.cat(keep)


def _nms_rotated(
    dets: Tensor, scores: Tensor, threshold: float, labels: Tensor | None, clockwise: bool
) -> Tensor:
    order = scores.sort(descending=True, stable=True).indices
    labels = torch.zeros_like(order) if labels is None else labels.nan_to_num(torch.inf)
    cut = cut_for(threshold, str(dets.dtype).removeprefix("torch."))
    return _greedy(dets.detach().double(), order, labels, cut, clockwise)


_REWRITTEN: dict[str, Callable[..., Any]] = {
    "box_iou_rotated": _box_iou_rotated,
    "nms_rotated": _nms_rotated,
    "roi_align_rotated": _roi_align_rotated,
}


def reference_for_tracing(name: str) -> Callable[..., Any]:
    if name in _AS_THEY_ARE:
        return REFERENCES[name]
    if name not in _REWRITTEN:
        raise cannot_record(f"reference of {name}")
    return _REWRITTEN[name]
