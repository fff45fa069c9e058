"""What each registered operator becomes in ONNX.

One takes the operator's arguments, then the route. Tensors, and sizes that vary, are graph values.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from rtkernels.onnx import _attention, _boxes, _deform_conv, _nms, _roi_align, _sample
from rtkernels.ops.roi_align.rules import Pooling

if TYPE_CHECKING:
    from rtkernels.onnx._graph import Value


def _level_shapes(value: Value, tensor: Value | None, sizes: Sequence[Value | int]) -> Value:
    if tensor is not None:
        return tensor
    graph = value.graph
    flat = graph.concat([graph.value(size).cast("int64").ravel() for size in sizes])
    return graph.op("Reshape", flat, graph.value([-1, 2]))


def _attention_by(write: Callable[..., Value]) -> Callable[..., Value]:
    return lambda value, shapes, sizes, *rest: write(value, _level_shapes(value, shapes, sizes), *rest[:-1])


def _roi_align_rotated(features: Sequence[Value], rois: Value, *settings: Any) -> Value:
    return _roi_align.roi_align(features, rois, Pooling(*settings[: len(Pooling._fields)]))


def _sample_at(value: Value, points: Value, *arguments: Any) -> Value:
    weights, origin, batch, parameters, method, border, order, _ = arguments
    if parameters is not None or any(order) or "skirt" in border:
        raise NotImplementedError(
            "rtkernels::sample has no ONNX form for a derivative or a filter of your own"
        )
    if not value.example_shape or not points.example_shape:
        raise ValueError("rtkernels::sample cannot be exported here: the ranks of its inputs are unknown")
    borders, axes = border.split(","), len(value.example_shape) - 3
    borders = borders * axes if len(borders) == 1 else borders
    return _sample.sample(
        value, points, weights, origin, batch, method, borders, len(points.example_shape) - 4
    )


def _deform_conv2d(input: Value, offset: Value, weight: Value, *arguments: Any) -> Value:
    bias, mask, stride, padding, dilation, _ = arguments
    sizes = [*input.example_shape[1:2], *offset.example_shape[1:2], *weight.example_shape[1:]]
    if len(known := [size for size in sizes if size]) != 5:
        raise ValueError("rtkernels::deform_conv2d exports only with fixed channel counts and kernel size")
    channels, offset_channels, group_channels, rows, columns = known
    groups = channels // group_channels, offset_channels // (2 * rows * columns)
    settings = _deform_conv.Settings(stride, padding, dilation, *groups)
    return _deform_conv.deform_conv(input, offset, weight, bias, mask, settings)


TRANSLATIONS: dict[str, Callable[..., Value]] = {
    "rtkernels::box_iou_rotated": lambda *arguments: _boxes.box_iou(*arguments[:-1]),
    "rtkernels::deform_conv2d": _deform_conv2d,
    "rtkernels::ms_deform_attn": _attention_by(_attention.attention),
    "rtkernels::ms_deform_attn_fused": _attention_by(_attention.fused_attention),
    "rtkernels::nms_rotated": lambda *arguments: _nms.nms(*arguments[:-1]),
    "rtkernels::roi_align_rotated": _roi_align_rotated,
    "rtkernels::sample": _sample_at,
}


def translation_of(name: str) -> Callable[..., Value]:
    if name not in TRANSLATIONS:
        raise NotImplementedError(
            f"{name} has no ONNX form. Export the parts of the model before and after it."
        )
    return TRANSLATIONS[name]
