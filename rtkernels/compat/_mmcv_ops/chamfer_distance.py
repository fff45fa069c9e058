"""Squared distances from each point of one set to the nearest of another, and back."""

from __future__ import annotations

import torch
from torch import Tensor

from rtkernels.compat._mmcv_ops._shared import widened


def chamfer_distance_forward(
    xyz1: Tensor, xyz2: Tensor, dist1: Tensor, dist2: Tensor, idx1: Tensor, idx2: Tensor
) -> None:
    if not (xyz1.numel() and xyz2.numel()):
        return
    first, second = widened(xyz1), widened(xyz2)
    # Not by a matrix product, which loses near points far from the origin.
    distances = torch.cdist(first, second, compute_mode="donot_use_mm_for_euclid_dist")
    for points, others, axis, dist, idx in ((first, second, 2, dist1, idx1), (second, first, 1, dist2, idx2)):
        nearest = distances.argmin(axis)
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
