"""Deformable convolution as mmcv and detectron2 call it: two autograd functions, and five of the extension.

`columns`, `ones` and `im2col_step` served the original's buffers, and have no effect.
"""

from __future__ import annotations

from collections.abc import Sequence
from math import prod
from types import ModuleType
from typing import Any, NamedTuple

from torch import Tensor

from rtkernels.arrays.recording import is_recording
from rtkernels.compat._boundary import offer, overwrite, recordable, replacing
from rtkernels.compat._composing import operator_gradients
from rtkernels.ops.deform_conv import CONVOLVE, ConvolveArgs
from rtkernels.ops.deform_conv.rules import make_steps, output_sides
from rtkernels.torch import binding


class Layer(NamedTuple):
    """The settings, in the order of the v2 functions. The operator reads the first and last off shapes."""

    kernel_h: int
    kernel_w: int
    stride_h: int
    stride_w: int
    pad_h: int
    pad_w: int
    dilation_h: int
    dilation_w: int
    group: int
    deformable_group: int

    def arguments(
        self, input: Tensor, offset: Tensor, weight: Tensor, bias: Tensor | None, mask: Tensor | None
    ) -> ConvolveArgs[Tensor]:
        if input.dim() == weight.dim() == offset.dim() == 4 and not is_recording():
            taps = self.kernel_h * self.kernel_w
            if weight.shape[2:] != self[:2] or weight.shape[1] * self.group != input.shape[1]:
                raise ValueError(
                    f"weight has shape {list(weight.shape)}; expected [O, {input.shape[1]} channels / "
                    f"{self.group} groups, {self.kernel_h}, {self.kernel_w}]"
                )
            if offset.shape[1] != 2 * taps * self.deformable_group:
                raise ValueError(
                    f"offset has {offset.shape[1]} channels; expected 2 * {taps} taps * "
                    f"{self.deformable_group} deformable groups"
                )
        return ConvolveArgs(input, offset, weight, bias, mask, *make_steps(self[2:4], self[4:6], self[6:8]))


def _leading(field: Tensor, sides: Sequence[int]) -> Tensor:
    """DyHead passes the offsets and mask of a larger level, and mmcv reads each image's first elements."""
    if field.dim() != 4 or prod(field.shape[2:]) <= prod(sides):
        return field
    count = field.shape[1] * sides[0] * sides[1]  # `prod` starts with a `* 1`, which `recordable` forbids
    return field.flatten(1)[:, :count].reshape(field.shape[0], field.shape[1], *sides)


def modulated_deform_conv(
    input: Tensor,
    offset: Tensor,
    mask: Tensor | None,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
    deformable_groups: int = 1,
) -> Tensor:
    """In place of the projects' autograd functions, which refuse the CPU or fix the sizes in a trace.

    As there, the result is contiguous and has the offsets' dtype, which follows autocast.
    """
    steps = make_steps(stride, padding, dilation)
    if mask is not None and input.dim() == weight.dim() == 4:
        sides = output_sides(input.shape[2:], [int(side) for side in weight.shape[2:]], *steps)
        offset, mask = _leading(offset, sides), _leading(mask, sides)
    layer = Layer._make((*weight.shape[-2:], *steps[0], *steps[1], *steps[2], groups, deformable_groups))
    arguments = layer.arguments(input.type_as(offset), offset, weight, bias, mask)
    return binding.call(CONVOLVE, arguments).contiguous()


def deform_conv(input: Tensor, offset: Tensor, weight: Tensor, *settings: Any) -> Tensor:
    return modulated_deform_conv(input, offset, None, weight, None, *settings[:5])  # the rest has no effect


def _v1_layer(
    kW: int,
    kH: int,
    dW: int,
    dH: int,
    padW: int,
    padH: int,
    dilationW: int,
    dilationH: int,
    group: int,
    deformable_group: int,
    im2col_step: int,
) -> Layer:
    return Layer(kH, kW, dH, dW, padH, padW, dilationH, dilationW, group, deformable_group)


def _write(destination: Tensor, result: Tensor) -> None:
    if destination.shape != result.shape:
        raise ValueError(f"the output has shape {list(destination.shape)}; expected {list(result.shape)}")
    overwrite(destination, result)


