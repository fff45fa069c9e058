"""RoIAlign for a user's function: one level at a time, in NCHW."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from rtkernels.ops.checks import strides_for
from rtkernels.ops.plain_forms import Function, PlainForm, fill, read
from rtkernels.ops.roi_align.rules import Regions, bad_roi, level_of
from rtkernels.runtime.arrays import Array
from rtkernels.runtime.host import Host


def _by_level(host: Host, regions: Regions) -> list[Any]:
    """Each level's rows, their boxes, and the settings to pool them with."""
    boxes = read(host, regions.rois, regions.form.real)
    images, pooling = regions.shapes[0][0], regions.pooling
    for row in np.flatnonzero(~(np.isfinite(boxes).all(1) & (boxes[:, 0] > -1) & (boxes[:, 0] < images))):
        raise bad_roi(int(row), boxes[row].tolist(), images)
    levels = level_of(np.sqrt(np.maximum(boxes[:, 3].astype(np.float64) * boxes[:, 4], 0)), pooling, np.int64)
    rows = [np.flatnonzero(levels == level) for level in range(len(regions.shapes))]
    return [
        (row, boxes[row], scale, *pooling.sampling)
        for row, scale in zip(rows, pooling.spatial_scales, strict=True)
    ]


def _forward(function: Function, host: Host, regions: Regions, features: Sequence[Array], out: Array) -> None:
    def write(result: Any) -> None:
        for feature, (rows, *settings) in zip(features, _by_level(host, regions), strict=True):
            part = result if len(features) == 1 else result[rows]
            function(read(host, feature, regions.form.real), *settings, part)
            if part is not result:
                result[rows] = part

    fill(host, out, regions.form.real, write)


def _backward(
    function: Function, host: Host, regions: Regions, grad_output: Array, planar: bool
) -> list[Array]:
    incoming, gradients = read(host, grad_output, regions.form.real), []
    for shape, (rows, *settings) in zip(regions.shapes, _by_level(host, regions), strict=True):
        sums = host.zeros(shape, regions.form.real)
        function(incoming[rows], *settings, sums.numpy())
        gradients.append(host.empty(shape, regions.form.dtype, strides_for(shape, regions.channels_last)))
        host.copy(gradients[-1], sums)
    return gradients


def _is_bilinear(regions: Regions) -> bool:
    return regions.form.filter.is_tent


_POOLING = "rois, spatial_scale, sampling_ratio, aligned, clockwise"
FORMS = {
    "forward": PlainForm("forward", _forward, f"input, {_POOLING}, out", _is_bilinear),
    "backward": PlainForm("backward", _backward, f"grad_out, {_POOLING}, grad_input", _is_bilinear),
}
