"""The arguments of the polygon operators, and the constants that their kernels share."""

from __future__ import annotations

from typing import Generic

from typing_extensions import NamedTuple

from rtkernels.ops.arguments import T
from rtkernels.ops.boxes.rules import Row
from rtkernels.ops.checks import Described, Description, expect_shape

POINT = Row(2, "x, y")
QUADRILATERAL = Row(8, "x, y of four corners")
POINT_SET = Row(18, "x, y of nine points")

# Bounds the rounding error of a shared area, as a share of the upright box in which it was summed.
ROUNDING = 2.0**-48
# Rectangles often tie: an acute triangle has three. A later one must be smaller by more than rounding.
CLEARLY_LESS = 1 - 2.0**-30


class QuadriIouArgs(NamedTuple, Generic[T]):
    """This and the next two are the records of ops/boxes, without `clockwise`."""

    bboxes1: T
    bboxes2: T
    mode: str
    aligned: bool


class QuadriIouBackwardArgs(NamedTuple, Generic[T]):
    grad_output: T
    bboxes1: T
    bboxes2: T
    mode: str


class QuadriNmsArgs(NamedTuple, Generic[T]):
    dets: T
    scores: T
    iou_threshold: float
    labels: T | None


class HullArgs(NamedTuple, Generic[T]):
    pointsets: T
    polygons: T


class RectangleArgs(NamedTuple, Generic[T]):
    pointsets: T


class InsideArgs(NamedTuple, Generic[T]):
    points: T
    polygons: T


def _check_pairs(name: str, row: Row, first: Described, polygons: Described) -> Description:
    row.check(name, first, first.device)
    QUADRILATERAL.check("polygons", polygons, first.device)
    return Description((first.shape[0], polygons.shape[0]), first.dtype, first.device)


def check_convex_iou(args: HullArgs[Described]) -> Description:
    return _check_pairs("pointsets", POINT_SET, args.pointsets, args.polygons)


def check_points(args: InsideArgs[Described]) -> Description:
    return _check_pairs("points", POINT, args.points, args.polygons)


def check_convex_giou(args: HullArgs[Described]) -> Description:
    count = check_convex_iou(args).shape[0]
    expect_shape("polygons", args.polygons, "one for each point set, [N, 8]", (count, QUADRILATERAL.width))
    return Description((count, POINT_SET.width + 1), args.pointsets.dtype, args.pointsets.device)


def check_rectangles(args: RectangleArgs[Described]) -> Description:
    POINT_SET.check("pointsets", sets := args.pointsets, sets.device)
    return Description((sets.shape[0], QUADRILATERAL.width), sets.dtype, sets.device)
