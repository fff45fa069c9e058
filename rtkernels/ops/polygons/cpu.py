"""The CPU passes. Most are those of ops/boxes, on other shapes, which have no angle to turn either way."""

from __future__ import annotations

from rtkernels.ops.boxes import cpu as boxes
from rtkernels.ops.polygons import cpu_kernels as kernels
from rtkernels.ops.polygons.cpu_kernels import Hulls, Points, Quadrilaterals
from rtkernels.runtime.arrays import Array
from rtkernels.runtime.host import Host


def quadri_iou(host: Host, first: Array, second: Array, over_first: bool, ious: Array) -> None:
    if len(ious.shape) == 1:
        boxes.aligned(Quadrilaterals, host, first, second, over_first, True, ious)
    else:
        boxes.pairwise((Quadrilaterals, Quadrilaterals), host, first, second, over_first, True, ious)


def quadri_iou_backward(host: Host, first: Array, second: Array, over_first: bool, *gradients: Array) -> None:
    """`gradients`: the incoming one, then where the two results go."""
    boxes.aligned(Quadrilaterals, host, first, second, over_first, True, *gradients)


def quadri_nms(host: Host, dets: Array, scores: Array, labels: Array | None, cut: float) -> Array:
    return boxes.nms(host, dets, scores, labels, cut, True, Quadrilaterals)


def convex_iou(host: Host, sets: Array, polygons: Array, ious: Array) -> None:
    boxes.pairwise((Hulls, Quadrilaterals), host, sets, polygons, False, True, ious)


def points_in_polygons(host: Host, points: Array, polygons: Array, inside: Array) -> None:
    boxes.pairwise((Points, Quadrilaterals), host, points, polygons, False, True, inside)


def convex_giou(host: Host, sets: Array, polygons: Array, results: Array) -> None:
    arguments = kernels.Sets(sets.address, sets.shape[0], results.address, polygons.address)
    boxes.run_per_box(host, kernels.giou(sets.dtype, polygons.dtype), arguments.length, arguments)


def min_area_polygons(host: Host, sets: Array, results: Array) -> None:
    arguments = kernels.Sets(sets.address, sets.shape[0], results.address)
    boxes.run_per_box(host, kernels.rectangles(sets.dtype), arguments.length, arguments)
