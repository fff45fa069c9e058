"""One call's boxes on the CPU: checked, turned into lattices of samples, and sorted."""

from __future__ import annotations

import ctypes
import math
from collections.abc import Sequence
from functools import cache, lru_cache
from typing import Any

import numpy as np

from rtkernels.ops.roi_align import cpu_lattice, rules
from rtkernels.ops.roi_align.cpu_walk import TILE_BINS, Map
from rtkernels.ops.roi_align.rules import Form, Pooling, Regions
from rtkernels.runtime.arrays import ITEMSIZE, Array, Shape, from_numpy
from rtkernels.runtime.cpu.kernel import CpuKernel
from rtkernels.runtime.cpu.threads import workers_for
from rtkernels.runtime.host import Host, NumpyHost

CACHED_BYTES = 16 << 20  # a larger result is not expected to stay in the caches


@cache
def band_for(channels: int, wanted: int) -> int:
    """A divisor of `channels` near `wanted`, so that one kernel serves every band."""
    small = [n for n in range(1, math.isqrt(channels) + 1) if channels % n == 0]
    divisors = sorted({*small, *(channels // n for n in small)})
    below = max(n for n in divisors if n <= wanted)
    return below if below * 3 >= wanted or below == channels else min(n for n in divisors if n > wanted)


def map_of(array: Array, band: int, channels_last: bool) -> Map:
    _, channels, height, width = array.shape
    strides = (band, channels) if channels_last else (band * height * width, 1)
    return Map(array, height, width, channels * height * width, *strides)


@lru_cache(maxsize=256)
def _preparation(form: Form, shapes: tuple[Shape, ...], pooling: Pooling) -> tuple[CpuKernel, Array]:
    levels = [(*shape[2:], scale) for shape, scale in zip(shapes, pooling.spatial_scales, strict=True)]
    return cpu_lattice.prepare(form._replace(channels=0, dtype="")), from_numpy(np.array(levels, np.float64))


def _refuse_bad_rois(table: int, rois: int, boxes: int, dtype: str, images: int) -> None:
    bad = int(ctypes.c_double.from_address(table + 8 * boxes * cpu_lattice.FIELDS).value)
    if bad >= 0:
        row = Array(rois + bad * 6 * ITEMSIZE[dtype], (6,), (1,), dtype)
        raise rules.bad_roi(bad, NumpyHost().dense(row, "float64").tolist(), images)


def _write_words(address: int, *words: int) -> None:
    (ctypes.c_int64 * len(words)).from_address(address)[:] = list(words)


class Boxes:
    """`table` has a `cpu_lattice.Lattice` for each box. A map is one image of one level."""

    def __init__(self, host: Host, regions: Regions) -> None:
        form, rois, pooling, shapes = regions.form, regions.rois, regions.pooling, regions.shapes
        self.host, self.form, self.rois, self.pooling = host, form, rois, pooling
        self.channels_last = regions.channels_last
        self.count, self.levels, self.images = rois.shape[0], len(shapes), shapes[0][0]
        self.table = host.scratch(self.count * cpu_lattice.FIELDS + 1, "float64")
        prepare, levels = _preparation(form, shapes, pooling)
        sizes: Any = self.levels, self.images, pooling.height, pooling.width, pooling.sampling_ratio
        sizes += pooling.aligned, pooling.clockwise, pooling.finest_scale
        prepare.run(host, 1, 1, (rois, self.count, self.table, levels, *sizes))
        host.perform(_refuse_bad_rois, self.table, rois, self.count, rois.dtype, self.images)
        self.reads = pooling.samples * form.filter.taps**2  # pixels, by one box
        self.workers = workers_for(self.count * self.reads * form.channels, host.threads)

    def by_map(self) -> tuple[Array, Array]:
        """Box numbers map by map, and where each map's start. A kernel's work, so it can be replayed."""
        maps = self.levels * self.images
        order, bounds = self.host.scratch(self.count, "int64"), self.host.scratch(maps + 2, "int64")
        cpu_lattice.group_by_map().run(self.host, 1, 1, (self.table, self.count, maps, order, bounds))
        return order, bounds

    def by_place(self) -> tuple[Any, Any]:
        """The same in NumPy, and with each map's boxes sorted by where they lie."""
        keys = self.table.numpy()[cpu_lattice.Lattice._fields.index("order") : -1 : cpu_lattice.FIELDS]
        order = keys.argsort(kind="stable")
        return order, keys[order].searchsorted(np.arange(self.levels * self.images + 1))

    def tiles(self, band: int, workers: int) -> Array:
        bins = min(self.pooling.height * self.pooling.width, TILE_BINS)
        return self.host.scratch(workers * bins * band, self.form.real)

    def map_table(self, maps: Sequence[Map]) -> Array:
        table = self.host.scratch(len(maps) * len(Map._fields), "int64")
        self.host.perform(_write_words, table, *sum(maps, ()))
        return table
