"""Deformable convolution as ONNX's DeformConv, as gathers and a product, or as mmcv's two nodes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

from rtkernels.onnx._form import CUSTOM_FORMS
from rtkernels.onnx._sample import sample
from rtkernels.onnx._sampling import working_dtype

if TYPE_CHECKING:
    from rtkernels.onnx._graph import Value

PLAIN_OP_TYPE, MODULATED_OP_TYPE = "MMCVDeformConv2d", "MMCVModulatedDeformConv2d"
_FIRST_OPSET = 19  # with DeformConv
_FAR = 1e9  # an offset that leaves any map, and fits a runtime's integers


class Settings(NamedTuple):
    """The attributes of mmcv's nodes. The pairs are (height, width)."""

    stride: Sequence[int]
    padding: Sequence[int]
    dilation: Sequence[int]
    groups: int
    deform_groups: int


def deform_conv(
    input: Value, offset: Value, weight: Value, bias: Value | None, mask: Value | None, settings: Settings
) -> Value:
    graph, given = input.graph, (input, offset, weight, bias, mask)
    dtype = working_dtype(*(x for x in given if x is not None))
    if graph.form == "tensorrt" and graph.opset < _FIRST_OPSET:
        raise ValueError(f"deform_conv2d for TensorRT needs opset {_FIRST_OPSET} or later, got {graph.opset}")
    operands = [x.cast(dtype) if x else None for x in given]
    if graph.form in CUSTOM_FORMS:
        write = _custom_node
    else:
        write = _gathers if graph.opset < _FIRST_OPSET else _standard_node
    return write(*operands, settings).cast(input.dtype)  # type: ignore[call-arg,arg-type]


def _custom_node(
    input: Value, offset: Value, weight: Value, bias: Value | None, mask: Value | None, settings: Settings
) -> Value:
    graph, attributes = input.graph, settings._asdict()
    if mask is not None:
        inputs = [input, offset, mask, weight, *([bias] if bias else [])]
        return graph.custom_op(graph.form, MODULATED_OP_TYPE, inputs, [None] * 4, **attributes)
    if graph.form == "mmdeploy":
        attributes["padding"] = [side for side in settings.padding for _ in range(2)]
    output = graph.custom_op(graph.form, PLAIN_OP_TYPE, [input, offset, weight], [None] * 4, **attributes)
    return output + bias.unsqueeze(1, 2) if bias else output


def _standard_node(
    input: Value, offset: Value, weight: Value, bias: Value | None, mask: Value | None, settings: Settings
) -> Value:
    if mask and not bias:  # TorchScript's graph has no way to skip an input
        bias = input.graph.zeros(input.dtype, weight.size(0))
    offset = offset.where(offset.apply("Abs") < _FAR, -_FAR)  # ONNX does not say what NaN and inf read
    return input.graph.op(
        "DeformConv",
        *(x for x in (input, weight, offset, bias, mask) if x),
        strides=settings.stride,
        pads=[*settings.padding] * 2,
        dilations=settings.dilation,
        group=settings.groups,
        offset_group=settings.deform_groups,
    )


def _gathers(
    input: Value, offset: Value, weight: Value, bias: Value | None, mask: Value | None, settings: Settings
) -> Value:
    """`sample` reads every tap of every output pixel, and one product per group sums them."""
    graph, (stride, padding, dilation, groups, deform_groups) = input.graph, settings
    images, channels, height, width = (input.size(axis) for axis in range(4))
    filters, group_channels, *kernel = (weight.size(axis) for axis in range(4))
    sides, taps = (offset.size(2), offset.size(3)), kernel[0] * kernel[1]
    value = input.transpose(0, 2, 3, 1).reshape(
        images, height, width, deform_groups, channels / deform_groups
    )

    def by_tap(maps: Value, *last: int) -> Value:
        """[B, Ho, Wo, taps, G, *last]"""
        split = maps.reshape(images, deform_groups, taps, *last, *sides)
        return split.transpose(0, 3 + len(last), 4 + len(last), 2, 1, *range(3, 3 + len(last)))

    tap = graph.arange(taps)
    along = tap / kernel[1], graph.op("Mod", tap, kernel[1])
    y, x = (
        (graph.arange(sides[i]).unsqueeze(1) * stride[i] - padding[i] + along[i] * dilation[i]).cast(
            input.dtype
        )
        for i in range(2)
    )
    origin = graph.stack([place.expand(*sides, taps) for place in (x.unsqueeze(0), y.unsqueeze(1))], axis=3)
    points, weights = by_tap(offset, 1, 2).take([1, 0], axis=6), by_tap(mask, 1) if mask else None
    columns = sample(value, points, weights, origin.unsqueeze(3, 4), None, "linear", ("zeros", "zeros"), 3)

    pixels = images * sides[0] * sides[1]
    columns = columns.reshape(pixels, taps, groups, group_channels).transpose(2, 0, 1, 3)
    kernels = weight.reshape(groups, filters / groups, group_channels, taps).transpose(0, 3, 2, 1)
    depth = taps * group_channels
    sums = graph.op(
        "MatMul", columns.reshape(groups, pixels, depth), kernels.reshape(groups, depth, filters / groups)
    )
    output = sums.transpose(1, 0, 2).reshape(images, *sides, filters)
    return (output + bias if bias else output).transpose(0, 3, 1, 2)
