"""Masked convolution, as a whole convolution: that keeps its shapes fixed, and gives it gradients."""

from __future__ import annotations

import torch
from torch import Tensor

from rtkernels.compat._boundary import replacing


def masked_conv2d(
    features: Tensor,
    mask: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    padding: int | tuple[int, int] = 0,
    stride: int | tuple[int, int] = 1,
) -> Tensor:
    output = torch.nn.functional.conv2d(features, weight, bias, stride, padding)
    expected = (output.shape[0], *output.shape[2:])
    if mask.shape != expected:
        raise ValueError(f"mask has shape {tuple(mask.shape)}; expected {expected}, as the output's pixels")
    return torch.where(mask[:, None] > 0, output, 0)


ADJUSTMENTS = {"mmcv.ops.masked_conv": replacing(masked_conv2d=masked_conv2d)}
