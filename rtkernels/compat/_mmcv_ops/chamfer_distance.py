"""Squared distances from each point of one set to the nearest of another, and back."""

from __future__ import annotations

import torch
from torch import Tensor

from rtkernels.compat._composing import rows_at_once, widened


def _nearest(first: Tensor, second: Tensor) -> tuple[Tensor, Tensor]:
    """For each point of either set, the index of the nearest in the other. Among equals, the lowest."""
    to_second = first.new_empty(first.shape[:2], dtype=torch.long)
    to_first = second.new_zeros(second.shape[:2], dtype=torch.long)
    least = torch.full_like(second[..., 0], torch.inf)
    step = rows_at_once(least.numel(), first.device)
    for start in range(0, first.shape[1], step):
        # Not by a matrix product, which loses near points far from the origin.
        some = first[:, start : start + step]
        distances = torch.cdist(some, second, compute_mode="donot_use_mm_for_euclid_dist")
        distances.nan_to_num_(torch.inf)  # or a point that is NaN would be the nearest to all
        to_second[:, start : start + step] = distances.argmin(2)
        found, nearest = distances.min(1)
        to_first, least = torch.where(found < least, nearest + start, to_first), torch.minimum(found, least)
    return to_second, to_first


def chamfer_distance_forward(
    xyz1: Tensor, xyz2: Tensor, dist1: Tensor, dist2: Tensor, idx1: Tensor, idx2: Tensor
) -> None:
    if not (xyz1.numel() and xyz2.numel()):
        return
    first, second = widened(xyz1), widened(xyz2)
    pairs = zip((first, second), (second, first), _nearest(first, second), strict=True)
    for (points, others, nearest), dist, idx in zip(pairs, (dist1, dist2), (idx1, idx2), strict=True):
        idx.copy_(nearest)
        dist.copy_((points - others.gather(1, nearest[..., None].expand_as(points))).square().sum(-1))


def chamfer_distance_backward(
    xyz1: Tensor,
    xyz2: Tensor,
    idx1: Tensor,
    idx2: Tensor,
    grad_dist1: Tensor,
    grad_dist2: Tensor,
    grad_xyz1: Tensor,
    grad_xyz2: Tensor,
) -> None:
    if not (xyz1.numel() and xyz2.numel()):
        return
    for points, others, idx, grad, grad_points, grad_others in (
        (xyz1, xyz2, idx1, grad_dist1, grad_xyz1, grad_xyz2),
        (xyz2, xyz1, idx2, grad_dist2, grad_xyz2, grad_xyz1),
    ):
        nearest = idx.long()[..., None].expand_as(points)
        pull = (2 * grad[..., None] * (points - others.gather(1, nearest))).to(grad_points.dtype)
        grad_points += pull
        grad_others.scatter_add_(1, nearest, -pull)


FUNCTIONS = (chamfer_distance_forward, chamfer_distance_backward)
