"""Overlaps of upright boxes, rotated boxes and quadrilaterals, and how mmcv's callers pass those."""

from __future__ import annotations

import functools
from types import ModuleType

import torch
from torch import Tensor

import rtkernels
from rtkernels import ext
from rtkernels.compat._boundary import overwrite, recordable
from rtkernels.compat._composing import widened, write_by_rows

_IOF = 1


def _first_columns(rows: Tensor, count: int) -> Tensor:
    """mmrotate's mAP leaves the scores attached, mmcv's NMS the labels, and no rows may come in any shape."""
    if rows.dim() == 2 and rows.shape[1] >= count:
        return rows.detach()[:, :count]
    return rows if rows.numel() else rows.reshape(0, count)


def corners(rows: Tensor) -> Tensor:
    return _first_columns(rows, 8)


def rotated_boxes(rows: Tensor) -> Tensor:
    """RTMDet-R's small models regress sizes of either sign, and mmcv asks only that w * h be positive."""
    boxes = _first_columns(rows, 5)
    sizes = boxes[..., 2:4]
    return torch.cat([boxes[..., :2], torch.where(sizes[..., :1] < 0, -sizes, sizes), boxes[..., 4:]], -1)


@recordable
def box_iou_rotated(boxes1: Tensor, boxes2: Tensor, ious: Tensor, mode_flag: int, aligned: bool) -> None:
    ext.box_iou_rotated(rotated_boxes(boxes1), rotated_boxes(boxes2), ious, mode_flag, aligned)


@recordable
def box_iou_quadri(bboxes1: Tensor, bboxes2: Tensor, ious: Tensor, mode_flag: int, aligned: bool) -> None:
    mode = "iof" if mode_flag else "iou"
    overwrite(ious, rtkernels.box_iou_quadri(corners(bboxes1), corners(bboxes2), mode, aligned).flatten())


def _upright(first: Tensor, second: Tensor, mode: int, offset: int) -> Tensor:
    def side(low: Tensor, high: Tensor) -> Tensor:
        return high - low + offset if offset else high - low  # `recordable` allows no `+ 0`

    left, top, right, bottom = widened(first.detach()).unbind(-1)
    left2, top2, right2, bottom2 = widened(second.detach()).unbind(-1)
    width = side(torch.maximum(left, left2), torch.minimum(right, right2)).clamp(min=0)
    height = side(torch.maximum(top, top2), torch.minimum(bottom, bottom2)).clamp(min=0)
    shared = width * height
    whole = side(left, right) * side(top, bottom)
    if mode != _IOF:
        whole = whole + side(left2, right2) * side(top2, bottom2) - shared
    return shared / whole.clamp(min=offset)


@recordable
def bbox_overlaps(
    bboxes1: Tensor, bboxes2: Tensor, ious: Tensor, mode: int, aligned: bool, offset: int
) -> None:
    overlaps = functools.partial(_upright, mode=mode, offset=offset)
    if aligned:
        write_by_rows(ious, overlaps, bboxes1, bboxes2)
    else:
        write_by_rows(ious, functools.partial(overlaps, second=bboxes2), bboxes1[:, None])


def _turned_back(rows: Tensor) -> Tensor:
    boxes = _first_columns(rows, 5)
    return torch.cat([boxes[..., :4], -boxes[..., 4:]], -1)


def _adjust(module: ModuleType) -> None:
    """mmcv negates the angles by writing to an element, which `dynamo=False` loses in a Function."""
    mmcv_overlaps = module.box_iou_rotated

    @functools.wraps(mmcv_overlaps)
    def overlaps(
        bboxes1: Tensor, bboxes2: Tensor, mode: str = "iou", aligned: bool = False, clockwise: bool = True
    ) -> Tensor:
        if not clockwise:
            bboxes1, bboxes2 = _turned_back(bboxes1), _turned_back(bboxes2)
        return mmcv_overlaps(bboxes1, bboxes2, mode, aligned)

    vars(module)["box_iou_rotated"] = overlaps


FUNCTIONS = (bbox_overlaps, box_iou_rotated, box_iou_quadri)
ADJUSTMENTS = {"mmcv.ops.box_iou_rotated": _adjust}
