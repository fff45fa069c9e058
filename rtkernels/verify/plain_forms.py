"""Runs a user's Numba function in place of a CPU kernel.

The function sees one plain form of its operator, as NumPy arrays of float32 or float64. The fused
form, uneven points, pyramids and half types are brought to that form here, so a whole model uses it.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from rtkernels.ops.attention.rules import Call
from rtkernels.ops.roi_align import rules as roi_rules
from rtkernels.runtime.arrays import Array, compute_dtype
from rtkernels.runtime.host import Host

Function = Callable[..., Any]


def _read(host: Host, array: Array, dtype: str) -> Any:
    values = host.dense(array, dtype).numpy()
    values.flags.writeable = False
    return values


def _fill(host: Host, out: Array, dtype: str, write: Callable[[Any], Any]) -> None:
    direct = out.dtype == dtype and out.contiguous
    result = out if direct else host.empty(out.shape, dtype)
    write(result.numpy())
    if not direct:
        host.copy(out, result)


def _give(host: Host, values: Any, like: Array) -> Array:
    result = host.empty(like.shape, like.dtype)
    _fill(host, result, values.dtype.name, lambda out: np.copyto(out, values.reshape(like.shape)))
    return result


def unfuse(shapes: Any, reference: Any, offsets: Any, logits: Any) -> tuple[Any, Any, Any]:
    """The plain form's locations and weights, and the locations' derivative by the offsets."""
    reference = reference[:, :, None, :, None]
    if reference.shape[-1] == 2:
        per_offset = (1 / np.maximum(shapes[:, None, ::-1], 1)).astype(offsets.dtype)
    else:
        per_offset = reference[..., 2:] / (2 * offsets.shape[4])
    powers = np.exp(logits - logits.max(-1, keepdims=True))
    weights = (powers / powers.sum(-1, keepdims=True)).reshape(offsets.shape[:5])
    return reference[..., :2] + offsets * per_offset, weights, per_offset


class _PlainAttention:
    """`inputs` are a call's value, shapes, locations and weights, with as many points on every level."""

    def __init__(self, host: Host, call: Call) -> None:
        real, points = call.form.real, np.array(call.form.points)
        value, locations, weights = (_read(host, x, real) for x in (call.value, call.locations, call.weights))
        shapes = np.array(call.sizes, np.int64).reshape(-1, 2)
        self.exists = np.arange(points.max()) < points[:, None]
        shape = (*locations.shape[:3], *self.exists.shape)
        if call.reference:
            self.offsets = locations
            reference = _read(host, call.reference, real)
            locations, weights, self.per_offset = unfuse(shapes, reference, locations, weights)
        elif not self.exists.all():  # the spare points lie outside and weigh nothing
            padded = np.full((*shape, 2), -2, real), np.zeros(shape, real)
            padded[0][:, :, :, self.exists], padded[1][:, :, :, self.exists] = locations, weights
            locations, weights = padded
        self.inputs = value, shapes, locations.reshape(*shape, 2), weights.reshape(shape)
        for array in self.inputs:
            array.flags.writeable = False  # all alike, so that Numba compiles once

    def original_gradients(self, call: Call, by_location: Any, by_weight: Any) -> list[Any]:
        """Of the call's locations, weights and reference points."""
        if not call.reference:
            uneven = not self.exists.all()
            return [x[:, :, :, self.exists] if uneven else x for x in (by_location, by_weight)]
        weights, by_reference = self.inputs[3], [by_location.sum((2, 4))]
        by_logit = weights * (by_weight - (weights * by_weight).sum((3, 4), keepdims=True))
        if call.form.reference_size == 4:
            moved = np.where(by_location == 0, 0, self.offsets)  # an offset may be infinite
            by_reference.append((by_location * moved).sum((2, 4)) / (2 * weights.shape[4]))
        return [by_location * self.per_offset, by_logit, np.concatenate(by_reference, -1)]


def _is_bilinear(filter: Any) -> bool:
    return filter.taps == 2 and filter.profile is None


def _attention_forward(function: Function, built_in: Function, host: Host, call: Call, out: Array) -> None:
    if not _is_bilinear(call.form.filter):
        return built_in(host, call, out)
    inputs, by_head = _PlainAttention(host, call).inputs, (*out.shape[:2], *call.value.shape[2:])
    _fill(host, out, call.form.real, lambda result: function(*inputs, result.reshape(by_head)))


