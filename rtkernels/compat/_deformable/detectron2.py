"""detectron2's `DeformConv` and `ModulatedDeformConv`."""

from __future__ import annotations

from types import ModuleType

from rtkernels.compat._boundary import offer, replacing
from rtkernels.compat._deformable import convolution


def fill_extension(module: ModuleType) -> None:
    offer(
        module,
        *convolution.FUNCTIONS,
        deform_conv_backward_filter=convolution.deform_conv_backward_parameters,
    )


adjust = replacing(
    deform_conv=convolution.deform_conv, modulated_deform_conv=convolution.modulated_deform_conv
)
