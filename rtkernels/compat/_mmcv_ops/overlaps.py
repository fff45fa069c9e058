"""Overlaps of upright boxes, rotated boxes and quadrilaterals, and how mmcv's callers pass those."""

from __future__ import annotations

import functools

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
    left, top, right, bottom = widened(first.detach()).unbind(-1)
    left2, top2, right2, bottom2 = widened(second.detach()).unbind(-1)
    width = (torch.minimum(right, right2) - torch.maximum(left, left2) + offset).clamp(min=0)
    height = (torch.minimum(bottom, bottom2) - torch.maximum(top, top2) + offset).clamp(min=0)
    shared = width * height
    whole = (right - left + offset) * (bottom - top + offset)
    if mode != _IOF:
        whole = whole + (right2 - left2 + offset) * (bottom2 - top2 + offset) - shared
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


FUNCTIONS = (bbox_overlaps, box_iou_rotated, box_iou_quadri)
