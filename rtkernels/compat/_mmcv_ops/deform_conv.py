"""Deformable convolution, v1 and v2, whose functions detectron2 shares."""

from rtkernels.compat._boundary import replacing
from rtkernels.compat._deformable import convolution

FUNCTIONS = convolution.FUNCTIONS
ADJUSTMENTS = {
    "mmcv.ops.deform_conv": replacing(deform_conv2d=convolution.deform_conv),
    "mmcv.ops.modulated_deform_conv": replacing(modulated_deform_conv2d=convolution.modulated_deform_conv),
}
