"""Overlap and NMS of 3-D boxes seen from above. A box is x, y, z, length, width, height, heading."""

from __future__ import annotations

import torch
from torch import Tensor

import rtkernels
from rtkernels.compat._boundary import recordable
from rtkernels.compat._composing import widened, write_by_rows


def _footprints(boxes: Tensor) -> Tensor:
    if boxes.shape[1:] != (7,):
        raise ValueError(f"boxes have shape {tuple(boxes.shape)}; expected [N, 7]")
    return widened(boxes.detach()[:, [0, 1, 3, 4, 6]])


@recordable
def iou3d_boxes_overlap_bev_forward(boxes_a: Tensor, boxes_b: Tensor, ans_overlap: Tensor) -> None:
    second = _footprints(boxes_b)

    def shared_areas(first: Tensor) -> Tensor:
        return rtkernels.box_iou_rotated(first, second, "iof") * (first[:, 2:3] * first[:, 3:4])

    write_by_rows(ans_overlap, shared_areas, _footprints(boxes_a))


def _keep(footprints: Tensor, keep: Tensor, keep_num: Tensor, threshold: float) -> None:
    # The boxes come sorted, and among equal scores the first wins.
    _, kept = rtkernels.nms_rotated(footprints, torch.zeros_like(footprints[:, 0]), threshold)
    keep[: len(kept)] = kept
    keep_num.fill_(len(kept))


def iou3d_nms3d_forward(boxes: Tensor, keep: Tensor, keep_num: Tensor, nms_overlap_thresh: float) -> None:
    _keep(_footprints(boxes), keep, keep_num, nms_overlap_thresh)


def iou3d_nms3d_normal_forward(
    boxes: Tensor, keep: Tensor, keep_num: Tensor, nms_overlap_thresh: float
) -> None:
    upright = torch.nn.functional.pad(_footprints(boxes)[:, :4], (0, 1))
    _keep(upright, keep, keep_num, nms_overlap_thresh)


FUNCTIONS = (iou3d_boxes_overlap_bev_forward, iou3d_nms3d_forward, iou3d_nms3d_normal_forward)
