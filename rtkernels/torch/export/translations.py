"""What each registered operator becomes in ONNX.

One takes the operator's arguments, then the route. Tensors, and sizes that vary, are graph values.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from rtkernels.onnx import _attention, _boxes, _nms, _roi_align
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


TRANSLATIONS: dict[str, Callable[..., Value]] = {
    "rtkernels::box_iou_rotated": lambda *arguments: _boxes.box_iou(*arguments[:-1]),
    "rtkernels::ms_deform_attn": _attention_by(_attention.attention),
    "rtkernels::ms_deform_attn_fused": _attention_by(_attention.fused_attention),
    "rtkernels::nms_rotated": lambda *arguments: _nms.nms(*arguments[:-1]),
    "rtkernels::roi_align_rotated": _roi_align_rotated,
}


def translation_of(name: str) -> Callable[..., Value]:
    if name not in TRANSLATIONS:
        raise NotImplementedError(
            f"{name} has no ONNX form. Export the parts of the model before and after it."
        )
    return TRANSLATIONS[name]
