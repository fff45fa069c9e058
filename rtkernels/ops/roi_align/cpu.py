"""Splits rotated RoIAlign into tasks for the CPU kernels."""

from __future__ import annotations

import ctypes
import math
from collections.abc import Callable, Sequence
from functools import cache, lru_cache
from typing import Any

import numpy as np

from rtkernels.ops.roi_align import cpu_kernels as kernels
from rtkernels.ops.roi_align import cpu_lattice, rules
from rtkernels.ops.roi_align.cpu_kernels import Map
from rtkernels.ops.roi_align.rules import Form, Pooling
from rtkernels.runtime.arrays import ITEMSIZE, Array, Shape, from_numpy
from rtkernels.runtime.cpu.kernel import Address, CpuKernel
from rtkernels.runtime.cpu.threads import tile_for, workers_for
from rtkernels.runtime.host import Host, NumpyHost

_CHANNELS_LAST_BAND = 512
_PLANAR_BAND = 32
_GRADIENT_BAND = 64
_PACKED_BYTES = 8 << 20  # of one wave for every two workers: it should stay in the last-level cache
_STRIPE_BYTES = 2 << 20
_FEW_BOXES = 32  # not worth sorting
_FEW_TOUCHES = 1 << 16  # not worth planning for
_MAP, _ORDER = map(cpu_lattice.Lattice._fields.index, ("map", "order"))


