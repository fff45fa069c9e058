"""Attention for a user's function: unfused, and with as many points on every level."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from rtkernels.ops.attention.rules import DenseInputs
from rtkernels.ops.plain_forms import Function, PlainForm, fill, give, read
from rtkernels.runtime.arrays import Array
from rtkernels.runtime.host import Host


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

    def __init__(self, host: Host, call: DenseInputs) -> None:
        real, points = call.form.real, np.array(call.form.points)
        value, locations, weights = (read(host, x, real) for x in (call.value, call.locations, call.weights))
        shapes = np.array(call.sizes, np.int64).reshape(-1, 2)
        self.exists = np.arange(points.max()) < points[:, None]
        shape = (*locations.shape[:3], *self.exists.shape)
        if call.reference:
            self.offsets = locations
            reference = read(host, call.reference, real)
            locations, weights, self.per_offset = unfuse(shapes, reference, locations, weights)
        elif not self.exists.all():  # the spare points lie outside and weigh nothing
            padded = np.full((*shape, 2), -2, real), np.zeros(shape, real)
            padded[0][:, :, :, self.exists], padded[1][:, :, :, self.exists] = locations, weights
            locations, weights = padded
        self.inputs = value, shapes, locations.reshape(*shape, 2), weights.reshape(shape)
        for array in self.inputs:
            array.flags.writeable = False  # all alike, so that Numba compiles once

    def original_gradients(self, call: DenseInputs, by_location: Any, by_weight: Any) -> list[Any]:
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


def _forward(function: Function, host: Host, call: DenseInputs, out: Array) -> None:
    inputs, by_head = _PlainAttention(host, call).inputs, (*out.shape[:2], *call.value.shape[2:])
    fill(host, out, call.form.real, lambda result: function(*inputs, result.reshape(by_head)))


def _backward(
    function: Function, host: Host, call: DenseInputs, grad_output: Array, needs: Sequence[bool]
) -> list[Array | None]:
    plain = _PlainAttention(host, call)
    incoming = read(host, grad_output, call.form.real).reshape(*grad_output.shape[:2], *call.value.shape[2:])
    by_value, by_location, by_weight = (np.zeros_like(plain.inputs[i]) for i in (0, 2, 3))
    function(*plain.inputs, incoming, by_value, by_location, by_weight)
    found = [by_value, *plain.original_gradients(call, by_location, by_weight), None]
    inputs = call.value, call.locations, call.weights, call.reference
    return [like and give(host, values, like) for like, values in zip(inputs, found, strict=False)]


def _is_bilinear(call: DenseInputs) -> bool:
    return call.form.filter.is_tent


_INPUTS, _GRADIENTS = "value, spatial_shapes, locations, weights", "grad_value, grad_locations, grad_weights"
FORMS = {
    "forward": PlainForm("forward", _forward, f"{_INPUTS}, out", _is_bilinear),
    "backward": PlainForm("backward", _backward, f"{_INPUTS}, grad_out, {_GRADIENTS}", _is_bilinear),
}
