"""IoU of quadrilaterals: its cases, workloads and peers."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from rtkernels.ops.boxes import plain_form
from rtkernels.ops.boxes.record.iou import rotated_boxes
from rtkernels.tune import rows
from rtkernels.tune.timing import Contest
from rtkernels.verify.calls import Call
from rtkernels.verify.cases import Case
from rtkernels.verify.record import Kernels, Record


def crowded_points(count: int, points: int, case: Case, random: torch.Generator, among: int = 0) -> Tensor:
    """[count, 2 * points], crowded enough that many overlap. As quadrilaterals they come in both windings:
    convex, concave, and with sides that cross. At the borders a few have no area, or are not finite."""
    centres = torch.rand(count, 1, 2, generator=random) * 2 * math.sqrt(among or count)
    spots = centres + 16 * torch.rand(count, points, 2, generator=random)
    if case.placement != "inside":
        spots[1::7, :, 0], spots[3::7], spots[5::7, 0, 1], spots[6::14, -1, 0] = 9, 8, math.nan, math.inf
    return spots.flatten(1).to(case.dtype)


@dataclass(frozen=True, kw_only=True)
class Overlap(Case):
    varying = "columns", "rows"

    rows: int = 5
    columns: int = 3
    mode: str = "iou"
    aligned: bool = False

    def build(self, random: torch.Generator) -> Call:
        counts = self.rows, self.rows if self.aligned else self.columns
        shapes = [crowded_points(count, 4, self, random, among=self.aligned) for count in counts]
        return RECORD.call("box_iou_quadri", *shapes, self.mode, self.aligned)


def quadrilaterals(count: int, seed: int = 0, overlapping: bool = False) -> Tensor:
    """The corners of `rotated_boxes`. On other shapes mmcv is wrong, and so could not be a peer."""
    x, y, width, height, angle = rotated_boxes(count, seed=seed, overlapping=overlapping).T[..., None]
    u, v = torch.tensor([[-0.5, 0.5, 0.5, -0.5], [-0.5, -0.5, 0.5, 0.5]])
    corners = torch.complex(x, y) + torch.complex(u * width, v * height) * torch.exp(1j * angle)
    return torch.view_as_real(corners).flatten(1)


def _pairs(overlapping: bool = False) -> Call:
    return RECORD.call("box_iou_quadri", *(quadrilaterals(2048, seed, overlapping) for seed in range(2)))


def _contest(device: str, overlapping: bool = False) -> Contest:
    call = _pairs(overlapping).on(device)
    contenders = {"rtkernels": call.runner(False)}
    # On a CPU, mmcv would hold the overlapping ones up for minutes.
    if (device != "cpu" or not overlapping) and (mmcv := rows.compiled_mmcv()):
        contenders["mmcv"] = call.runner(False, mmcv.box_iou_quadri)
    return Contest(contenders, 1e-3)


RECORD: Record = Record(
    name="quadri_iou",
    functions={"box_iou_quadri": ()},
    gradient_flags={"aligned": ("bboxes1", "bboxes2")},
    cases=[
        Overlap(quick=True),
        Overlap(aligned=True, rows=40, quick=True),
        Overlap(topic="borders", rows=15, columns=9, placement="borders", quick=True),
        Overlap(topic="borders", rows=35, aligned=True, placement="borders", mode="iof", quick=True),
        Overlap(topic="empty inputs", rows=0, quick=True),
        Overlap(topic="odd sizes", rows=67, columns=131, mode="iof", quick=True),
        Overlap(topic="thread order", rows=67, columns=35, order=7, quick=True),
        Overlap(topic="other dtypes", dtype=torch.float64, rows=20),
    ],
    examples=[Overlap(rows=7, aligned=True)],
    workloads={"quadri-iou": _pairs},
    suite="boxes",
    rows=lambda device: {
        "quadri iou scattered": partial(_contest, device),
        "quadri iou overlapping": partial(_contest, device, overlapping=True),
    },
    kernels=Kernels(
        package="polygons",
        passes=("iou", "iou_backward"),
        files="polygon_iou_*.cu",
        launch_prefixes=("box_",),
        plain_forms=plain_form.IOU_WITHOUT_ANGLES,
        typical=[Overlap(), Overlap(aligned=True)],
    ),
)
