"""Deformable convolution as ONNX's DeformConv, as gathers and a product, or as mmcv's two nodes."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

from rtkernels.onnx._form import CUSTOM_FORMS
from rtkernels.onnx._node import FLOAT_PAIRS, Allocate, CustomNode
from rtkernels.ops.deform_conv import CONVOLVE, rules
from rtkernels.ops.deform_conv.rules import ConvolveArgs
from rtkernels.ops.sample.onnx import gather
from rtkernels.ops.sample.rules import Where
from rtkernels.ops.sampling.onnx import working_dtype
from rtkernels.runtime.host import NumpyHost

if TYPE_CHECKING:
    from rtkernels.onnx._graph import Value

PLAIN_OP_TYPE, MODULATED_OP_TYPE = "MMCVDeformConv2d", "MMCVModulatedDeformConv2d"
_FIRST_OPSET = 19  # with DeformConv
_FAR = 1e9  # an offset that leaves any map, and fits a runtime's integers


class Groups(NamedTuple):
    """Named as the attributes of mmcv's nodes."""

    groups: int
    deform_groups: int


def deform_conv2d(args: ConvolveArgs[Value]) -> Value:
    sizes = [*args.input.example_shape[1:2], *args.offset.example_shape[1:2], *args.weight.example_shape[1:]]
    if len(known := [size for size in sizes if size]) != 5:
        raise ValueError("rtkernels::deform_conv2d exports only with fixed channel counts and kernel size")
    channels, offset_channels, group_channels, rows, columns = known
    return convolve(args, Groups(channels // group_channels, offset_channels // (2 * rows * columns)))


def convolve(args: ConvolveArgs[Value], counts: Groups) -> Value:
    graph, dtype = args.input.graph, working_dtype(*(x for x in args.arrays if x is not None))
    if graph.form == "tensorrt" and graph.opset < _FIRST_OPSET:
        raise ValueError(f"deform_conv2d for TensorRT needs opset {_FIRST_OPSET} or later, got {graph.opset}")
    cast: dict[str, Any] = {
        name: x.cast(dtype) for name, x in zip(args._fields, args.arrays, strict=False) if x
    }
    if graph.form in CUSTOM_FORMS:
        write = _custom_node
    else:
        write = _gathers if graph.opset < _FIRST_OPSET else _standard_node
    return write(args._replace(**cast), counts).cast(args.input.dtype)


def _custom_node(args: ConvolveArgs[Value], counts: Groups) -> Value:
    graph, bias = args.input.graph, args.bias
    attributes: dict[str, Any] = {"stride": args.stride, "padding": args.padding, "dilation": args.dilation}
    attributes |= counts._asdict()
    if args.mask is not None:
        inputs = [args.input, args.offset, args.mask, args.weight, *([bias] if bias else [])]
        return graph.custom_op(graph.form, MODULATED_OP_TYPE, inputs, [None] * 4, **attributes)
    if graph.form == "mmdeploy":
        attributes["padding"] = [side for side in args.padding for _ in range(2)]
    inputs = [args.input, args.offset, args.weight]
    output = graph.custom_op(graph.form, PLAIN_OP_TYPE, inputs, [None] * 4, **attributes)
    return output + bias.unsqueeze(1, 2) if bias else output


def _standard_node(args: ConvolveArgs[Value], counts: Groups) -> Value:
    graph, bias = args.input.graph, args.bias
    if args.mask and not bias:  # TorchScript's graph has no way to skip an input
        bias = graph.zeros(args.input.dtype, args.weight.size(0))
    # ONNX does not say what NaN and inf read.
    offset = args.offset.where(args.offset.apply("Abs") < _FAR, -_FAR)
    return graph.op(
        "DeformConv",
        *(x for x in (args.input, args.weight, offset, bias, args.mask) if x),
        strides=args.stride,
        pads=[*args.padding] * 2,
        dilations=args.dilation,
        group=counts.groups,
        offset_group=counts.deform_groups,
    )


def _gathers(args: ConvolveArgs[Value], counts: Groups) -> Value:
    """`sample` reads every tap of every output pixel, and one product per group sums them."""
    input, offset, weight, bias, mask = args.input, args.offset, args.weight, args.bias, args.mask
    stride, padding, dilation = args.stride, args.padding, args.dilation
    graph, groups, deform_groups = input.graph, counts.groups, counts.deform_groups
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
    first_taps = (graph.arange(sides[i]).unsqueeze(1) * stride[i] - padding[i] for i in range(2))
    y, x = ((first + along[i] * dilation[i]).cast(input.dtype) for i, first in enumerate(first_taps))
    origin = graph.stack([place.expand(*sides, taps) for place in (x.unsqueeze(0), y.unsqueeze(1))], axis=3)
    points, weights = by_tap(offset, 1, 2).take([1, 0], axis=6), by_tap(mask, 1) if mask else None
    columns = gather(value, Where(points, weights, origin.unsqueeze(3, 4)), axes=2, out_axes=3)

    pixels = images * sides[0] * sides[1]
    columns = columns.reshape(pixels, taps, groups, group_channels).transpose(2, 0, 1, 3)
    kernels = weight.reshape(groups, filters / groups, group_channels, taps).transpose(0, 3, 2, 1)
    depth = taps * group_channels
    sums = graph.op(
        "MatMul", columns.reshape(groups, pixels, depth), kernels.reshape(groups, depth, filters / groups)
    )
    output = sums.transpose(1, 0, 2).reshape(images, *sides, filters)
    return (output + bias if bias else output).transpose(0, 3, 1, 2)


# MMCVDeformConv2d and MMCVModulatedDeformConv2d, in the domains mmcv and mmdeploy.


def _read(
    names: Sequence[str], inputs: Sequence[Any], stride: Any, padding: Any, dilation: Any, **groups: int
) -> tuple[ConvolveArgs[Any], Groups]:
    """`names` are those of the node's inputs."""
    if len(padding) == 4:  # as mmdeploy writes it for the plain node
        if list(padding[::2]) != list(padding[1::2]):
            raise ValueError(f"padding is {list(padding)}; expected (h, w) or (h, h, w, w)")
        padding = padding[::2]
    if min(counts := Groups(**groups)) < 1:
        raise ValueError(
            f"groups is {counts.groups} and deform_groups {counts.deform_groups}; expected positive counts"
        )
    steps, given = rules.make_steps(stride, padding, dilation), dict(zip(names, inputs, strict=False))
    rules.output_sides((1, 1), (1, 1), *steps)  # for its checks of the steps
    arrays = given["input"], given["offset"], given["weight"], given.get("bias"), given.get("mask")
    return ConvolveArgs(*arrays, *steps), counts


def _run(names: Sequence[str], allocate: Allocate, *inputs: Any, **attributes: Any) -> None:
    args, counts = _read(names, inputs, **attributes)
    shape = CONVOLVE.infer(args).shape
    if (found := (args.form.groups, args.form.offset_groups)) != counts:
        raise ValueError(f"groups and deform_groups are {tuple(counts)}; the inputs' shapes give {found}")
    CONVOLVE.run(NumpyHost(), args, out=[allocate(shape)])


def _lower(names: Sequence[str], *inputs: Any, **attributes: Any) -> Any:
    return convolve(*_read(names, inputs, **attributes))


_PLAIN, _MODULATED = ("input", "offset", "weight"), ("input", "offset", "mask", "weight", "bias")
_ATTRIBUTES = {"stride": list, "padding": list, "dilation": list, "groups": int, "deform_groups": int}

PLAIN_NODE = CustomNode(
    op_type=PLAIN_OP_TYPE,
    domains=("mmcv", "mmdeploy"),
    signatures=tuple((values, offsets, values, values) for values, offsets in FLOAT_PAIRS),
    attributes=_ATTRIBUTES,
    run=partial(_run, _PLAIN),
    lower=partial(_lower, _PLAIN),
)
MODULATED_NODE = CustomNode(
    op_type=MODULATED_OP_TYPE,
    domains=("mmcv", "mmdeploy"),
    signatures=tuple((values, offsets, offsets, values, values, values) for values, offsets in FLOAT_PAIRS),
    attributes=_ATTRIBUTES,
    run=partial(_run, _MODULATED),
    lower=partial(_lower, _MODULATED),
    last_is_optional=True,
)
