"""Launches cuda_src/polygons/polygon_*.cu, and nms_*.cu on quadrilaterals."""

from __future__ import annotations

from rtkernels.ops.boxes import cuda as boxes
from rtkernels.ops.polygons import rules
from rtkernels.runtime.arrays import Array
from rtkernels.runtime.host import Host


def constants(corners: int) -> boxes.Constants:
    return ("CORNERS", corners), ("ROUNDING", rules.ROUNDING), ("CLEARLY_LESS", rules.CLEARLY_LESS)


def _plan(host: Host, name: str, first: Array, second: Array) -> boxes.Plan:
    return boxes.plan(
        name, host.variant, constants(first.shape[1] // 2), FIRST_T=first.dtype, SECOND_T=second.dtype
    )


def _pairwise(host: Host, first: Array, second: Array, out: Array, over_first: bool = False) -> None:
    rows, columns = out.shape
    chosen = _plan(host, "polygon_iou_pairwise", first, second)
    chosen.launch_pairwise(host, rows, columns, first, second, rows, columns, over_first, out)


convex_iou = points_in_polygons = _pairwise


def quadri_iou(host: Host, first: Array, second: Array, over_first: bool, ious: Array) -> None:
    if len(ious.shape) == 1:
        chosen = _plan(host, "polygon_iou_aligned", first, second)
        chosen.launch(host, ious.size, first, second, ious.size, over_first, ious)
    else:
        _pairwise(host, first, second, ious, over_first)


def quadri_iou_backward(host: Host, first: Array, second: Array, over_first: bool, *gradients: Array) -> None:
    """`gradients`: the incoming one, then where the two results go."""
    count, chosen = first.shape[0], _plan(host, "polygon_iou_backward", first, second)
    chosen.launch(host, count, first, second, count, over_first, *gradients)


def quadri_nms(host: Host, dets: Array, scores: Array, labels: Array | None, cut: float) -> Array:
    return boxes.nms(host, dets, scores, labels, cut, True, constants(4), rules.QUADRILATERAL.width + 1)


def convex_giou(host: Host, sets: Array, polygons: Array, results: Array) -> None:
    count = sets.shape[0]
    _plan(host, "polygon_set_giou", sets, polygons).launch(host, count, sets, polygons, count, results)


def min_area_polygons(host: Host, sets: Array, results: Array) -> None:
    count = sets.shape[0]
    _plan(host, "polygon_set_rectangle", sets, sets).launch(host, count, sets, count, results)
