"""The deformable aggregation of Sparse4D and SparseDrive, on attention.

Each key point is a query of its own, with one sample on every level of every camera.
"""

from __future__ import annotations

from functools import partial
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from rtkernels.compat._boundary import offer, recordable
from rtkernels.compat._composing import operator_gradients
from rtkernels.ext._tensors import packed_levels
from rtkernels.ops import attention
from rtkernels.torch import binding

_OUTSIDE = -2.0


def _attention(shapes: Tensor, starts: Tensor, feat: Tensor, locations: Tensor, weights: Tensor) -> Any:
    """`locations` is [B, A, P, cameras, 2], and `weights` [B, A, P, cameras, L, G]."""
    levels, groups = weights.shape[4:]
    seen = ((locations > 0) & (locations < 1)).all(-1, keepdim=True)  # by a camera
    locations = torch.where(seen, locations, _OUTSIDE).flatten(1, 2)
    locations = locations[:, :, None, :, None, None].expand(-1, -1, groups, -1, levels, -1, -1).flatten(3, 4)
    weights = weights.flatten(3, 4).flatten(1, 2).transpose(2, 3)[..., None]
    value = feat.reshape(*feat.shape[:2], groups, feat.shape[2] // groups)
    return attention.PlainArgs(value, packed_levels(shapes, starts), (), locations, weights)


@recordable
def deformable_aggregation_forward(
    feat: Tensor, shapes: Tensor, starts: Tensor, locations: Tensor, weights: Tensor
) -> Tensor:
    by_point = binding.call(attention.PLAIN, _attention(shapes, starts, feat, locations, weights))
    return by_point.reshape(*locations.shape[:3], by_point.shape[2]).sum(2)


def deformable_aggregation_backward(
    feat: Tensor,
    shapes: Tensor,
    starts: Tensor,
    locations: Tensor,
    weights: Tensor,
    grad_output: Tensor,
    *totals: Tensor,
) -> None:
    by_point = grad_output[:, :, None].expand(-1, -1, locations.shape[2], -1).flatten(1, 2)
    found = operator_gradients(
        attention.PLAIN, partial(_attention, shapes, starts), by_point, feat, locations, weights
    )
    for total, term in zip(totals, found, strict=True):
        total += term


def fill_extension(module: ModuleType) -> None:
    offer(module, deformable_aggregation_forward, deformable_aggregation_backward)
