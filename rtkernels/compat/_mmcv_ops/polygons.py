"""Point sets and polygons."""

from __future__ import annotations

from torch import Tensor

from rtkernels import _api
from rtkernels.compat._boundary import overwrite, recordable, replacing
from rtkernels.compat._mmcv_ops.overlaps import corners


@recordable
def convex_iou(pointsets: Tensor, polygons: Tensor, ious: Tensor) -> None:
    overwrite(ious, _api._convex_iou(pointsets.detach(), corners(polygons)))


@recordable
def convex_giou(pointsets: Tensor, polygons: Tensor, output: Tensor) -> None:
    overwrite(output, _api._convex_giou(pointsets.detach(), corners(polygons)))


@recordable
def min_area_polygons(pointsets: Tensor, polygons: Tensor) -> None:
    overwrite(polygons, _api._min_area_polygons(pointsets.detach()))


def _points_in_polygons(points: Tensor, polygons: Tensor) -> Tensor:
    """In place of mmcv's, which in some releases allocates its result with `.cuda()`."""
    return _api._points_in_polygons(points.detach(), polygons.detach()).float()


@recordable
def points_in_polygons_forward(points: Tensor, polygons: Tensor, output: Tensor) -> None:
    overwrite(output, _points_in_polygons(points, polygons))


FUNCTIONS = (convex_iou, convex_giou, min_area_polygons, points_in_polygons_forward)
ADJUSTMENTS = {"mmcv.ops.points_in_polygons": replacing(points_in_polygons=_points_in_polygons)}