def _attention_backward(
    function: Function, built_in: Function, host: Host, call: Call, grad_output: Array, needs: Sequence[bool]
) -> list[Array | None]:
    if not _is_bilinear(call.form.filter):
        return built_in(host, call, grad_output, needs)
    plain = _PlainAttention(host, call)
    incoming = _read(host, grad_output, call.form.real).reshape(*grad_output.shape[:2], *call.value.shape[2:])
    by_value, by_location, by_weight = (np.zeros_like(plain.inputs[i]) for i in (0, 2, 3))
    function(*plain.inputs, incoming, by_value, by_location, by_weight)
    found = [by_value, *plain.original_gradients(call, by_location, by_weight), None]
    inputs = call.value, call.locations, call.weights, call.reference
    return [like and _give(host, values, like) for like, values in zip(inputs, found, strict=False)]


def _by_level(host: Host, rois: Array, real: str, pooling: roi_rules.Pooling, images: int) -> list[Any]:
    """Each level's rows, their boxes, and the settings to pool them with."""
    boxes = _read(host, rois, real)
    for row in np.flatnonzero(~(np.isfinite(boxes).all(1) & (boxes[:, 0] > -1) & (boxes[:, 0] < images))):
        raise roi_rules.bad_roi(int(row), boxes[row].tolist(), images)
    sides = np.sqrt(np.maximum(boxes[:, 3].astype(np.float64) * boxes[:, 4], 0))
    levels = np.log2(sides / pooling.finest_scale + 1e-6).clip(0, len(pooling.scales) - 1).astype(int)
    rows = [np.flatnonzero(levels == level) for level in range(len(pooling.scales))]
    return [(row, boxes[row], scale, *pooling[3:6]) for row, scale in zip(rows, pooling.scales, strict=True)]


def _roi_forward(function: Function, built_in: Function, host: Host, form: Any, *arguments: Any) -> None:
    if not _is_bilinear(form.filter):
        return built_in(host, form, *arguments)
    features, rois, pooling, _, out = arguments
    levels = _by_level(host, rois, form.real, pooling, features[0].shape[0])

    def write(result: Any) -> None:
        for feature, (rows, *settings) in zip(features, levels, strict=True):
            part = result if len(levels) == 1 else result[rows]
            function(_read(host, feature, form.real), *settings, part)
            if part is not result:
                result[rows] = part

    _fill(host, out, form.real, write)


def _roi_backward(function: Function, built_in: Function, host: Host, form: Any, *arguments: Any) -> Any:
    if not _is_bilinear(form.filter):
        return built_in(host, form, *arguments)
    grad_output, _, rois, pooling, shapes, channels_last = arguments
    incoming, gradients = _read(host, grad_output, form.real), []
    levels = _by_level(host, rois, form.real, pooling, shapes[0][0])
    for shape, (rows, *settings) in zip(shapes, levels, strict=True):
        sums = host.zeros(shape, form.real)
        function(incoming[rows], *settings, sums.numpy())
        gradients.append(host.empty(shape, form.dtype, roi_rules.strides_for(shape, channels_last)))
        host.copy(gradients[-1], sums)
    return gradients


def _iou_forward(
    function: Function, _: Function, host: Host, first: Array, second: Array, *rest: Any
) -> None:
    real, (iof, clockwise, out) = compute_dtype(first.dtype, second.dtype), rest
    boxes = _read(host, first, real), _read(host, second, real)
    _fill(host, out, real, lambda result: function(*boxes, iof, clockwise, result))


_ATTENTION = "value, spatial_shapes, locations, weights"
_POOLING = "rois, spatial_scale, sampling_ratio, aligned, clockwise"
# For a record: "forward" or "backward" -> the pass's key, its adapter, and the user's function's parameters.
ATTENTION = {
    "forward": ("attention_forward", _attention_forward, f"{_ATTENTION}, out"),
    "backward": (
        "attention_backward",
        _attention_backward,
        f"{_ATTENTION}, grad_out, grad_value, grad_locations, grad_weights",
    ),
}
ROI_ALIGN = {
    "forward": ("roi_align_forward", _roi_forward, f"input, {_POOLING}, out"),
    "backward": ("roi_align_backward", _roi_backward, f"grad_out, {_POOLING}, grad_input"),
}
IOU = {"forward": ("box_iou", _iou_forward, "bboxes1, bboxes2, iof, clockwise, out")}
