"""CharlesShang's DCNv2: its extension `_ext`, and its module for projects that lack a copy that loads."""

from __future__ import annotations

from collections.abc import Sequence
from types import ModuleType
from typing import Any

from torch import Tensor, nn

from rtkernels.compat._boundary import offer, recordable
from rtkernels.compat._composing import operator_gradients
from rtkernels.compat._deformable.convolution import Layer, modulated_deform_conv
from rtkernels.ext._missing import stand_in
from rtkernels.ops.deform_conv import CONVOLVE
from rtkernels.torch import binding
from rtkernels.torch.modules import DeformConv2d


def _layer(settings: Sequence[int]) -> Layer:
    return Layer._make((*settings[:-1], 1, settings[-1]))


@recordable
def dcn_v2_forward(
    input: Tensor, weight: Tensor, bias: Tensor, offset: Tensor, mask: Tensor, *settings: int
) -> Tensor:
    return binding.call(CONVOLVE, _layer(settings).arguments(input, offset, weight, bias, mask)).contiguous()


def dcn_v2_backward(
    input: Tensor,
    weight: Tensor,
    bias: Tensor,
    offset: Tensor,
    mask: Tensor,
    grad_output: Tensor,
    *settings: int,
) -> list[Tensor]:
    found = operator_gradients(
        CONVOLVE, _layer(settings).arguments, grad_output, input, offset, weight, bias, mask
    )
    return [found[i] for i in (0, 1, 4, 2, 3)]


def fill_extension(module: ModuleType) -> None:
    pooling = [
        stand_in("_ext", f"dcn_v2_psroi_pooling_{x}", ["the convolution"]) for x in ("forward", "backward")
    ]
    offer(module, dcn_v2_forward, dcn_v2_backward, *pooling)


def dcn_v2_conv(
    input: Tensor,
    offset: Tensor,
    mask: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Any,
    padding: Any,
    dilation: Any,
    deformable_groups: int,
) -> Tensor:
    return modulated_deform_conv(
        input, offset, mask, weight, bias, stride, padding, dilation, 1, deformable_groups
    )


dcn_v2_conv.__module__ = "rtkernels.compat"  # the name that pickles store


class DCNv2(DeformConv2d):
    __module__ = "rtkernels.compat"  # the name that pickles store

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Any,
        stride: Any,
        padding: Any,
        dilation: Any = 1,
        deformable_groups: int = 1,
    ) -> None:
        super().__init__(in_channels, out_channels, kernel_size, stride, padding, dilation)
        self.deformable_groups = deformable_groups

    def reset_parameters(self) -> None:
        super().reset_parameters()
        nn.init.zeros_(self.get_parameter("bias"))

    def forward(self, input: Tensor, offset: Tensor, mask: Tensor) -> Tensor:  # type: ignore[override]
        settings = self.stride, self.padding, self.dilation, self.deformable_groups
        return dcn_v2_conv(input, offset, mask, self.weight, self.bias, *settings)


class DCN(DCNv2):
    """It predicts its own offsets and mask, and starts as a convolution of half its weights."""

    __module__ = "rtkernels.compat"  # the name that pickles store

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        fields = 3 * self.deformable_groups * self.kernel_size[0] * self.kernel_size[1]
        self.conv_offset_mask = nn.Conv2d(
            self.in_channels, fields, self.kernel_size, self.stride, self.padding
        )
        self.init_offset()

    def init_offset(self) -> None:
        for parameter in self.conv_offset_mask.parameters():
            nn.init.zeros_(parameter)

    def forward(self, input: Tensor) -> Tensor:  # type: ignore[override]
        fields, offsets = self.conv_offset_mask(input), self.conv_offset_mask.out_channels // 3 * 2
        return super().forward(input, fields[:, :offsets], fields[:, offsets:].sigmoid())


def fill_module(module: ModuleType) -> None:
    vars(module).update(DCN=DCN, DCNv2=DCNv2, dcn_v2_conv=dcn_v2_conv)
