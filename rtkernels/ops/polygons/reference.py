"""Quadrilaterals and point sets. Polygons are [..., corners, 2], and are clipped to triangles."""

from __future__ import annotations

import math
from functools import partial

import torch
from torch import Tensor

from rtkernels.ops.boxes.reference import greedy_nms, in_bands, in_float64
from rtkernels.ops.boxes.rules import NmsArgs
from rtkernels.ops.polygons.rules import (
    CLEARLY_LESS,
    HullArgs,
    InsideArgs,
    QuadriIouArgs,
    QuadriNmsArgs,
    RectangleArgs,
)

_PAIRS_AT_ONCE = 2**14


def _points(rows: Tensor) -> tuple[Tensor, Tensor]:
    """Which rows are finite; and their points, all 0 in the other rows."""
    finite = rows.isfinite().all(-1).to(in_float64(rows).device)
    return finite, torch.where(finite[:, None], in_float64(rows), 0).unflatten(-1, (rows.shape[1] // 2, 2))


def _like(result: Tensor, given: Tensor) -> Tensor:
    return result.to(given.dtype).to(given.device)


def _cross(a: Tensor, b: Tensor) -> Tensor:
    return a[..., 0] * b[..., 1] - a[..., 1] * b[..., 0]


def _steps(polygon: Tensor) -> Tensor:
    return polygon.roll(-1, -2) - polygon


def _signed_area(polygon: Tensor) -> Tensor:
    return _cross(polygon - polygon[..., :1, :], _steps(polygon)).sum(-1) / 2


def _quadrilaterals(rows: Tensor) -> Tensor:
    """One whose sides cross becomes the convex one with the same corners."""
    corners = _points(rows)[1]
    turns = _cross(_steps(corners).roll(1, -2), _steps(corners)).sign()
    flips = (turns * turns.roll(-1, -1) < 0)[..., None, None]  # from one end of each side to the other
    corners = torch.where(flips[:, 0] & flips[:, 2], corners[:, [0, 2, 1, 3]], corners)
    return torch.where(flips[:, 1] & flips[:, 3], corners[:, [0, 1, 3, 2]], corners)


def _hulls(points: Tensor) -> Tensor:
    """From the corner with the least y, then x, which also fills the places that are left.

    It wraps the points up one side, then turns them by half a turn and does the same.
    """
    spots, sets = points.detach(), torch.arange(len(points), device=points.device)
    x, y = spots.unbind(-1)
    corners = [x.where(y == y.amin(1, keepdim=True), math.inf).argmin(1)]
    turned = torch.zeros_like(x[:, :1], dtype=torch.bool)
    for _ in range(points.shape[1] - 1):
        x, y = (spots - spots[sets, corners[-1], None]).unbind(-1)
        rise = y.where(y != 0, x)
        turned = turned | (rise <= 0).all(1, keepdim=True)
        ahead = rise.where(~turned, -rise) > 0
        angles = torch.atan2(y.abs(), x.where(~turned, -x)).where(ahead, math.inf)
        farthest = torch.hypot(x, y).where(angles == angles.amin(1, keepdim=True), 0).argmax(1)
        corners.append(farthest.where(ahead.any(1), corners[-1]))
    return points[sets[:, None], torch.stack(corners, 1)]


def _clip(polygon: Tensor, start: Tensor, step: Tensor) -> Tensor:
    """Cuts a polygon to one side of a line, sliding both ends of each edge along it: twice the points."""
    ends = torch.stack([polygon, polygon.roll(-1, -2)], -2)
    start, step = start[..., None, None, :], step[..., None, None, :]
    depth = _cross(step, ends - start)
    drop = depth - depth.flip(-1)
    slide = (depth.clamp(max=0) / torch.where(drop == 0, torch.inf, drop)).clamp(0, 1)
    # An edge that lies wholly outside is then laid on the line.
    outside = (depth - slide * drop).clamp(max=0) / step.square().sum(-1).where((step != 0).any(-1), 1)
    inwards = torch.stack([-step[..., 1], step[..., 0]], -1)
    return (ends + slide[..., None] * (ends.flip(-2) - ends) - outside[..., None] * inwards).flatten(-3, -2)


def _shared_area(polygon: Tensor, quadrilateral: Tensor) -> Tensor:
    """Of those that broadcast."""
    polygon, quadrilateral = polygon - quadrilateral[..., :1, :], quadrilateral - quadrilateral[..., :1, :]
    # A triangle with no area has no gradient, so cut along the diagonal that leaves the larger ones.
    turns = _cross(_steps(quadrilateral).roll(1, -2), _steps(quadrilateral)).abs()
    other_diagonal = turns[..., ::2].amin(-1) > turns[..., 1::2].amin(-1)
    quadrilateral = torch.where(other_diagonal[..., None, None], quadrilateral.roll(1, -2), quadrilateral)
    shared = noise = polygon.new_zeros(())
    for triangle in (quadrilateral[..., :3, :], quadrilateral[..., [2, 3, 0], :]):
        winding, part = _signed_area(triangle).sign(), polygon
        for start, step in zip(triangle.unbind(-2), _steps(triangle).unbind(-2), strict=True):
            part = _clip(part, start, step * winding[..., None])
        shared = shared + _signed_area(part) * winding
        noise = noise + _steps(part).abs().sum((-1, -2)) * part.abs().amax((-1, -2)) * 2.0**-50
    shared = shared * _signed_area(polygon).sign() * _signed_area(quadrilateral).sign()
    return torch.where(shared > noise, shared, 0)


def _over(part: Tensor, whole: Tensor) -> Tensor:
    return part / torch.where(whole > 0, whole, torch.inf)


def _overlap(first: Tensor, second: Tensor, mode: str = "iou") -> Tensor:
    shared, area1, area2 = _shared_area(first, second), _signed_area(first).abs(), _signed_area(second).abs()
    ratio = _over(shared, area1 if mode == "iof" else area1 + area2 - shared)
    return ratio - (ratio - 1).clamp(min=0).detach()


def box_iou_quadri(args: QuadriIouArgs[Tensor]) -> Tensor:
    first, second = _quadrilaterals(args.bboxes1), _quadrilaterals(args.bboxes2)
    overlap = partial(_overlap, mode=args.mode)
    ious = overlap(first, second) if args.aligned else in_bands(overlap, first, second, _PAIRS_AT_ONCE)
    return _like(ious, args.bboxes1)


def nms_quadri(args: QuadriNmsArgs[Tensor]) -> Tensor:
    return greedy_nms(NmsArgs(*args), _quadrilaterals(args.dets.detach()), _overlap)


def _convex_iou(args: HullArgs[Tensor]) -> Tensor:
    hulls, second = _hulls(_points(args.pointsets.detach())[1]), _quadrilaterals(args.polygons.detach())
    return _like(in_bands(_overlap, hulls, second, _PAIRS_AT_ONCE), args.pointsets)


@torch.inference_mode(False)
@torch.enable_grad()
def _convex_giou(args: HullArgs[Tensor]) -> Tensor:
    pointsets, polygons = args.pointsets, args.polygons
    (finite, points), target = _points(pointsets.detach()), _quadrilaterals(polygons.detach())
    hull, cover = _hulls(points.requires_grad_()), _hulls(torch.cat([points, target], 1))
    shared = _shared_area(hull, target)
    union = _signed_area(hull) + _signed_area(target).abs() - shared
    giou = _over(shared, union) + _over(union, _signed_area(cover)) - 1
    results = torch.cat([torch.autograd.grad(giou.sum(), points)[0].flatten(1), giou.detach()[:, None]], 1)
    return _like(results.where((finite & _points(polygons)[0])[:, None], math.nan), pointsets)


def _min_area_polygons(args: RectangleArgs[Tensor]) -> Tensor:
    finite, points = _points(args.pointsets.detach())
    hull = torch.view_as_complex(_hulls(points))
    steps = hull.roll(-1, 1) - hull
    axes = torch.exp(1j * (steps.angle() % (math.pi / 2)))
    turned = torch.view_as_real((hull - hull[:, :1])[:, None] / axes[..., None])  # [set, edge, corner]
    low, high = turned.amin(2), turned.amax(2)
    areas = (high - low).prod(-1).where(steps != 0, math.inf)
    best = (areas * CLEARLY_LESS <= areas.amin(1, keepdim=True)).int().argmax(1, keepdim=True)
    (left, top), (right, bottom) = low.unbind(-1), high.unbind(-1)
    corners = torch.complex(
        torch.stack([right, left, left, right], -1), torch.stack([top, top, bottom, bottom], -1)
    )
    chosen = (corners * axes[..., None]).take_along_dim(best[..., None], 1)[:, 0] + hull[:, :1]
    return _like(torch.view_as_real(chosen).flatten(1).where(finite[:, None], math.nan), args.pointsets)


def _is_inside(spots: Tensor, outlines: Tensor) -> Tensor:
    """Seen from inside, the outline makes a whole turn."""
    rays = outlines - spots
    cross, dot = _cross(rays, rays.roll(-1, -2)), (rays * rays.roll(-1, -2)).sum(-1)
    on_outline = ((cross == 0) & (dot <= 0)).any(-1)
    return (torch.atan2(cross, dot).sum(-1).abs() > math.pi) & ~on_outline


def _points_in_polygons(args: InsideArgs[Tensor]) -> Tensor:
    (finite, spots), outlines = _points(args.points.detach()), _quadrilaterals(args.polygons.detach())
    return _like(in_bands(_is_inside, spots, outlines, _PAIRS_AT_ONCE) & finite[:, None], args.points)
