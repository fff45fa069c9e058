"""Runs a kernel that reads the features, forward or for the boxes' gradient, over every box and band.

A band is a run of channels. NCHW maps that many boxes crowd are first packed, a few bands at a time, into a
channels-last copy that stays in cache. All others are read where they lie.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from rtkernels.ops.roi_align import cpu_boxes, rules
from rtkernels.ops.roi_align import cpu_kernels as kernels
from rtkernels.ops.roi_align.cpu_boxes import Boxes, band_for, map_of
from rtkernels.ops.roi_align.cpu_walk import MOST_STAGED, TILE_BINS, Map
from rtkernels.runtime.arrays import Array
from rtkernels.runtime.cpu.kernel import Address, CpuKernel
from rtkernels.runtime.cpu.memory import goes_past_cache
from rtkernels.runtime.cpu.threads import tile_for

_CHANNELS_LAST_BAND, _PLANAR_BAND = 512, 32
_PACKED_BYTES = 8 << 20  # for every two workers: it should stay in the last-level cache


class Reading:
    def __init__(self, boxes: Boxes, get_kernel: Callable[..., CpuKernel]) -> None:
        self.boxes, self.get_kernel, self.planar = boxes, get_kernel, not boxes.channels_last
        self.band = band_for(boxes.form.channels, _PLANAR_BAND if self.planar else _CHANNELS_LAST_BAND)
        self.bands, self.tiles = boxes.form.channels // self.band, boxes.tiles(self.band, boxes.workers)
        self.packed: Array | None = None

    def run(self, features: Sequence[Array], pooled: Array, moments: Address = 0) -> None:
        """`pooled` is the output or its gradient."""
        boxes, form, order = self.boxes, self.boxes.form, None
        self.pooled, self.moments = pooled, moments
        stages = self.band <= MOST_STAGED and boxes.pooling.height * boxes.pooling.width <= TILE_BINS
        self.past_cache = goes_past_cache([pooled], self.band, cpu_boxes.CACHED_BYTES) and (
            stages or not self.planar
        )
        if not rules.is_small(boxes.rois, boxes.pooling, form.channels, boxes.channels_last):
            order, starts = boxes.by_place()
            if self.planar:
                order = self._read_crowded_maps(features, order, starts)
        if order is None or len(order):
            kernel = self.get_kernel(form, self.band, self.planar, form.dtype, self.planar)
            maps = [map_of(feature, self.band, not self.planar) for feature in features]
            self._launch(kernel, order, maps, 0, self.bands)

    def _launch(
        self, kernel: CpuKernel, order: Any, maps: Sequence[Map], first_band: int, bands: int
    ) -> None:
        boxes = self.boxes
        count = boxes.count if order is None else len(order)
        tile = tile_for(count, bands, boxes.workers)
        inputs = boxes.table, 0 if order is None else order.ctypes.data, boxes.map_table(maps)
        results = self.pooled, self.tiles, count, tile, first_band, self.past_cache, self.moments
        arguments = *inputs, boxes.pooling.height, boxes.pooling.width, *results
        kernel.run(boxes.host, bands * -(-count // tile), boxes.workers, arguments)

    def _read_crowded_maps(self, features: Sequence[Array], order: Any, starts: Any) -> Any:
        """Gives the boxes that lie on the other maps."""
        left = np.ones(len(order), bool)
        for index in np.flatnonzero(np.diff(starts)).tolist():
            (level, image), (first, end) = divmod(index, self.boxes.images), starts[index : index + 2]
            if (
                0
                < features[level].shape[2] * features[level].shape[3]
                <= 4 * (end - first) * self.boxes.reads
            ):
                self._read_packed(features[level], image, order[first:end])
                left[first:end] = False
        return order[left]

    def _read_packed(self, feature: Array, image: int, order: Any) -> None:
        host, form, workers, band = self.boxes.host, self.boxes.form, self.boxes.workers, self.band
        _, _, height, width = feature.shape
        pixels, band_size = height * width, height * width * band
        at_once = max(1, min(self.bands, _PACKED_BYTES * -(-workers // 2) // (4 * band_size)))
        if self.packed is None or self.packed.size < at_once * band_size:
            self.packed = host.empty((at_once * band_size,), form.real)
        pack, kernel = (
            kernels.pack(form.dtype, form.real, band),
            self.get_kernel(form, band, True, form.real, False),
        )
        for first in range(0, self.bands, at_once):
            bands = min(at_once, self.bands - first)
            planes = feature.address + (image * self.bands + first) * band_size * feature.itemsize
            tile = -(-tile_for(pixels, bands, workers) // kernels.PACK_PIXELS) * kernels.PACK_PIXELS
            packing = kernels.Packing(planes, self.packed.address, pixels, bands, tile)
            pack.run(host, bands * -(-pixels // tile), workers, packing)
            band_zero = self.packed.address - first * band_size * self.packed.itemsize
            maps = [Map(band_zero, height, width, 0, band_size, band)] * self.boxes.levels
            self._launch(kernel, order, maps, first, bands)
