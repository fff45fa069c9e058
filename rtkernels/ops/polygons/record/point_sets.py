"""The private operators behind mmcv's functions of point sets: their cases and timings."""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial

import torch

from rtkernels.ops.polygons.record.quadri_iou import crowded_points, quadrilaterals
from rtkernels.tune.timing import Contest
from rtkernels.verify.calls import Call
from rtkernels.verify.cases import Case
from rtkernels.verify.record import Kernels, Record

_FUNCTIONS = ("_convex_iou", "_convex_giou", "_min_area_polygons", "_points_in_polygons")


def _call(function: str, sets: torch.Tensor, polygons: torch.Tensor) -> Call:
    first = sets[:, :2] if function == "_points_in_polygons" else sets
    return RECORD.call(function, first, *([] if function == "_min_area_polygons" else [polygons]))


@dataclass(frozen=True, kw_only=True)
class Measurement(Case):
    varying = "polygons", "sets"

    function: str
    sets: int = 67
    polygons: int = 15

    def build(self, random: torch.Generator) -> Call:
        count = self.sets if self.function == "_convex_giou" else self.polygons
        shapes = (crowded_points(n, k, self, random, among=20) for n, k in ((self.sets, 9), (count, 4)))
        return _call(self.function, *shapes)


def _workload(function: str) -> Call:
    """A set for each place of a 1024² image's pyramid, and 100 labels; or 2,048 sets with their targets."""
    paired = function == "_convex_giou"
    shapes = quadrilaterals(2048 if paired else 21_824)
    shares = (4 * torch.randn(len(shapes), 9, 4, generator=torch.Generator().manual_seed(2))).softmax(-1)
    sets = (shares @ shapes.unflatten(1, (4, 2))).flatten(1) + 3
    return _call(function, sets, shapes if paired else quadrilaterals(100, seed=1))


def _contest(device: str, function: str) -> Contest:
    return Contest({"rtkernels": _workload(function).on(device).runner(False)})


RECORD: Record = Record(
    name="point_sets",
    functions=dict.fromkeys(_FUNCTIONS, ()),
    cases=[
        Measurement(function=function, **settings)
        for settings in (
            {"quick": True},
            {"topic": "borders", "placement": "borders"},
            {"topic": "empty inputs", "sets": 0},
        )
        for function in _FUNCTIONS
    ],
    examples=[],  # only their values are promised
    suite="boxes",
    rows=lambda device: {function[1:]: partial(_contest, device, function) for function in _FUNCTIONS},
    kernels=Kernels(package="polygons", passes=(), files="polygon_set_*.cu"),
)
