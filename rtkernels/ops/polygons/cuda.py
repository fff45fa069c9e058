"""Launches cuda_src/polygons/polygon_*.cu, and nms_*.cu on quadrilaterals."""

from __future__ import annotations

from functools import partial

from rtkernels.ops.boxes import cuda as boxes
from rtkernels.ops.boxes.rules import Pairs
from rtkernels.ops.polygons import rules
from rtkernels.ops.polygons.rules import HullArgs, InsideArgs, RectangleArgs
from rtkernels.runtime.arrays import Array
from rtkernels.runtime.host import Host


def constants(corners: int) -> boxes.Constants:
    return ("CORNERS", corners), ("ROUNDING", rules.ROUNDING), ("CLEARLY_LESS", rules.CLEARLY_LESS)


iou = partial(boxes.iou, polygon=constants(4))
iou_backward = partial(boxes.iou_backward, polygon=constants(4))
nms = partial(boxes.nms, constants=constants(4), fields=rules.QUADRILATERAL.width + 1)


def convex_iou(host: Host, args: HullArgs[Array], ious: Array) -> None:
    boxes.iou(host, Pairs(args.pointsets, args.polygons), ious, constants(9))


def points_in_polygons(host: Host, args: InsideArgs[Array], inside: Array) -> None:
    boxes.iou(host, Pairs(args.points, args.polygons), inside, constants(1))


def _measure(name: str, host: Host, args: HullArgs[Array] | RectangleArgs[Array], results: Array) -> None:
    chosen = boxes.plan(name, host.variant, constants(9), FIRST_T=args[0].dtype, SECOND_T=args[-1].dtype)
    chosen.launch(host, results.shape[0], *args, results.shape[0], results)


convex_giou = partial(_measure, "polygon_set_giou")
min_area_polygons = partial(_measure, "polygon_set_rectangle")
