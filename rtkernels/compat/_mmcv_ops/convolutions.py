"""Deformable convolution, whose functions detectron2 shares, and masked convolution."""

import torch
from torch import Tensor

from rtkernels.compat._boundary import replacing
from rtkernels.compat._deformable import convolution


def masked_conv2d(
    features: Tensor,
    mask: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    padding: int | tuple[int, int] = 0,
    stride: int | tuple[int, int] = 1,
) -> Tensor:
    """As a whole convolution: that keeps its shapes fixed, and gives it gradients."""
    output = torch.nn.functional.conv2d(features, weight, bias, stride, padding)
    expected = (output.shape[0], *output.shape[2:])
    if mask.shape != expected:
        raise ValueError(f"mask has shape {tuple(mask.shape)}; expected {expected}, as the output's pixels")
    return torch.where(mask[:, None] > 0, output, 0)


FUNCTIONS = convolution.FUNCTIONS
ADJUSTMENTS = {
    "mmcv.ops.deform_conv": replacing(deform_conv2d=convolution.deform_conv),
    "mmcv.ops.modulated_deform_conv": replacing(modulated_deform_conv2d=convolution.modulated_deform_conv),
    "mmcv.ops.masked_conv": replacing(masked_conv2d=masked_conv2d),
}
