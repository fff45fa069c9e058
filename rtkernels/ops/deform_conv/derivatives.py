"""Deformable convolution as one `sample` into whole columns, and a matrix product.

This gives its backward operator gradients.
"""

from __future__ import annotations

from functools import partial
from itertools import compress

import torch
from torch import Tensor

from rtkernels.ops.declaration import Caller
from rtkernels.ops.deform_conv.rules import BackwardArgs, ConvolveArgs, Gradients
from rtkernels.ops.sample import GATHER, GatherArgs, Where
from rtkernels.ops.sampling.reference import widest_real
from rtkernels.torch.pullback import gradients_by


def _convolve(call: Caller, args: ConvolveArgs[Tensor]) -> Tensor:
    real, stride, padding, dilation = widest_real(*args.arrays), args.stride, args.padding, args.dilation
    input, offset, weight = args.input.to(real), args.offset.to(real), args.weight.to(real)
    mask, kernel, sides = (
        None if args.mask is None else args.mask.to(real),
        weight.shape[2:],
        offset.shape[2:],
    )
    i, j, y, x = torch.meshgrid(
        *[torch.arange(n, device=input.device) for n in (*kernel, *sides)], indexing="ij"
    )
    origin = [x * stride[1] - padding[1] + j * dilation[1], y * stride[0] - padding[0] + i * dilation[0]]
    # [B, kh, kw, Ho, Wo, offset groups, 1, ...]
    points = offset.unflatten(1, (-1, *kernel, 2)).permute(0, 2, 3, 5, 6, 1, 4).flip(6).unsqueeze(6)
    factors = mask if mask is None else mask.unflatten(1, (-1, *kernel)).movedim(1, 5).unsqueeze(6)
    value = input.movedim(1, 3).unflatten(3, (points.shape[5], -1))
    where = Where(points, factors, origin=torch.stack(origin, 4)[..., None, None, :].to(real))
    columns = call(GATHER, GatherArgs(value, where)).flatten(5).unflatten(5, (-1, weight.shape[1]))
    with torch.autocast(input.device.type, enabled=False):
        out = torch.einsum("bijyxgc,gocij->bgoyx", columns, weight.unflatten(0, (columns.shape[5], -1)))
    return out.flatten(1, 2) if args.bias is None else out.flatten(1, 2) + args.bias.to(real)[:, None, None]


def deform_conv2d_backward(call: Caller, args: BackwardArgs[Tensor]) -> list[Tensor]:
    names = compress(Gradients._fields, args.needs)
    return gradients_by(names, partial(_convolve, call), args.forward, args.grad_output)
