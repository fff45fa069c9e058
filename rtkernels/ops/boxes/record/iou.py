"""Rotated IoU: its cases, workloads and peers."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

import rtkernels
from rtkernels.ops.boxes import plain_form
from rtkernels.tune import rows
from rtkernels.tune.timing import Contest
from rtkernels.verify.calls import Call
from rtkernels.verify.cases import Case
from rtkernels.verify.record import Kernels, Record


def crowded_boxes(count: int, case: Case, random: torch.Generator) -> Tensor:
    """Crowded enough that many overlap. At the borders: none of a few has an area, and one is not finite."""
    unit = torch.rand(count, 5, generator=random)
    field = 4 * math.sqrt(count)
    boxes = unit * torch.tensor([field, field, 12, 8, 8]) + torch.tensor([0, 0, 6, 4, -4])
    if case.placement != "inside":
        boxes[1::7, 2], boxes[3::7, 3], boxes[5::7, 0] = 0, -1, math.nan
    return boxes.to(case.dtype)


@dataclass(frozen=True, kw_only=True)
class Overlap(Case):
    varying = "columns", "rows"

    rows: int = 5
    columns: int = 3
    mode: str = "iou"
    aligned: bool = False
    clockwise: bool = True

    def build(self, random: torch.Generator) -> Call:
        boxes = [
            crowded_boxes(n, self, random) for n in (self.rows, self.rows if self.aligned else self.columns)
        ]
        return RECORD.call("box_iou_rotated", *boxes, self.mode, self.aligned, self.clockwise)


def rotated_boxes(count: int, largest: float = 112, seed: int = 0, overlapping: bool = False) -> Tensor:
    """[count, 5]: centres uniform in 1024², size log-uniform from 16, aspect up to 5, any angle."""
    x, y, size, aspect, angle = torch.rand(5, count, generator=torch.Generator().manual_seed(seed))
    size, stretch = 16 * (largest / 16) ** size, 5 ** (aspect / 2)
    # Overlapping ones lie within 4 × 4, so every box, being at least 7 across, covers the middle.
    x, y = (510 + 4 * x, 510 + 4 * y) if overlapping else (1024 * x, 1024 * y)
    return torch.stack([x, y, size * stretch, size / stretch, (2 * angle - 1) * math.pi], 1)


def _pairs(first: int = 2048, second: int = 2048, overlapping: bool = False) -> Call:
    boxes = [rotated_boxes(n, seed=seed, overlapping=overlapping) for seed, n in enumerate((first, second))]
    return RECORD.call("box_iou_rotated", *boxes)


def _contest(
    device: str, first: int, second: int, overlapping: bool = False, with_mmcv: bool = True
) -> Contest:
    call = _pairs(first, second, overlapping).on(device)
    contenders = {"rtkernels": call.runner(False)}
    if (torchvision := rows.optional("torchvision.ops")) and hasattr(
        torch.ops.torchvision, "box_iou_rotated"
    ):
        # It takes degrees, counter-clockwise.
        turned = call.map(lambda boxes: torch.cat([boxes[:, :4], -boxes[:, 4:].rad2deg()], 1))
        contenders["torchvision"] = turned.runner(False, partial(torchvision.box_iou, fmt="cxcywhr"))
    if with_mmcv and (mmcv := rows.compiled_mmcv()):
        contenders["mmcv"] = call.runner(False, mmcv.box_iou_rotated)
    return Contest(contenders, 1e-3)  # torchvision is far off on a few pairs in a million


def _loss(device: str, count: int) -> Contest:
    target = rotated_boxes(count).to(device)
    noise = torch.randn(count, 5, generator=torch.Generator().manual_seed(2)).to(device)
    predicted = (target + noise * noise.new_tensor([2, 2, 1, 1, 0.1])).requires_grad_()
    overlap = partial(rtkernels.box_iou_rotated, predicted, target, aligned=True)
    return Contest({"rtkernels": lambda: torch.autograd.grad(overlap().sum(), predicted)})


RECORD: Record = Record(
    name="iou",
    functions={"box_iou_rotated": ()},
    gradient_flags={"aligned": ("bboxes1", "bboxes2")},
    cases=[
        Overlap(quick=True),
        Overlap(aligned=True, rows=40, quick=True),
        Overlap(topic="borders", rows=15, columns=9, placement="borders", quick=True),
        Overlap(topic="borders", rows=15, aligned=True, placement="borders", mode="iof", quick=True),
        Overlap(topic="empty inputs", rows=0, quick=True),
        Overlap(topic="odd sizes", rows=67, columns=131, mode="iof", clockwise=False, quick=True),
        Overlap(topic="thread order", rows=67, columns=35, order=7, quick=True),
        Overlap(topic="other dtypes", dtype=torch.float16),
        Overlap(topic="other dtypes", dtype=torch.float64, aligned=True, rows=40),
    ],
    examples=[Overlap(rows=7, columns=4, mode="iof", clockwise=False), Overlap(rows=7, aligned=True)],
    workloads={"iou": _pairs},
    suite="boxes",
    rows=lambda device: {
        "iou scattered": partial(_contest, device, 2048, 2048),
        "iou overlapping": partial(_contest, device, 2048, 2048, overlapping=True),
        # On a CPU, mmcv would hold this one up for minutes.
        "iou anchors": partial(_contest, device, 200_000, 100, with_mmcv=device != "cpu"),
        "iou loss": partial(_loss, device, 2048),
    },
    kernels=Kernels(
        package="boxes",
        passes=("iou", "iou_backward"),
        files="box_iou_*.cu",
        launch_prefixes=("box_",),
        typical=[Overlap(), Overlap(aligned=True)],
        plain_forms=plain_form.IOU,
    ),
)
