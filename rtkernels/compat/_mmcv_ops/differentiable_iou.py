"""mmcv's differentiable IoU, on ours."""

from __future__ import annotations

import torch
from torch import Tensor

import rtkernels
from rtkernels.compat._boundary import replacing


def diff_iou_rotated_2d(box1: Tensor, box2: Tensor) -> Tensor:
    """On our IoU, since mmcv's polygon gains vertices that do not exist when two edges lie in line."""
    dtype = torch.promote_types(torch.result_type(box1, box2), torch.float32)
    boxes = torch.stack(torch.broadcast_tensors(box1, box2)).to(dtype)
    # mmcv intersects the rectangles whatever their sizes' signs, and keeps the signs in the union. That is
    # the only gradient that RTMDet-R's small models get for a box with a negative size.
    areas = boxes[..., 2] * boxes[..., 3]
    first, second = torch.cat([boxes[..., :2], boxes[..., 2:4].abs(), boxes[..., 4:]], dim=-1).flatten(1, -2)
    covered = rtkernels.box_iou_rotated(first, second, mode="iof", aligned=True)
    intersection = covered.view_as(areas[0]) * areas[0].abs()
    return intersection / (areas.sum(0) - intersection)


ADJUSTMENTS = {"mmcv.ops.diff_iou_rotated": replacing(diff_iou_rotated_2d=diff_iou_rotated_2d)}
