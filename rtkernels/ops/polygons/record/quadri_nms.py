"""NMS of quadrilaterals: its cases, workloads and peers."""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial

import torch

from rtkernels.ops.boxes import plain_form
from rtkernels.ops.polygons.record.quadri_iou import crowded_points, quadrilaterals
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

    def build(self, random: torch.Generator) -> Call:
        scores = torch.randint(50, (self.boxes,), generator=random).to(self.dtype) / 64  # some are equal
        labels = torch.randint(self.labels, (self.boxes,), generator=random) if self.labels else None
        return RECORD.call("nms_quadri", crowded_points(self.boxes, 4, self, random), scores, 0.1, labels)


def _detections(count: int, overlapping: bool = False) -> Call:
    # No two scores are equal, since mmcv breaks ties as it pleases.
    scores = torch.randperm(count, generator=torch.Generator().manual_seed(2)) / count
    return RECORD.call("nms_quadri", quadrilaterals(count, overlapping=overlapping), scores, 0.5)


def _contest(device: str, count: int, overlapping: bool = False, with_mmcv: bool = True) -> Contest:
    call = _detections(count, overlapping).on(device)
    contenders = {"rtkernels": call.runner(False)}
    if with_mmcv and (mmcv := rows.compiled_mmcv()):
        contenders["mmcv"] = call.runner(False, mmcv.nms_quadri)
    return Contest(contenders, 0)


RECORD: Record = Record(
    name="quadri_nms",
    functions={"nms_quadri": ()},
    cases=[
        Suppression(quick=True),
        Suppression(topic="borders", boxes=30, placement="borders", quick=True),
        Suppression(topic="empty inputs", boxes=0, quick=True),
        Suppression(topic="odd sizes", boxes=131, labels=2, order=7, quick=True),
    ],
    examples=[Suppression(boxes=12, labels=2)],
    selects=True,
    workloads={"quadri-nms": partial(_detections, 2048)},
    suite="boxes",
    rows=lambda device: {
        "quadri nms scattered": partial(_contest, device, 2048),
        "quadri nms overlapping": partial(_contest, device, 2048, overlapping=True),
        # On a CPU, mmcv would hold this one up for hours.
        "quadri nms 100,000": partial(_contest, device, 100_000, with_mmcv=device != "cpu"),
    },
    kernels=Kernels(
        package="polygons",
        passes=("nms",),
        files="nms_*.cu",
        launch_prefixes=("box_", "nms_"),
        plain_forms=plain_form.NMS_WITHOUT_ANGLES,
        typical=[Suppression()],
    ),
)
