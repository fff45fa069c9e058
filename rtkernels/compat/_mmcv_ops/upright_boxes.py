"""NMS and overlaps of upright boxes."""

from __future__ import annotations

import torch
from torch import Tensor

from rtkernels.compat._boundary import overwrite, recordable
from rtkernels.compat._mmcv_ops._shared import torchvision_ops, widened

_IOF = 1


@recordable
def nms(boxes: Tensor, scores: Tensor, iou_threshold: float, offset: int) -> Tensor:
    boxes = widened(boxes)
    if offset:
        boxes = torch.cat([boxes[:, :2], boxes[:, 2:] + offset], dim=1)
    return torchvision_ops().nms(boxes, scores.to(boxes.dtype), iou_threshold)


@recordable
def bbox_overlaps(
    bboxes1: Tensor, bboxes2: Tensor, ious: Tensor, mode: int, aligned: bool, offset: int
) -> None:
    first, second = widened(bboxes1.detach()), widened(bboxes2.detach())
    left, top, right, bottom = (first if aligned else first[:, None]).unbind(-1)
    left2, top2, right2, bottom2 = second.unbind(-1)
    width = (torch.minimum(right, right2) - torch.maximum(left, left2) + offset).clamp(min=0)
    height = (torch.minimum(bottom, bottom2) - torch.maximum(top, top2) + offset).clamp(min=0)
    shared = width * height
    whole = (right - left + offset) * (bottom - top + offset)
    if mode != _IOF:
        whole = whole + (right2 - left2 + offset) * (bottom2 - top2 + offset) - shared
    overwrite(ious, shared / whole.clamp(min=offset))


FUNCTIONS = (nms, bbox_overlaps)
