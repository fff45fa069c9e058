"""RoIPool and deformable RoI pooling. In both, each bin is pooled as a box of its own."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import Tensor

import rtkernels
from rtkernels.compat._boundary import overwrite, recordable
from rtkernels.compat._composing import gradients, torchvision_ops, widened


def _bin_places(rois: Tensor, height: int, width: int) -> Tensor:
    """[height, width, 2]: each bin's column and row."""
    columns, rows = (torch.arange(size, device=rois.device, dtype=rois.dtype) for size in (width, height))
    return torch.stack(torch.meshgrid(columns, rows, indexing="xy"), dim=-1)


def _one_row_per_bin(rois: Tensor, *columns: Tensor) -> Tensor:
    image = rois[:, None, None, :1].expand_as(columns[0][..., :1])
    return torch.cat([image, *columns], dim=-1).flatten(0, 2)


def _channels_first(per_bin: Tensor, rois: Tensor, height: int, width: int) -> Tensor:
    return per_bin.reshape(rois.shape[0], height, width, per_bin.shape[1]).permute(0, 3, 1, 2)


def roi_pool_forward(
    input: Tensor,
    rois: Tensor,
    output: Tensor,
    argmax: Tensor,
    pooled_height: int,
    pooled_width: int,
    spatial_scale: float,
) -> None:
    """mmcv rounds each bin's edges outwards, where torchvision would round the RoI's first."""
    torchvision_ops()
    input, rois = widened(input), widened(rois)
    start = rois[:, None, None, 1:3] * spatial_scale
    size = ((rois[:, None, None, 3:] + 1) * spatial_scale - start) / rois.new_tensor(
        [pooled_width, pooled_height]
    )
    places = _bin_places(rois, pooled_height, pooled_width)
    first, last = (places * size + start).floor(), ((places + 1) * size + start).ceil() - 1
    # A bin with no pixels goes off the map, where torchvision too gives 0 and an argmax of -1.
    has_pixels = ((size > 0) & (last >= first)).all(-1, keepdim=True)
    edges = torch.where(has_pixels, torch.cat([first, last], dim=-1), -1).clamp(-1, 1 << 24)
    pooled = torch.ops.torchvision.roi_pool(input, _one_row_per_bin(rois, edges).to(input.dtype), 1.0, 1, 1)
    for target, per_bin in zip((output, argmax), pooled, strict=True):
        target.copy_(_channels_first(per_bin, rois, pooled_height, pooled_width))


def roi_pool_backward(
    grad_output: Tensor, rois: Tensor, argmax: Tensor, grad_input: Tensor, **_: Any
) -> None:
    channels, height, width = grad_input.shape[1:]
    planes = rois[:, :1].long() * channels + torch.arange(channels, device=rois.device)
    places = planes[..., None, None] * (height * width) + argmax.clamp(min=0)
    grad = widened(grad_output).masked_fill(argmax < 0, 0)
    grad_input += (
        grad.new_zeros(grad_input.numel()).index_add_(0, places.flatten(), grad.flatten()).view_as(grad_input)
    )


def _deform_roi_pool(
    input: Tensor,
    offset: Tensor | None = None,
    *,
    rois: Tensor,
    pooled_height: int,
    pooled_width: int,
    spatial_scale: float,
    sampling_ratio: int,
    gamma: float,
) -> Tensor:
    rois = widened(rois.detach())
    start = rois[:, None, None, 1:3] * spatial_scale
    extent = rois[:, None, None, 3:] * spatial_scale - start
    size = extent / rois.new_tensor([pooled_width, pooled_height])
    centre = start + (_bin_places(rois, pooled_height, pooled_width) + 0.5) * size
    if offset is not None:
        centre = centre + gamma * extent * offset.permute(0, 2, 3, 1)
    bins = _one_row_per_bin(rois, centre, size.expand_as(centre), torch.zeros_like(centre[..., :1]))
    pooled = rtkernels.roi_align_rotated(
        input, bins, 1, 1.0, max(sampling_ratio, 0), box_grad=offset is not None
    )
    return _channels_first(pooled, rois, pooled_height, pooled_width)


@recordable
def deform_roi_pool_forward(
    input: Tensor, rois: Tensor, offset: Tensor, output: Tensor, **settings: Any
) -> None:
    overwrite(output, _deform_roi_pool(input, offset if offset.numel() else None, rois=rois, **settings))


def deform_roi_pool_backward(
    grad_output: Tensor,
    input: Tensor,
    rois: Tensor,
    offset: Tensor,
    grad_input: Tensor,
    grad_offset: Tensor,
    **settings: Any,
) -> None:
    pool = functools.partial(_deform_roi_pool, rois=rois, **settings)
    grads = gradients(pool, grad_output, *((input, offset) if offset.numel() else (input,)))
    for target, grad in zip((grad_input, grad_offset), grads, strict=False):
        target += grad


FUNCTIONS = (roi_pool_forward, roi_pool_backward, deform_roi_pool_forward, deform_roi_pool_backward)
