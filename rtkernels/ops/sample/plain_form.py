"""The passes for a user's function: linear with a border of zeros, on one axis of rows, nothing broadcast."""

from __future__ import annotations

from math import prod
from typing import Any

import numpy as np

from rtkernels.ops.plain_forms import Function, PlainForm, fill, read
from rtkernels.ops.sample.rules import bad_image
from rtkernels.ops.sample.strided import StridedSamples
from rtkernels.ops.sampling.filters import LINEAR
from rtkernels.runtime.arrays import Array, Shape
from rtkernels.runtime.host import Host


def _samples(host: Host, call: StridedSamples) -> tuple[Any, Any, Any]:
    """The points [K, G, P, N] with their origin added, the weights [K, G, P], and each row's image [K]."""
    real, shape = call.form.real, (prod(call.rows), call.groups, call.points)
    operands: Any = [x and read(host, x, real).reshape(*shape, x.shape[-1]) for x in call.operands]
    points, weights, origin = operands
    batch = call.batch.numpy() if call.batch else np.arange(call.images)
    for row in np.flatnonzero((batch < 0) | (batch >= call.images)):
        raise bad_image(int(row), batch[row], call.images)
    points = points + (0 if origin is None else origin)
    weights = np.full(shape, 1 / max(call.points, 1), real) if weights is None else weights[..., 0].copy()
    return points, weights, batch.repeat(prod(call.rows[1:]))


def _shapes(call: StridedSamples) -> tuple[Shape, Shape]:
    """Of the value and of the result."""
    pixel = call.groups, call.form.channels
    return (call.images, *call.sides[::-1], *pixel), (prod(call.rows), *pixel)


def _gather(function: Function, host: Host, call: StridedSamples, value: Array, out: Array) -> None:
    maps, rows = _shapes(call)
    inputs = read(host, value, call.form.real).reshape(maps), *_samples(host, call)
    fill(host, out, call.form.real, lambda result: function(*inputs, result.reshape(rows)))


def _scatter(function: Function, host: Host, call: StridedSamples, grad_output: Array) -> Array:
    maps, rows = _shapes(call)
    sums = host.zeros(maps, call.form.real)
    function(read(host, grad_output, call.form.real).reshape(rows), *_samples(host, call), sums.numpy())
    return sums


def _correlate(
    function: Function, host: Host, call: StridedSamples, value: Array, query: Array, out: Array
) -> None:
    (maps, rows), (points, _, batch), real = _shapes(call), _samples(host, call), call.form.real
    inputs = read(host, query, real).reshape(rows), read(host, value, real).reshape(maps), points, batch
    fill(host, out, real, lambda result: function(*inputs, result.reshape(points.shape[:-1])))


def _is_plain(call: StridedSamples) -> bool:
    return call.form.filter is LINEAR and {*call.form.borders} == {"zeros"}


FORMS = {
    "forward": PlainForm("gather", _gather, "value, points, weights, batch, out", _is_plain),
    "backward": PlainForm("scatter", _scatter, "grad_out, points, weights, batch, grad_value", _is_plain),
}
SPLAT_FORMS = {
    "forward": PlainForm("scatter", _scatter, "values, points, weights, batch, out", _is_plain),
    "backward": PlainForm("gather", _gather, "grad_out, points, weights, batch, grad_values", _is_plain),
}
CORRELATE_FORMS = {
    "forward": PlainForm("correlate", _correlate, "query, value, points, batch, out", _is_plain),
}
