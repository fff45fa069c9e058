"""Deformable convolution: for each tap of the kernel, a bilinear read and a matrix product."""

from __future__ import annotations

import itertools

import torch
from torch import Tensor

from rtkernels.ops.deform_conv.rules import ConvolveArgs
from rtkernels.ops.sampling.reference import bilinear, laid_out_as, widest_real


def deform_conv2d(args: ConvolveArgs[Tensor]) -> Tensor:
    input, offset, weight, bias, mask = args.input, args.offset, args.weight, args.bias, args.mask
    stride, padding, dilation, real = args.stride, args.padding, args.dilation, widest_real(*args.arrays)
    (images, channels, height, width), (_, group_channels, rows, columns) = input.shape, weight.shape
    groups, offset_groups = channels // group_channels, offset.shape[1] // (2 * rows * columns)
    # Each offset group is an image of its own.
    maps = input.to(real).unflatten(1, (offset_groups, -1)).flatten(0, 1).permute(0, 2, 3, 1)
    shifts = offset.to(real).unflatten(1, (offset_groups, rows, columns, 2)).flatten(0, 1)
    kernels = weight.to(real).unflatten(0, (groups, -1))
    top = torch.arange(offset.shape[2], device=input.device)[:, None] * stride[0] - padding[0]
    left = torch.arange(offset.shape[3], device=input.device) * stride[1] - padding[1]
    out = maps.new_zeros(()) if bias is None else bias.to(real)[:, None, None]
    for i, j in itertools.product(range(rows), range(columns)):
        y, x = top + i * dilation[0] + shifts[:, i, j, 0], left + j * dilation[1] + shifts[:, i, j, 1]
        near = (y >= -1) & (y < height) & (x >= -1) & (x < width)
        read = bilinear(maps, x, y, near).permute(0, 3, 1, 2).unflatten(0, (images, offset_groups))
        if mask is not None:
            read = read * mask.unflatten(1, (offset_groups, rows, columns, 1))[:, :, i, j].to(real)
        read = read.flatten(1, 2).unflatten(1, (groups, group_channels))
        out = out + _product(kernels[..., i, j], read).flatten(1, 2)
    return laid_out_as(input, out)


def _product(kernels: Tensor, read: Tensor) -> Tensor:
    """[G, O, C] with [B, G, C, H, W], which autocast would round to half."""
    device = read.device.type
    with torch.autocast(device if torch.amp.is_autocast_available(device) else "cpu", enabled=False):
        return torch.einsum("goc,bgchw->bgohw", kernels, read)
