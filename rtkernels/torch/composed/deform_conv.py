"""Deformable convolution as one `sample` into whole columns, and a matrix product."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import compress
from typing import Any

import torch
from torch import Tensor

from rtkernels.ops.sample import GATHER
from rtkernels.torch.pullback import pull_back
from rtkernels.torch.reference.pixels import widest_real


def _convolve(call: Any, steps: Sequence[Sequence[int]], *tensors: Any) -> Tensor:
    real = widest_real(*[x for x in tensors if x is not None])
    widened: list[Any] = [x if x is None else x.to(real) for x in tensors]
    input, offset, weight, bias, mask = widened
    (stride, padding, dilation), kernel, sides = steps, weight.shape[2:], offset.shape[2:]
    i, j, y, x = torch.meshgrid(
        *[torch.arange(n, device=input.device) for n in (*kernel, *sides)], indexing="ij"
    )
    origin = [x * stride[1] - padding[1] + j * dilation[1], y * stride[0] - padding[0] + i * dilation[0]]
    # [B, kh, kw, Ho, Wo, offset groups, 1, ...]
    points = offset.unflatten(1, (-1, *kernel, 2)).permute(0, 2, 3, 5, 6, 1, 4).flip(6).unsqueeze(6)
    factors = mask if mask is None else mask.unflatten(1, (-1, *kernel)).movedim(1, 5).unsqueeze(6)
    value = input.movedim(1, 3).unflatten(3, (points.shape[5], -1))
    where = points, factors, torch.stack(origin, 4)[..., None, None, :].to(real), None, None
    columns = (
        call(GATHER, value, *where, "linear", "zeros", ()).flatten(5).unflatten(5, (-1, weight.shape[1]))
    )
    with torch.autocast(input.device.type, enabled=False):
        out = torch.einsum("bijyxgc,gocij->bgoyx", columns, weight.unflatten(0, (columns.shape[5], -1)))
    return out.flatten(1, 2) if bias is None else out.flatten(1, 2) + bias[:, None, None]


def deform_conv2d_backward(call: Any, grad_output: Tensor, *arguments: Any) -> Any:
    tensors, steps, needs = arguments[:5], arguments[5:8], arguments[8]

    def forward(*moving: Tensor) -> list[Tensor]:
        given = iter(moving)
        inputs = [next(given) if need else x for x, need in zip(tensors, needs, strict=True)]
        return [_convolve(call, steps, *inputs)]

    return pull_back(forward, [*compress(tensors, needs)], [grad_output])