@cache
def band_for(channels: int, wanted: int) -> int:
    """A divisor of `channels` near `wanted`, so that one kernel serves every band."""
    small = [n for n in range(1, math.isqrt(channels) + 1) if channels % n == 0]
    divisors = sorted({*small, *(channels // n for n in small)})
    below = max(n for n in divisors if n <= wanted)
    return below if below * 3 >= wanted or below == channels else min(n for n in divisors if n > wanted)


def _map_row(array: Array, band: int, channels_last: bool) -> Map:
    _, channels, height, width = array.shape
    strides = (band, channels) if channels_last else (band * height * width, 1)
    return Map(array, height, width, channels * height * width, *strides)


@lru_cache(maxsize=256)
def _preparation(form: Form, shapes: tuple[Shape, ...], pooling: Pooling) -> tuple[CpuKernel, Array]:
    levels = [(*shape[2:], scale) for shape, scale in zip(shapes, pooling.scales, strict=True)]
    return cpu_lattice.prepare(form._replace(channels=0, dtype="")), from_numpy(np.array(levels, np.float64))


def _refuse_bad_rois(table: int, rois: int, boxes: int, dtype: str, images: int) -> None:
    bad = int(ctypes.c_double.from_address(table + 8 * boxes * cpu_lattice.FIELDS).value)
    if bad >= 0:
        row = Array(rois + bad * 6 * ITEMSIZE[dtype], (6,), (1,), dtype)
        raise rules.bad_roi(bad, NumpyHost().dense(row, "float64").tolist(), images)


def _write_words(address: int, *words: int) -> None:
    (ctypes.c_int64 * len(words)).from_address(address)[:] = list(words)


def _map_table(host: Host, maps: Sequence[Map]) -> Array:
    table = host.scratch(len(maps) * len(Map._fields), "int64")
    host.perform(_write_words, table, *sum(maps, ()))
    return table


class _Work:
    """The boxes' lattices, and what follows from them."""

    def __init__(
        self, host: Host, form: Form, rois: Array, pooling: Pooling, shapes: Sequence[Shape]
    ) -> None:
        self.host, self.form, self.pooling, self.shapes = host, form, pooling, shapes
        self.boxes, self.images = rois.shape[0], shapes[0][0]
        self.table = host.scratch(self.boxes * cpu_lattice.FIELDS + 1, "float64")
        prepare, levels = _preparation(form, tuple(shapes), pooling)
        sizes = len(shapes), self.images, *pooling[:2], *pooling[3:]
        prepare.run(host, 1, 1, (rois, self.boxes, self.table, levels, *sizes))
        host.perform(_refuse_bad_rois, self.table, rois, self.boxes, rois.dtype, self.images)
        self.bins = pooling.height * pooling.width
        samples = pooling.sampling_ratio**2 if pooling.sampling_ratio > 0 else 8  # a guess, for planning only
        self.touches = self.bins * samples * form.filter.taps**2  # by one box
        self.workers = workers_for(self.boxes * self.touches * form.channels, host.threads)

    def sorted_boxes(self, column: int) -> tuple[Any, Any]:
        """Box numbers in order of a column that groups them by map, and where each map's start."""
        self.host.forbid_replay()
        keys = self.table.numpy()[column : -1 : cpu_lattice.FIELDS]
        order = keys.argsort(kind="stable")
        return order, keys[order].searchsorted(np.arange(len(self.shapes) * self.images + 1))

    def tiles(self, band: int, workers: int) -> Array:
        return self.host.scratch(workers * min(self.bins, kernels.TILE_BINS) * band, self.form.real)

    def band(self, channels_last: bool) -> int:
        return band_for(self.form.channels, _CHANNELS_LAST_BAND if channels_last else _PLANAR_BAND)

    def read_features(
        self,
        get_kernel: Callable[..., CpuKernel],
        features: Sequence[Array],
        channels_last: bool,
        pooled: Array,
        moments: Address = 0,
    ) -> None:
        """Runs a `Pooled` kernel over every box and band."""
        form, workers, band = self.form, self.workers, self.band(channels_last)
        bands, tiles = form.channels // band, self.tiles(band, workers)

        def run(kernel: CpuKernel, order: Any, maps: Sequence[Map], first_band: int, band_count: int) -> None:
            boxes = self.boxes if order is None else len(order)
            tile = tile_for(boxes, band_count, workers)
            inputs = self.table, 0 if order is None else order.ctypes.data, _map_table(self.host, maps)
            arguments = (*inputs, *self.pooling[:2], pooled, tiles, boxes, tile, first_band, moments)
            kernel.run(self.host, band_count * -(-boxes // tile), workers, arguments)

        order = None
        if self.boxes > _FEW_BOXES or not (
            channels_last or self.boxes * self.touches * form.channels < _FEW_TOUCHES
        ):
            order, bounds = self.sorted_boxes(_ORDER)
            if not channels_last:
                order = self._read_packed(get_kernel, run, features, order, bounds)
        if order is None or len(order):
            maps = [_map_row(feature, band, channels_last) for feature in features]
            run(
                get_kernel(form, band, not channels_last, form.dtype, not channels_last),
                order,
                maps,
                0,
                bands,
            )

    def _read_packed(
        self,
        get_kernel: Callable[..., CpuKernel],
        run: Callable[..., None],
        features: Sequence[Array],
        order: Any,
        bounds: Any,
    ) -> Any:
        """Serves crowded NCHW maps from a transposed copy, a few bands at a time. Gives the other boxes."""
        form, workers, band = self.form, self.workers, self.band(False)
        bands, left = form.channels // band, np.ones(len(order), bool)
        packed = None
        for index in np.flatnonzero(np.diff(bounds)).tolist():
            feature, boxes = features[index // self.images], slice(bounds[index], bounds[index + 1])
            pixels = feature.shape[2] * feature.shape[3]
            if not pixels or 4 * (boxes.stop - boxes.start) * self.touches < pixels:
                continue
            left[boxes], band_size = False, pixels * band
            wave = max(1, min(bands, _PACKED_BYTES * -(-workers // 2) // (4 * band_size)))
            if packed is None or packed.size < wave * band_size:
                packed = self.host.empty((wave * band_size,), form.real)
            for first in range(0, bands, wave):
                count = min(wave, bands - first)
                planes = (
                    feature.address + (index % self.images * bands + first) * band_size * feature.itemsize
                )
                tile = -(-tile_for(pixels, count, workers) // kernels.PACK_PIXELS) * kernels.PACK_PIXELS
                packing = kernels.Packing(planes, packed.address, pixels, count, tile)
                kernels.pack(form.dtype, form.real, band).run(
                    self.host, count * -(-pixels // tile), workers, packing
                )
                band_zero = packed.address - first * band_size * packed.itemsize
                source = Map(band_zero, feature.shape[2], feature.shape[3], 0, band_size, band)
                run(
                    get_kernel(form, band, True, form.real, False),
                    order[boxes],
                    [source] * len(features),
                    first,
                    count,
                )
        return order[left]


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


def forward(
    host: Host,
    form: Form,
    features: Sequence[Array],
    rois: Array,
    pooling: Pooling,
    channels_last: bool,
    out: Array,
) -> None:
    work = _Work(host, form, rois, pooling, [feature.shape for feature in features])
    work.read_features(kernels.pool, features, channels_last, out)


def backward(
    host: Host,
    form: Form,
    grad_output: Array,
    planar: bool,
    rois: Array,
    pooling: Pooling,
    shapes: Sequence[Shape],
    channels_last: bool,
) -> list[Array]:
    work = _Work(host, form, rois, pooling, shapes)
    gradients = [host.empty(shape, form.dtype, rules.strides_for(shape, channels_last)) for shape in shapes]
    workers = max(work.workers, workers_for(4 * sum(gradient.size for gradient in gradients), host.threads))
    band = band_for(form.channels, _GRADIENT_BAND)
    stripes, largest = stripes_for(tuple(shapes), band, workers)
    tasks = stripes.shape[0] * (form.channels // band)
    workers = max(1, min(workers, tasks))
    order, bounds = work.sorted_boxes(_MAP)
    sums, tiles = host.empty((workers, largest * band), form.real), work.tiles(band, workers)
    maps = _map_table(host, [_map_row(gradient, band, channels_last) for gradient in gradients])
    inputs = work.table.address, order.ctypes.data, maps.address, *pooling[:2], grad_output.address
    scratch = tiles.address, bounds.ctypes.data, stripes.address, work.images, sums.address, largest * band
    kernels.scatter(form, band, planar, not channels_last).run(
        host, tasks, workers, kernels.Striped(*inputs, *scratch)
    )
    return gradients


def box_backward(
    host: Host,
    form: Form,
    grad_output: Array,
    features: Sequence[Array],
    rois: Array,
    pooling: Pooling,
    channels_last: bool,
) -> Array:
    work = _Work(host, form, rois, pooling, [feature.shape for feature in features])
    bands = form.channels // work.band(channels_last)
    moments, out = host.empty((work.boxes, bands, 6), "float64"), host.empty(rois.shape, rois.dtype)
    work.read_features(kernels.measure_moments, features, channels_last, grad_output, moments)
    arguments = kernels.BoxGradients(work.table, moments, work.boxes, bands, pooling.clockwise, out)
    kernels.box_gradients(rois.dtype).run(host, 1, 1, arguments)
    return out
