"""The arguments of the polygon operators, and the constants that their kernels share."""

from __future__ import annotations

from typing import Any

from rtkernels.ops.boxes import rules as boxes
from rtkernels.ops.boxes.rules import Row
from rtkernels.ops.checks import Described, Description, expect_shape

POINT = Row(2, "x, y")
QUADRILATERAL = Row(8, "x, y of four corners")
POINT_SET = Row(18, "x, y of nine points")

# Bounds the rounding error of a shared area, as a share of the upright box in which it was summed.
ROUNDING = 2.0**-48
# Rectangles often tie: an acute triangle has three. A later one must be smaller by more than rounding.
CLEARLY_LESS = 1 - 2.0**-30


def check_iou(first: Described, second: Described, mode: str, aligned: bool) -> Description:
    return boxes.check_iou(first, second, mode, aligned, row=QUADRILATERAL)


def check_nms(*arguments: Any) -> Description:
    return boxes.check_nms(*arguments, row=QUADRILATERAL)


def _check_pairs(name: str, row: Row, first: Described, polygons: Described) -> Description:
    row.check(name, first, first.device)
    QUADRILATERAL.check("polygons", polygons, first.device)
    return Description((first.shape[0], polygons.shape[0]), first.dtype, first.device)


def check_convex_iou(pointsets: Described, polygons: Described) -> Description:
    return _check_pairs("pointsets", POINT_SET, pointsets, polygons)


def check_points(points: Described, polygons: Described) -> Description:
    return _check_pairs("points", POINT, points, polygons)


def check_convex_giou(pointsets: Described, polygons: Described) -> Description:
    count = check_convex_iou(pointsets, polygons).shape[0]
    expect_shape("polygons", polygons, "one for each point set, [N, 8]", (count, QUADRILATERAL.width))
    return Description((count, POINT_SET.width + 1), pointsets.dtype, pointsets.device)


def check_rectangles(pointsets: Described) -> Description:
    POINT_SET.check("pointsets", pointsets, pointsets.device)
    return Description((pointsets.shape[0], QUADRILATERAL.width), pointsets.dtype, pointsets.device)
