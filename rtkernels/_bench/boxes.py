"""Rotated IoU and NMS beside their peers."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

import rtkernels
from rtkernels._bench import peers
from rtkernels._measure.timing import Contest
from rtkernels._measure.workloads import rotated_boxes

_NMS_THRESHOLD = 0.5


def _boxes(count: int, device: str, overlapping: bool = False, seed: int = 0) -> Tensor:
    boxes = rotated_boxes(count, seed=seed)
    if overlapping:  # within 4 × 4, so every box, being at least 7 across, covers the middle
        boxes[:, :2] = 510 + boxes[:, :2] / 256
    return boxes.to(device)


def _iou(device: str, rows: int, columns: int, overlapping: bool = False, with_mmcv: bool = True) -> Contest:
    pair = _boxes(rows, device, overlapping), _boxes(columns, device, overlapping, seed=1)
    contenders = {"rtkernels": partial(rtkernels.box_iou_rotated, *pair)}
    torchvision = peers.optional("torchvision.ops")
    if torchvision and hasattr(torch.ops.torchvision, "box_iou_rotated"):
        # It takes degrees, counter-clockwise.
        turned = [torch.cat([boxes[:, :4], -boxes[:, 4:].rad2deg()], 1) for boxes in pair]
        contenders["torchvision"] = partial(torchvision.box_iou, *turned, fmt="cxcywhr")
    if with_mmcv and (mmcv := peers.compiled_mmcv()):
        contenders["mmcv"] = partial(mmcv.box_iou_rotated, *pair)
    return Contest(contenders, 1e-3)  # torchvision is far off on a few pairs in a million


def _nms(device: str, count: int, overlapping: bool = False, with_mmcv: bool = True) -> Contest:
    boxes = _boxes(count, device, overlapping)
    # No two are equal, since mmcv breaks ties as it pleases.
    scores = (torch.randperm(count, generator=torch.Generator().manual_seed(2)) / count).to(device)
    contenders = {"rtkernels": partial(rtkernels.nms_rotated, boxes, scores, _NMS_THRESHOLD)}
    if with_mmcv and (mmcv := peers.compiled_mmcv()):
        contenders["mmcv"] = partial(mmcv.nms_rotated, boxes, scores, _NMS_THRESHOLD)
    return Contest(contenders, 0)


def _loss(device: str, count: int) -> Contest:
    target = _boxes(count, device)
    noise = torch.randn(count, 5, generator=torch.Generator().manual_seed(2)) * torch.tensor(
        [2, 2, 1, 1, 0.1]
    )
    predicted = (target + noise.to(device)).requires_grad_()

    def step() -> tuple[Tensor, ...]:
        return torch.autograd.grad(
            rtkernels.box_iou_rotated(predicted, target, aligned=True).sum(), predicted
        )

    return Contest({"rtkernels": step})


def contests(device: str) -> dict[str, Callable[[], Contest]]:
    on_gpu = device != "cpu"  # on a CPU, mmcv would hold up the largest rows for minutes or hours
    return {
        "iou scattered": partial(_iou, device, 2048, 2048),
        "iou overlapping": partial(_iou, device, 2048, 2048, overlapping=True),
        "iou anchors": partial(_iou, device, 200_000, 100, with_mmcv=on_gpu),
        "iou loss": partial(_loss, device, 2048),
        "nms scattered": partial(_nms, device, 2048),
        "nms overlapping": partial(_nms, device, 2048, overlapping=True),
        "nms 100,000": partial(_nms, device, 100_000, with_mmcv=on_gpu),
    }
