"""Rotated IoU and NMS: their cases, workloads and peers."""

from __future__ import annotations

import math
from collections.abc import Callable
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
        return IOU.call("box_iou_rotated", *boxes, self.mode, self.aligned, self.clockwise)


@dataclass(frozen=True, kw_only=True)
class Suppression(Case):
    varying = ("boxes",)

    boxes: int = 9
    labels: int = 0
    clockwise: bool = True

    def ranks(self, random: torch.Generator) -> tuple[Tensor, Tensor | None]:
        """Scores, of which some are equal, and labels."""
        scores = torch.randint(50, (self.boxes,), generator=random).to(self.dtype) / 64
        return scores, torch.randint(self.labels, (self.boxes,), generator=random) if self.labels else None

    def build(self, random: torch.Generator) -> Call:
        (scores, labels), boxes = self.ranks(random), crowded_boxes(self.boxes, self, random)
        return NMS.call("nms_rotated", boxes, scores, 0.2, labels, self.clockwise)


def overlap_cases(kind: type[Overlap]) -> list[Case]:
    return [
        kind(quick=True),
        kind(aligned=True, rows=40, quick=True),
        kind(topic="borders", rows=15, columns=9, placement="borders", quick=True),
        kind(topic="borders", rows=35, aligned=True, placement="borders", mode="iof", quick=True),
        kind(topic="empty inputs", rows=0, quick=True),
        kind(topic="odd sizes", rows=67, columns=131, mode="iof", clockwise=False, quick=True),
        kind(topic="thread order", rows=67, columns=35, order=7, quick=True),
    ]


def suppression_cases(kind: type[Suppression]) -> list[Case]:
    return [
        kind(quick=True),
        kind(topic="borders", boxes=30, placement="borders", quick=True),
        kind(topic="empty inputs", boxes=0, quick=True),
        kind(topic="odd sizes", boxes=301, labels=3, clockwise=False, quick=True),
        kind(topic="thread order", boxes=131, order=7, quick=True),
    ]


def rotated_boxes(count: int, largest: float = 112, seed: int = 0, overlapping: bool = False) -> Tensor:
    """[count, 5]: centres uniform in 1024², size log-uniform from 16, aspect up to 5, any angle."""
    x, y, size, aspect, angle = torch.rand(5, count, generator=torch.Generator().manual_seed(seed))
    size, stretch = 16 * (largest / 16) ** size, 5 ** (aspect / 2)
    # Overlapping ones lie within 4 × 4, so every box, being at least 7 across, covers the middle.
    x, y = (510 + 4 * x, 510 + 4 * y) if overlapping else (1024 * x, 1024 * y)
    return torch.stack([x, y, size * stretch, size / stretch, (2 * angle - 1) * math.pi], 1)


def aerial_boxes(count: int) -> Tensor:
    """A scene that grows with the count: objects of 8 to 512 pixels, mostly small, each found twice."""
    random = torch.Generator().manual_seed(3)
    x, y, size, aspect, angle = torch.rand(5, -(-count // 2), generator=random).repeat(1, 2)[:, :count]
    side, size, stretch = 48 * math.sqrt(count), 8 * 64**size**3, 5 ** (aspect / 2)
    boxes = torch.stack([side * x, side * y, size * stretch, size / stretch, (2 * angle - 1) * math.pi], 1)
    scale = torch.stack([size, size, boxes[:, 2], boxes[:, 3], torch.ones(count)], 1)
    return boxes + 0.05 * scale * torch.randn(count, 5, generator=random)


def distinct_scores(count: int) -> Tensor:
    """No two are equal, since mmcv breaks ties as it pleases."""
    return torch.randperm(count, generator=torch.Generator().manual_seed(2)) / count


def _pairs(first: int = 2048, second: int = 2048, overlapping: bool = False) -> Call:
    boxes = [rotated_boxes(n, seed=seed, overlapping=overlapping) for seed, n in enumerate((first, second))]
    return IOU.call("box_iou_rotated", *boxes)


def _detections(count: int, threshold: float = 0.5, overlapping: bool = False) -> Call:
    return NMS.call(
        "nms_rotated", rotated_boxes(count, overlapping=overlapping), distinct_scores(count), threshold
    )


def _scene(count: int) -> Call:
    return NMS.call("nms_rotated", aerial_boxes(count), distinct_scores(count), 0.1)


def contest(build: Callable[[], Call], device: str, with_mmcv: bool = True) -> Contest:
    call = build().on(device)
    contenders, torchvision = {"rtkernels": call.runner(False)}, rows.optional("torchvision.ops")
    if call.function == "box_iou_rotated" and torchvision and hasattr(torch.ops.torchvision, call.function):
        # It takes degrees, counter-clockwise.
        turned = call.map(lambda boxes: torch.cat([boxes[:, :4], -boxes[:, 4:].rad2deg()], 1))
        contenders["torchvision"] = turned.runner(False, partial(torchvision.box_iou, fmt="cxcywhr"))
    if with_mmcv and (mmcv := rows.compiled_mmcv()):
        contenders["mmcv"] = call.runner(False, getattr(mmcv, call.function))
    # torchvision's IoU is far off on a few pairs in a million.
    return Contest(contenders, 0 if call.function.startswith("nms") else 1e-3)


def _loss(device: str, count: int) -> Contest:
    target = rotated_boxes(count).to(device)
    noise = torch.randn(count, 5, generator=torch.Generator().manual_seed(2)).to(device)
    predicted = (target + noise * noise.new_tensor([2, 2, 1, 1, 0.1])).requires_grad_()
    overlap = partial(rtkernels.box_iou_rotated, predicted, target, aligned=True)
    return Contest({"rtkernels": lambda: torch.autograd.grad(overlap().sum(), predicted)})


IOU: Record = Record(
    name="iou",
    functions={"box_iou_rotated": ()},
    gradient_flags={"aligned": ("bboxes1", "bboxes2")},
    cases=[
        *overlap_cases(Overlap),
        Overlap(topic="other dtypes", dtype=torch.float16),
        Overlap(topic="other dtypes", dtype=torch.float64, aligned=True, rows=40),
    ],
    examples=[Overlap(rows=7, columns=4, mode="iof", clockwise=False), Overlap(rows=7, aligned=True)],
    workloads={"iou": _pairs},
    suite="boxes",
    rows=lambda device: {
        "iou scattered": partial(contest, _pairs, device),
        "iou overlapping": partial(contest, partial(_pairs, overlapping=True), device),
        # On a CPU, mmcv would hold this one up for minutes.
        "iou anchors": partial(contest, partial(_pairs, 200_000, 100), device, device != "cpu"),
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
NMS: Record = Record(
    name="nms",
    functions={"nms_rotated": ()},
    cases=[*suppression_cases(Suppression), Suppression(topic="other dtypes", boxes=70, dtype=torch.float16)],
    examples=[Suppression(boxes=12, labels=2)],
    selects=True,
    workloads={"nms": partial(_detections, 2048, 0.1)},
    suite="boxes",
    rows=lambda device: {
        "nms scattered": partial(contest, partial(_detections, 2048), device),
        "nms overlapping": partial(contest, partial(_detections, 2048, overlapping=True), device),
        # On a CPU, mmcv would hold this one up for hours.
        "nms 100,000": partial(contest, partial(_detections, 100_000), device, device != "cpu"),
        "nms aerial 25,000": partial(contest, partial(_scene, 25_000), device, with_mmcv=False),
        "nms aerial 250,000": partial(contest, partial(_scene, 250_000), device, with_mmcv=False),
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
