"""Launches cuda_src/polygons/polygon_*.cu, and nms_*.cu on quadrilaterals."""

from __future__ import annotations

from rtkernels.ops.boxes import cuda as boxes
from rtkernels.ops.boxes.rules import NmsArgs, Pairs
from rtkernels.ops.polygons import rules
from rtkernels.ops.polygons.rules import HullArgs, InsideArgs, RectangleArgs
from rtkernels.runtime.arrays import Array
from rtkernels.runtime.host import Host


def constants(corners: int) -> boxes.Constants:
    return ("CORNERS", corners), ("ROUNDING", rules.ROUNDING), ("CLEARLY_LESS", rules.CLEARLY_LESS)


def _plan(host: Host, name: str, first: Array, second: Array) -> boxes.Plan:
    return boxes.plan(
        name, host.variant, constants(first.shape[1] // 2), FIRST_T=first.dtype, SECOND_T=second.dtype
    )


def iou(host: Host, pairs: Pairs, ious: Array) -> None:
    first, second = pairs.first, pairs.second
    arguments = first, second, *ious.shape, pairs.over_first, ious
    if len(ious.shape) == 1:
        _plan(host, "polygon_iou_aligned", first, second).launch(host, ious.size, *arguments)
    else:
        _plan(host, "polygon_iou_pairwise", first, second).launch_pairwise(host, ious, *arguments)


def iou_backward(host: Host, pairs: Pairs, *gradients: Array) -> None:
    """`gradients`: the incoming one, then where the two results go."""
    count, chosen = pairs.first.shape[0], _plan(host, "polygon_iou_backward", pairs.first, pairs.second)
    chosen.launch(host, count, pairs.first, pairs.second, count, pairs.over_first, *gradients)


def nms(host: Host, args: NmsArgs[Array]) -> Array:
    return boxes.nms(host, args, constants(4), rules.QUADRILATERAL.width + 1)


def convex_iou(host: Host, args: HullArgs[Array], ious: Array) -> None:
    iou(host, Pairs(args.pointsets, args.polygons), ious)


def points_in_polygons(host: Host, args: InsideArgs[Array], inside: Array) -> None:
    iou(host, Pairs(args.points, args.polygons), inside)


def convex_giou(host: Host, args: HullArgs[Array], results: Array) -> None:
    sets, polygons, count = args.pointsets, args.polygons, results.shape[0]
    _plan(host, "polygon_set_giou", sets, polygons).launch(host, count, sets, polygons, count, results)


def min_area_polygons(host: Host, args: RectangleArgs[Array], results: Array) -> None:
    sets, count = args.pointsets, results.shape[0]
    _plan(host, "polygon_set_rectangle", sets, sets).launch(host, count, sets, count, results)
