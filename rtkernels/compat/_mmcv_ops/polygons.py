"""Point sets and polygons, and the two callers of theirs that insist on a GPU."""

from __future__ import annotations

import functools
from types import ModuleType
from typing import Any

from torch import Tensor
from torch.overrides import TorchFunctionMode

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


class _IgnoreCuda(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return args[0] if func is Tensor.cuda else func(*args, **(kwargs or {}))


def _adjust_loss(module: ModuleType) -> None:
    """SASM's loss calls `.cuda()` on two terms that are already on its inputs' device."""
    loss = module.BCConvexGIoULossFuction
    forward = getattr(loss.forward, "__wrapped__", loss.forward)

    @functools.wraps(forward)
    def staying(*arguments: Any) -> Any:
        with _IgnoreCuda():
            return forward(*arguments)

    loss.forward = staticmethod(staying)


FUNCTIONS = (convex_iou, convex_giou, min_area_polygons, points_in_polygons_forward)
ADJUSTMENTS = {
    "mmcv.ops.points_in_polygons": replacing(points_in_polygons=_points_in_polygons),
    "mmrotate.models.losses.convex_giou_loss": _adjust_loss,
}
