"""Rotated RoIAlign's three passes on the CPU."""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache

import numpy as np

from rtkernels.ops.checks import strides_for
from rtkernels.ops.roi_align import cpu_boxes
from rtkernels.ops.roi_align import cpu_kernels as kernels
from rtkernels.ops.roi_align.cpu_boxes import Boxes, band_for, map_of
from rtkernels.ops.roi_align.cpu_reading import Reading
from rtkernels.ops.roi_align.rules import Regions
from rtkernels.runtime.arrays import Array, Shape, from_numpy
from rtkernels.runtime.cpu.memory import goes_past_cache
from rtkernels.runtime.cpu.threads import workers_for
from rtkernels.runtime.host import Host

_GRADIENT_BAND = 64  # channels
_STRIPE_BYTES = 2 << 20  # a task sums one band's gradient over a stripe of rows, in cache


@lru_cache(maxsize=64)
def stripes_for(shapes: tuple[Shape, ...], band: int, workers: int) -> tuple[Array, int]:
    """The feature gradient's stripes, and the pixels in the largest."""
    images, channels = shapes[0][:2]
    per_map = -(-4 * workers * band // (images * channels)) if workers > 1 else 1
    stripes, largest = [], 1
    for level, (_, _, height, width) in enumerate(shapes):
        rows = max(1, min(-(-height // per_map), _STRIPE_BYTES // (4 * band * max(width, 1))))
        largest = max(largest, rows * width)
        tops = range(0, height, rows)
        stripes += [(level, image, top, min(top + rows, height)) for image in range(images) for top in tops]
    return from_numpy(np.array(stripes, np.int64)), largest


def forward(host: Host, regions: Regions, features: Sequence[Array], out: Array) -> None:
    Reading(Boxes(host, regions), kernels.pool).run(features, out)


def backward(host: Host, regions: Regions, grad_output: Array, planar: bool) -> list[Array]:
    """`planar`: the incoming gradient is NCHW."""
    boxes, form, shapes, channels_last = (
        Boxes(host, regions),
        regions.form,
        regions.shapes,
        regions.channels_last,
    )
    gradients = [host.empty(shape, form.dtype, strides_for(shape, channels_last)) for shape in shapes]
    workers = max(boxes.workers, workers_for(4 * sum(gradient.size for gradient in gradients), host.threads))
    band = band_for(form.channels, _GRADIENT_BAND)
    stripes, largest = stripes_for(shapes, band, workers)
    tasks = stripes.shape[0] * (form.channels // band)
    workers = max(1, min(workers, tasks))
    (order, bounds), pooling = boxes.by_map(), regions.pooling
    sums, tiles = host.empty((workers, largest * band), form.real), boxes.tiles(band, workers)
    maps = boxes.map_table([map_of(gradient, band, channels_last) for gradient in gradients])
    inputs = boxes.table, order, maps, pooling.height, pooling.width, grad_output
    scratch = tiles, bounds, stripes, boxes.images, sums, largest * band
    kernels.scatter(form, band, planar, not channels_last).run(
        host,
        tasks,
        workers,
        kernels.Striped(*inputs, *scratch, goes_past_cache(gradients, band, cpu_boxes.CACHED_BYTES)),
    )
    return gradients


def box_backward(host: Host, regions: Regions, features: Sequence[Array], grad_output: Array) -> Array:
    boxes, rois, pooling = Boxes(host, regions), regions.rois, regions.pooling
    reading = Reading(boxes, kernels.measure_moments)
    moments, out = host.empty((boxes.count, reading.bands, 6), "float64"), host.empty(rois.shape, rois.dtype)
    reading.run(features, grad_output, moments)
    arguments = kernels.BoxGradients(boxes.table, moments, boxes.count, reading.bands, pooling.clockwise, out)
    kernels.box_gradients(rois.dtype).run(host, 1, 1, arguments)
    return out