@recordable
def deform_conv_forward(
    input: Tensor,
    weight: Tensor,
    offset: Tensor,
    output: Tensor,
    columns: Any,
    ones: Any,
    *args: Any,
    **kwargs: Any,
) -> None:
    layer = _v1_layer(*args, **kwargs)
    _write(output, binding.call(CONVOLVE, layer.arguments(input, offset, weight, None, None)))


def deform_conv_backward_input(
    input: Tensor,
    offset: Tensor,
    grad_output: Tensor,
    grad_input: Tensor,
    grad_offset: Tensor,
    weight: Tensor,
    columns: Any,
    *args: Any,
    **kwargs: Any,
) -> None:
    layer, weight = _v1_layer(*args, **kwargs), weight.detach()
    found = operator_gradients(
        CONVOLVE, lambda x, shifts: layer.arguments(x, shifts, weight, None, None), grad_output, input, offset
    )
    grad_input += found[0]
    _write(grad_offset, found[1])


def deform_conv_backward_parameters(
    input: Tensor,
    offset: Tensor,
    grad_output: Tensor,
    grad_weight: Tensor,
    columns: Any,
    ones: Any,
    *args: Any,
    **kwargs: Any,
) -> None:
    settings = list(args)
    scale = kwargs.pop("scale") if "scale" in kwargs else settings.pop(10)
    layer, held = _v1_layer(*settings, **kwargs), (input.detach(), offset.detach())
    # The weights' gradient does not depend on the weights, which are not given.
    (found,) = operator_gradients(
        CONVOLVE, lambda x: layer.arguments(*held, x, None, None), grad_output, grad_weight
    )
    grad_weight.add_(found, alpha=scale)


def _v2_layer(*args: Any, **kwargs: Any) -> tuple[Layer, bool]:
    settings = list(args)
    with_bias = kwargs.pop("with_bias") if "with_bias" in kwargs else settings.pop()
    return Layer(*settings, **kwargs), with_bias


@recordable
def modulated_deform_conv_forward(
    input: Tensor,
    weight: Tensor,
    bias: Tensor,
    ones: Any,
    offset: Tensor,
    mask: Tensor,
    output: Tensor,
    columns: Any,
    *args: Any,
    **kwargs: Any,
) -> None:
    layer, with_bias = _v2_layer(*args, **kwargs)
    offset, mask = _leading(offset, output.shape[2:]), _leading(mask, output.shape[2:])
    arguments = layer.arguments(input, offset, weight, bias if with_bias else None, mask)
    _write(output, binding.call(CONVOLVE, arguments))


def modulated_deform_conv_backward(
    input: Tensor,
    weight: Tensor,
    bias: Tensor,
    ones: Any,
    offset: Tensor,
    mask: Tensor,
    columns: Any,
    grad_input: Tensor,
    grad_weight: Tensor,
    grad_bias: Tensor,
    grad_offset: Tensor,
    grad_mask: Tensor,
    grad_output: Tensor,
    *args: Any,
    **kwargs: Any,
) -> None:
    (layer, with_bias), sides = _v2_layer(*args, **kwargs), grad_output.shape[2:]

    def prepare(offset: Tensor, mask: Tensor, input: Tensor, weight: Tensor, bias: Any = None) -> Any:
        return layer.arguments(input, _leading(offset, sides), weight, bias, _leading(mask, sides))

    found = operator_gradients(
        CONVOLVE, prepare, grad_output, offset, mask, input, weight, *[bias] * with_bias
    )
    _write(grad_offset, found[0])
    _write(grad_mask, found[1])
    for total, term in zip((grad_input, grad_weight, grad_bias), found[2:], strict=False):
        total += term


FUNCTIONS = (
    deform_conv_forward,
    deform_conv_backward_input,
    deform_conv_backward_parameters,
    modulated_deform_conv_forward,
    modulated_deform_conv_backward,
)
adjust_detectron2 = replacing(deform_conv=deform_conv, modulated_deform_conv=modulated_deform_conv)


def fill_detectron2(module: ModuleType) -> None:
    offer(module, *FUNCTIONS, deform_conv_backward_filter=deform_conv_backward_parameters)
