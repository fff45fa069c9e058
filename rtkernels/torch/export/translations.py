"""What each registered operator becomes in ONNX.

A translation takes the operator's own arguments. Tensors, and sizes that vary, come as graph values.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from rtkernels.onnx import _attention, _nms, _roi_align
from rtkernels.ops.roi_align.rules import Pooling

if TYPE_CHECKING:
    from rtkernels.onnx._graph import Value


def _level_shapes(value: Value, tensor: Value | None, sizes: Sequence[Value | int]) -> Value:
    if tensor is not None:
        return tensor
    graph = value.graph
    flat = graph.concat([graph.value(size).cast("int64").ravel() for size in sizes])
    return graph.op("Reshape", flat, graph.value([-1, 2]))


def _ms_deform_attn(
    value: Value,
    spatial_shapes: Value | None,
    level_sizes: Sequence[Value | int],
    locations: Value,
    weights: Value,
    points_per_level: Sequence[int],
    method: str,
    _route: str,
) -> Value:
    shapes = _level_shapes(value, spatial_shapes, level_sizes)
    return _attention.attention(value, shapes, locations, weights, points_per_level, method)


def _ms_deform_attn_fused(
    value: Value,
    spatial_shapes: Value | None,
    level_sizes: Sequence[Value | int],
    reference_points: Value,
    offsets: Value,
    logits: Value,
    _route: str,
) -> Value:
    shapes = _level_shapes(value, spatial_shapes, level_sizes)
    return _attention.fused_attention(value, shapes, reference_points, offsets, logits)


def _roi_align_rotated(features: Sequence[Value], rois: Value, *settings: Any) -> Value:
    return _roi_align.roi_align(features, rois, Pooling(*settings[: len(Pooling._fields)]))


def _nms_rotated(
    dets: Value, scores: Value, threshold: float, labels: Value | None, clockwise: bool, _route: str
) -> Value:
    return _nms.nms(dets, scores, threshold, labels, clockwise)


TRANSLATIONS: dict[str, Callable[..., Value]] = {
    "rtkernels::ms_deform_attn": _ms_deform_attn,
    "rtkernels::ms_deform_attn_fused": _ms_deform_attn_fused,
    "rtkernels::nms_rotated": _nms_rotated,
    "rtkernels::roi_align_rotated": _roi_align_rotated,
}
