"""mmcv's differentiable IoU, on ours: its own polygon gains or loses vertices when two edges lie in line."""

from __future__ import annotations

from types import ModuleType

import torch
from torch import Tensor

import rtkernels
from rtkernels.arrays.recording import cannot_record, is_recording
from rtkernels.compat._boundary import replacing
from rtkernels.compat._composing import widened

_CORNERS = 8  # Of both boxes. The crossings of their edges follow them among a polygon's candidate vertices.
_MOST_VERTICES = 8
_FOOTPRINT = [0, 1, 3, 4, 6]  # Of x, y, z, length, width, height, heading.


def _paired(first: Tensor, second: Tensor) -> Tensor:
    return widened(torch.stack(torch.broadcast_tensors(first, second)))


def _intersection(pairs: Tensor) -> Tensor:
    # mmcv intersects the rectangles whatever their sizes' signs, and keeps the signs in the union. That is
    # the only gradient that RTMDet-R's small models get for a box with a negative size.
    sizes = pairs[..., 2:4].abs()
    first, second = torch.cat([pairs[..., :2], sizes, pairs[..., 4:]], dim=-1).flatten(1, -2)
    area = sizes[0, ..., 0] * sizes[0, ..., 1]
    return rtkernels.box_iou_rotated(first, second, mode="iof", aligned=True).view_as(area) * area


def diff_iou_rotated_2d(box1: Tensor, box2: Tensor) -> Tensor:
    pairs = _paired(box1, box2)
    intersection = _intersection(pairs)
    return intersection / ((pairs[..., 2] * pairs[..., 3]).sum(0) - intersection)


def diff_iou_rotated_3d(box3d1: Tensor, box3d2: Tensor) -> Tensor:
    pairs = _paired(box3d1, box3d2)
    z, heights = pairs[..., 2], pairs[..., 5]
    # From the centres' distance, since tops and bottoms would be rounded far above the ground.
    shared_height = torch.minimum(heights.mean(0) - (z[0] - z[1]).abs(), heights.amin(0)).clamp(min=0)
    intersection = _intersection(pairs[..., _FOOTPRINT]) * shared_height
    return intersection / ((pairs[..., 3] * pairs[..., 4] * heights).sum(0) - intersection)


def _boxes_of(corners: Tensor) -> Tensor:
    along, across = corners[..., 0, :] - corners[..., 1, :], corners[..., 1, :] - corners[..., 2, :]
    shape = [along.norm(dim=-1), across.norm(dim=-1), torch.atan2(along[..., 1], along[..., 0])]
    return torch.cat([corners.mean(-2), torch.stack(shape, dim=-1)], dim=-1)


def _adjust(module: ModuleType) -> None:
    def oriented_box_intersection_2d(corners1: Tensor, corners2: Tensor) -> tuple[Tensor, Tensor]:
        """Losses such as DIoU build on this one. The area is ours; the vertices remain mmcv's."""
        if is_recording():
            raise cannot_record("oriented_box_intersection_2d")
        inside, crossings = module.box_in_box(corners1, corners2), module.box_intersection(corners1, corners2)
        vertices, mask = module.build_vertices(corners1, corners2, *inside, *crossings)
        _, polygon = module.calculate_area(module.sort_indices(vertices, mask), vertices)
        return _intersection(_boxes_of(_paired(corners1, corners2))), polygon

    replacing(
        diff_iou_rotated_2d=diff_iou_rotated_2d,
        diff_iou_rotated_3d=diff_iou_rotated_3d,
        oriented_box_intersection_2d=oriented_box_intersection_2d,
    )(module)


def diff_iou_rotated_sort_vertices_forward(vertices: Tensor, mask: Tensor, num_valid: Tensor) -> Tensor:
    """Order the valid ones of `[B,N,24,2]` centred vertices by angle: `[B,N,9]` indices of a closed polygon.

    Unused places name a crossing that does not exist. The caller holds it at (0, 0), where it adds no area.
    """
    count = mask.sum(-1, keepdim=True)
    angles = torch.atan2(vertices[..., 1], vertices[..., 0]).masked_fill(~mask, torch.inf)
    order = angles.argsort(dim=-1, stable=True)

    # Where boxes share corners, a vertex is listed several times and there may be too many. Drop those
    # that lie nearest to the one before.
    places = torch.arange(mask.shape[-1], device=mask.device)
    ring = torch.take_along_dim(vertices, order[..., None], dim=-2)
    previous = torch.take_along_dim(ring, ((places - 1) % count.clamp(min=1))[..., None], dim=-2)
    gaps = (ring - previous).square().sum(-1).masked_fill(places >= count, -1)
    order = order.gather(-1, gaps.topk(_MOST_VERTICES).indices.sort().values)

    count = count.clamp(max=_MOST_VERTICES)
    places = places[: _MOST_VERTICES + 1]
    closed = order.gather(-1, places % count.clamp(min=1))
    unused = _CORNERS + mask[..., _CORNERS:].int().argmin(-1, keepdim=True)
    return torch.where((places <= count) & (count >= 3), closed, unused).int()


FUNCTIONS = (diff_iou_rotated_sort_vertices_forward,)
ADJUSTMENTS = {"mmcv.ops.diff_iou_rotated": _adjust}
