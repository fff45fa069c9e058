"""Rotated IoU and NMS in plain PyTorch."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from rtkernels.ops.boxes.rules import IouArgs, NmsArgs, cut_for

_PAIRS_AT_ONCE = 2**16


def in_float64(tensor: Tensor) -> Tensor:
    return (tensor.cpu() if tensor.is_mps else tensor).double()  # MPS has no float64


def _sound(boxes: Tensor) -> tuple[Tensor, Tensor]:
    """Which boxes can overlap anything; and the boxes, with a harmless one in place of each that cannot."""
    area = boxes[..., 2] * boxes[..., 3]
    sound = boxes.isfinite().all(-1) & (boxes[..., 2] > 0) & (area > 0) & area.isfinite()
    return sound, torch.where(sound[..., None], boxes, 1)


def _clip(x: Tensor, y: Tensor, limit: Tensor) -> tuple[Tensor, Tensor]:
    """Cuts a polygon to |x| <= limit, sliding both ends of each edge along it. That doubles its points."""
    x, y = torch.stack([x, x.roll(-1, -1)], -1), torch.stack([y, y.roll(-1, -1)], -1)
    inside = x.minimum(limit[..., None]).maximum(-limit[..., None])
    run, rise = x.flip(-1) - x, y.flip(-1) - y
    slide = ((inside - x) / torch.where(run == 0, torch.inf, run)).clamp(0, 1)
    return inside.flatten(-2), (y + slide * rise).flatten(-2)


def rotated_overlap(first: Tensor, second: Tensor, mode: str, clockwise: bool) -> Tensor:
    """Of boxes [..., 5] that broadcast: the second is clipped in the first's own frame."""
    (first_sound, first), (second_sound, second) = _sound(first), _sound(second)
    x1, y1, width1, height1, angle1 = first.split(1, -1)
    x2, y2, width2, height2, angle2 = second.split(1, -1)
    turn = 1 if clockwise else -1
    cos1, sin1, cos2, sin2 = angle1.cos(), turn * angle1.sin(), angle2.cos(), turn * angle2.sin()
    cos, sin = cos2 * cos1 + sin2 * sin1, sin2 * cos1 - cos2 * sin1
    corners = torch.tensor([[0.5, 0.5, -0.5, -0.5], [-0.5, 0.5, 0.5, -0.5]]).to(first)
    u, v = width2 * corners[0], height2 * corners[1]
    x = (x2 - x1) * cos1 + (y2 - y1) * sin1 + u * cos - v * sin
    y = (y2 - y1) * cos1 - (x2 - x1) * sin1 + u * sin + v * cos
    x, y = _clip(x, y, width1 / 2)
    y, x = _clip(y, x, height1 / 2)
    # Boxes that lie apart leave an outline along the first's border, whose area is only rounding noise.
    terms = (x + x.roll(-1, -1)) * (y.roll(-1, -1) - y) / 2
    shared, area1, area2 = terms.sum(-1), (width1 * height1)[..., 0], (width2 * height2)[..., 0]
    meet = first_sound & second_sound & (shared > terms.abs().sum(-1) * 2.0**-48)
    shared = torch.where(meet, shared, 0)
    ratio = shared / (area1 if mode == "iof" else area1 + area2 - shared)
    return ratio - (ratio - 1).clamp(min=0).detach()


def in_bands(overlap: Callable[..., Tensor], first: Tensor, second: Tensor, at_once: int) -> Tensor:
    """Each of `first` with each of `second`, about so many pairs at a time."""
    return torch.cat(
        [overlap(band[:, None], second) for band in first.split(max(1, at_once // max(1, len(second))))]
    )


def box_iou_rotated(args: IouArgs[Tensor]) -> Tensor:
    first, second = in_float64(args.bboxes1), in_float64(args.bboxes2)
    overlap = partial(rotated_overlap, mode=args.mode, clockwise=args.clockwise)
    ious = overlap(first, second) if args.aligned else in_bands(overlap, first, second, _PAIRS_AT_ONCE)
    return ious.to(args.bboxes1.dtype).to(args.bboxes1.device)


def ranked(args: NmsArgs[Tensor], device: torch.device) -> tuple[Tensor, Tensor, float]:
    """The boxes' numbers, best first; a label for each box; and the IoU above which one goes."""
    order = args.scores.sort(descending=True, stable=True).indices.to(device)
    labels = torch.zeros_like(order) if args.labels is None else args.labels.to(device).nan_to_num(torch.inf)
    return order, labels, cut_for(args.iou_threshold, str(args.dets.dtype).removeprefix("torch."))


def greedy_nms(args: NmsArgs[Tensor], boxes: Tensor, iou: Callable[..., Tensor]) -> Tensor:
    """`boxes` are the `dets` in the form that `iou` takes."""
    waiting, labels, cut = ranked(args, boxes.device)
    keep = [waiting[:0]]
    while len(waiting):
        best, waiting = waiting[:1], waiting[1:]
        keep.append(best.clone())
        overlaps = iou(boxes[best], boxes[waiting]) > cut
        waiting = waiting[~(overlaps & (labels[waiting] == labels[best]))]
    return torch.cat(keep).to(args.dets.device)


def nms_rotated(args: NmsArgs[Tensor]) -> Tensor:
    iou = partial(rotated_overlap, mode="iou", clockwise=args.clockwise)
    return greedy_nms(args, in_float64(args.dets.detach()), iou)
