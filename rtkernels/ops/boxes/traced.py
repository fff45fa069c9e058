"""The references again for `torch.jit.trace`, with their loops over data compiled to TorchScript."""

from __future__ import annotations

import torch
from torch import Tensor

from rtkernels.ops.boxes.reference import ranked, rotated_overlap
from rtkernels.ops.boxes.rules import IouArgs, NmsArgs


@torch.jit.script_if_tracing
def _overlaps(bboxes1: Tensor, bboxes2: Tensor, mode: str, aligned: bool, clockwise: bool) -> Tensor:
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


def box_iou_rotated(args: IouArgs[Tensor]) -> Tensor:
    return _overlaps(args.bboxes1, args.bboxes2, args.mode, args.aligned, args.clockwise)


def nms_rotated(args: NmsArgs[Tensor]) -> Tensor:
    return _greedy(args.dets.detach().double(), *ranked(args, args.dets.device), args.clockwise)
