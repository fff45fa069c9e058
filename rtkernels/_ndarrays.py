"""The public functions for NumPy and CuPy arrays."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from rtkernels._untraced import untraced
from rtkernels.ops import attention, boxes, roi_align
from rtkernels.ops.attention.rules import flatten_points, flatten_shapes
from rtkernels.ops.boxes.rules import make_threshold
from rtkernels.ops.roi_align.rules import make_pooling
from rtkernels.runtime import route
from rtkernels.runtime.arrays import Array, compute_dtype, from_dlpack, from_numpy
from rtkernels.runtime.host import CupyHost, NumpyHost


def _is_cupy(array: Any) -> bool:
    return any(kind.__module__.partition(".")[0] == "cupy" for kind in type(array).__mro__)


def _view(name: str, array: Any) -> Array:
    if isinstance(array, np.ndarray):
        return from_numpy(array)
    if _is_cupy(array):
        return from_dlpack(array, stream=-1)  # no handshake: we launch on CuPy's own stream
    raise TypeError(
        f"{name} is a {type(array).__name__}; expected the inputs to be all torch tensors, all NumPy arrays "
        "or all CuPy arrays (for JAX, use rtkernels.jax)"
    )


def _host(first: Array) -> NumpyHost | CupyHost:
    return (
        NumpyHost(route.current.route)
        if first.device == "cpu"
        else CupyHost(first.device, route.current.route)
    )


def _shapes(shapes: Any) -> attention.Shapes:
    return (
        _view("spatial_shapes", shapes)
        if isinstance(shapes, np.ndarray) or _is_cupy(shapes)
        else flatten_shapes(shapes)
    )


@untraced
def ms_deform_attn(
    value: Any, shapes: Any, locations: Any, weights: Any, points: Sequence[int], method: str
) -> Any:
    value = _view("value", value)
    host, samples = (
        _host(value),
        (_view("sampling_locations", locations), _view("attention_weights", weights)),
    )
    call = attention.plain(host, value, _shapes(shapes), *samples, flatten_points(points), method)
    return host.native(attention.forward(host, call))


@untraced
def ms_deform_attn_fused(value: Any, shapes: Any, reference: Any, offsets: Any, logits: Any) -> Any:
    value, reference = _view("value", value), _view("reference_points", reference)
    host, samples = _host(value), (_view("sampling_offsets", offsets), _view("attention_logits", logits))
    return host.native(
        attention.forward(host, attention.fused(host, value, _shapes(shapes), reference, *samples))
    )


@untraced
def roi_align_rotated(features: list[Any], rois: Any, settings: tuple[Any, ...], box_grad: bool) -> Any:
    maps, rois = [_view("input", feature) for feature in features], _view("rois", rois)
    host = _host(maps[0] if maps else rois)
    return host.native(roi_align.forward(host, maps, rois, make_pooling(*settings)))


@untraced
def box_iou_rotated(bboxes1: Any, bboxes2: Any, mode: str, aligned: bool, clockwise: bool) -> Any:
    first, second = _view("bboxes1", bboxes1), _view("bboxes2", bboxes2)
    host = _host(first)
    return host.native(boxes.iou(host, first, second, mode, aligned, clockwise))


@untraced
def nms_rotated(
    dets: Any, scores: Any, iou_threshold: float, labels: Any, clockwise: bool
) -> tuple[Any, Any]:
    given, ranks = _view("dets", dets), _view("scores", scores)
    host, classes = _host(given), None if labels is None else _view("labels", labels)
    keep = host.native(boxes.nms(host, given, ranks, make_threshold(iou_threshold), classes, clockwise))
    dtype = given.dtype if given.dtype == ranks.dtype else compute_dtype(given.dtype, ranks.dtype)
    kept = host.native(host.empty((len(keep), 6), dtype))
    kept[:, :5], kept[:, 5] = dets[keep], scores[keep]
    return kept, keep
