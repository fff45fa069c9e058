"""The operators on quadrilaterals and on point sets: their cases, workloads and peers."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from rtkernels.ops.boxes import plain_form
from rtkernels.ops.boxes import record as boxes
from rtkernels.verify.calls import Call
from rtkernels.verify.cases import Case
from rtkernels.verify.record import Kernels, Record

# The private operators behind mmcv's functions of point sets.
_MEASURES = ("_convex_iou", "_convex_giou", "_min_area_polygons", "_points_in_polygons")


def crowded_points(count: int, points: int, case: Case, random: torch.Generator, among: int = 0) -> Tensor:
    """[count, 2 * points], crowded enough that many overlap. As quadrilaterals they come in both windings:
    convex, concave, and with sides that cross. At the borders a few have no area, or are not finite."""
    centres = torch.rand(count, 1, 2, generator=random) * 2 * math.sqrt(among or count)
    spots = centres + 16 * torch.rand(count, points, 2, generator=random)
    if case.placement != "inside":
        spots[1::7, :, 0], spots[3::7], spots[5::7, 0, 1], spots[6::14, -1, 0] = 9, 8, math.nan, math.inf
    return spots.flatten(1).to(case.dtype)


class Overlap(boxes.Overlap):
    def build(self, random: torch.Generator) -> Call:
        counts = self.rows, self.rows if self.aligned else self.columns
        shapes = [crowded_points(count, 4, self, random, among=self.aligned) for count in counts]
        return IOU.call("box_iou_quadri", *shapes, self.mode, self.aligned)


class Suppression(boxes.Suppression):
    def build(self, random: torch.Generator) -> Call:
        scores, labels = self.ranks(random)
        return NMS.call("nms_quadri", crowded_points(self.boxes, 4, self, random), scores, 0.1, labels)


def _measure(function: str, sets: Tensor, polygons: Tensor) -> Call:
    first = sets[:, :2] if function == "_points_in_polygons" else sets
    return POINT_SETS.call(function, first, *([] if function == "_min_area_polygons" else [polygons]))


@dataclass(frozen=True, kw_only=True)
class Measurement(Case):
    varying = "polygons", "sets"

    function: str
    sets: int = 67
    polygons: int = 15

    def build(self, random: torch.Generator) -> Call:
        count = self.sets if self.function == "_convex_giou" else self.polygons
        shapes = (crowded_points(n, k, self, random, among=20) for n, k in ((self.sets, 9), (count, 4)))
        return _measure(self.function, *shapes)


def quadrilaterals(count: int, seed: int = 0, overlapping: bool = False) -> Tensor:
    """The corners of `rotated_boxes`. On other shapes mmcv is wrong, and so could not be a peer."""
    x, y, width, height, angle = boxes.rotated_boxes(count, seed=seed, overlapping=overlapping).T[..., None]
    u, v = torch.tensor([[-0.5, 0.5, 0.5, -0.5], [-0.5, -0.5, 0.5, 0.5]])
    corners = torch.complex(x, y) + torch.complex(u * width, v * height) * torch.exp(1j * angle)
    return torch.view_as_real(corners).flatten(1)


def _pairs(overlapping: bool = False) -> Call:
    return IOU.call("box_iou_quadri", *(quadrilaterals(2048, seed, overlapping) for seed in range(2)))


def _detections(count: int = 2048, overlapping: bool = False) -> Call:
    shapes = quadrilaterals(count, overlapping=overlapping)
    return NMS.call("nms_quadri", shapes, boxes.distinct_scores(count), 0.5)


def _point_sets(function: str) -> Call:
    """A set for each place of a 1024² image's pyramid, and 100 labels; or 2,048 sets with their targets."""
    paired = function == "_convex_giou"
    shapes = quadrilaterals(2048 if paired else 21_824)
    shares = (4 * torch.randn(len(shapes), 9, 4, generator=torch.Generator().manual_seed(2))).softmax(-1)
    sets = (shares @ shapes.unflatten(1, (4, 2))).flatten(1) + 3
    return _measure(function, sets, shapes if paired else quadrilaterals(100, seed=1))


IOU: Record = Record(
    name="quadri_iou",
    functions={"box_iou_quadri": ()},
    gradient_flags={"aligned": ("bboxes1", "bboxes2")},
    cases=[*boxes.overlap_cases(Overlap), Overlap(topic="other dtypes", dtype=torch.float64, rows=20)],
    examples=[Overlap(rows=7, aligned=True)],
    workloads={"quadri-iou": _pairs},
    suite="boxes",
    rows=lambda device: {
        "quadri iou scattered": partial(boxes.contest, _pairs, device),
        # On a CPU, mmcv would hold this one up for minutes.
        "quadri iou overlapping": partial(boxes.contest, partial(_pairs, True), device, device != "cpu"),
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
NMS: Record = Record(
    name="quadri_nms",
    functions={"nms_quadri": ()},
    cases=boxes.suppression_cases(Suppression),
    examples=[Suppression(boxes=12, labels=2)],
    selects=True,
    workloads={"quadri-nms": _detections},
    suite="boxes",
    rows=lambda device: {
        "quadri nms scattered": partial(boxes.contest, _detections, device),
        "quadri nms overlapping": partial(boxes.contest, partial(_detections, overlapping=True), device),
        # On a CPU, mmcv would hold this one up for hours.
        "quadri nms 100,000": partial(boxes.contest, partial(_detections, 100_000), device, device != "cpu"),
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
POINT_SETS: Record = Record(
    name="point_sets",
    functions=dict.fromkeys(_MEASURES, ()),
    cases=[
        Measurement(function=function, **settings)
        for settings in (
            {"quick": True},
            {"topic": "borders", "placement": "borders"},
            {"topic": "empty inputs", "sets": 0},
        )
        for function in _MEASURES
    ],
    examples=[],  # only their values are promised
    suite="boxes",
    rows=lambda device: {
        x[1:]: partial(boxes.contest, partial(_point_sets, x), device, False) for x in _MEASURES
    },
    kernels=Kernels(package="polygons", passes=(), files="polygon_set_*.cu"),
)
