"""Rotated NMS: its cases, workloads and peers."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from rtkernels.ops.boxes import plain_form
from rtkernels.ops.boxes.record.iou import crowded_boxes, rotated_boxes
from rtkernels.tune import rows
from rtkernels.tune.timing import Contest
from rtkernels.verify.calls import Call
from rtkernels.verify.cases import Case
from rtkernels.verify.record import Kernels, Record


@dataclass(frozen=True, kw_only=True)
class Suppression(Case):
    varying = ("boxes",)

    boxes: int = 9
    labels: int = 0
    clockwise: bool = True

    def build(self, random: torch.Generator) -> Call:
        scores = torch.randint(50, (self.boxes,), generator=random).to(self.dtype) / 64  # some are equal
        labels = torch.randint(self.labels, (self.boxes,), generator=random) if self.labels else None
        return RECORD.call(
            "nms_rotated", crowded_boxes(self.boxes, self, random), scores, 0.2, labels, self.clockwise
        )


def _detections(count: int, threshold: float, overlapping: bool = False) -> Call:
    # No two scores are equal, since mmcv breaks ties as it pleases.
    scores = torch.randperm(count, generator=torch.Generator().manual_seed(2)) / count
    return RECORD.call("nms_rotated", rotated_boxes(count, overlapping=overlapping), scores, threshold)


def aerial_boxes(count: int) -> Tensor:
    """A scene that grows with the count: objects of 8 to 512 pixels, mostly small, each found twice."""
    random = torch.Generator().manual_seed(3)
    x, y, size, aspect, angle = torch.rand(5, -(-count // 2), generator=random).repeat(1, 2)[:, :count]
    side, size, stretch = 48 * math.sqrt(count), 8 * 64**size**3, 5 ** (aspect / 2)
    boxes = torch.stack([side * x, side * y, size * stretch, size / stretch, (2 * angle - 1) * math.pi], 1)
    scale = torch.stack([size, size, boxes[:, 2], boxes[:, 3], torch.ones(count)], 1)
    return boxes + 0.05 * scale * torch.randn(count, 5, generator=random)


def _scene(device: str, count: int) -> Contest:
    scores = torch.randperm(count, generator=torch.Generator().manual_seed(2)) / count
    call = RECORD.call("nms_rotated", aerial_boxes(count), scores, 0.1).on(device)
    return Contest({"rtkernels": call.runner(False)})


def _contest(device: str, count: int, overlapping: bool = False, with_mmcv: bool = True) -> Contest:
    call = _detections(count, 0.5, overlapping).on(device)
    contenders = {"rtkernels": call.runner(False)}
    if with_mmcv and (mmcv := rows.compiled_mmcv()):
        contenders["mmcv"] = call.runner(False, mmcv.nms_rotated)
    return Contest(contenders, 0)


RECORD: Record = Record(
    name="nms",
    functions={"nms_rotated": ()},
    cases=[
        Suppression(quick=True),
        Suppression(topic="borders", boxes=30, placement="borders", quick=True),
        Suppression(topic="empty inputs", boxes=0, quick=True),
        Suppression(topic="odd sizes", boxes=301, labels=3, clockwise=False, quick=True),
        Suppression(topic="thread order", boxes=131, order=7, quick=True),
        Suppression(topic="other dtypes", boxes=70, dtype=torch.float16),
    ],
    examples=[Suppression(boxes=12, labels=2)],
    selects=True,
    workloads={"nms": partial(_detections, 2048, 0.1)},
    suite="boxes",
    rows=lambda device: {
        "nms scattered": partial(_contest, device, 2048),
        "nms overlapping": partial(_contest, device, 2048, overlapping=True),
        # On a CPU, mmcv would hold this one up for hours.
        "nms 100,000": partial(_contest, device, 100_000, with_mmcv=device != "cpu"),
        "nms aerial 25,000": partial(_scene, device, 25_000),
        "nms aerial 250,000": partial(_scene, device, 250_000),
    },
    kernels=Kernels(
        package="boxes",
        passes=("nms",),
        files="nms_*.cu",
        launch_prefixes=("box_", "nms_"),
        plain_forms=plain_form.NMS,
        typical=[Suppression()],
    ),
)
