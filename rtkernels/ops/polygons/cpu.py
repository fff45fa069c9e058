"""The CPU passes. Most are those of ops/boxes, on other shapes, which have no angle to turn either way."""

from __future__ import annotations

from functools import partial

from rtkernels.ops.boxes import cpu as boxes
from rtkernels.ops.boxes.rules import Pairs
from rtkernels.ops.polygons import cpu_kernels as kernels
from rtkernels.ops.polygons.cpu_kernels import Hulls, Points, Quadrilaterals
from rtkernels.ops.polygons.rules import HullArgs, InsideArgs, RectangleArgs
from rtkernels.runtime.arrays import Array
from rtkernels.runtime.host import Host

iou = partial(boxes.iou, shapes=Quadrilaterals)
iou_backward = partial(boxes.aligned, Quadrilaterals)
nms = partial(boxes.nms, shapes=Quadrilaterals)


def convex_iou(host: Host, args: HullArgs[Array], ious: Array) -> None:
    boxes.pairwise(Hulls, Quadrilaterals, host, Pairs(args.pointsets, args.polygons), ious)


def points_in_polygons(host: Host, args: InsideArgs[Array], inside: Array) -> None:
    boxes.pairwise(Points, Quadrilaterals, host, Pairs(args.points, args.polygons), inside)


def convex_giou(host: Host, args: HullArgs[Array], results: Array) -> None:
    sets, polygons = args.pointsets, args.polygons
    arguments = kernels.Sets(sets.address, sets.shape[0], results.address, polygons.address)
    boxes.run_per_box(host, kernels.giou(sets.dtype, polygons.dtype), arguments.length, arguments)


def min_area_polygons(host: Host, args: RectangleArgs[Array], results: Array) -> None:
    arguments = kernels.Sets(args.pointsets.address, results.shape[0], results.address)
    boxes.run_per_box(host, kernels.rectangles(args.pointsets.dtype), arguments.length, arguments)
