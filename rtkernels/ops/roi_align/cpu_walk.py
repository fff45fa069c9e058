"""Traced: the walk over a box's bins that RoIAlign's CPU kernels share.

Bins are taken in tiles, which are transposed together to or from NCHW; a tile in batches, whose taps are
found together in full vectors; and a bin of many samples, in chunks.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

from rtkernels.ops.roi_align.cpu_lattice import Bins, Lattice
from rtkernels.ops.roi_align.rules import Form
from rtkernels.ops.sampling.planes import pack_nchw, unpack_nchw
from rtkernels.ops.sampling.taps import Pixels, Taps
from rtkernels.runtime.cpu import rows, simd
from rtkernels.runtime.cpu.memory import Pointer, on_stack
from rtkernels.runtime.cpu.simd import Value, loop, minimum, select, when

TILE_BINS = 64
MOST_STAGED = 64  # channels of an NCHW band that can be written past the cache
_TAPS = 1024  # in the table at a time: a whole box at the usual sizes
_CHUNK = 64  # most samples of one bin in a sum: a longer one would lose accuracy

Chunk = tuple[Value, Value]  # its first slot, and its end


class Map(NamedTuple):
    """A row of the int64 table of levels. Strides count elements."""

    address: Any
    height: Any
    width: Any
    image_stride: Any
    band_stride: Any
    pixel_stride: Any


def write_row(out: Pointer, sums: Pointer, band: int, args: Any) -> None:
    for past_cache in (False, True):
        with when(args.past_cache == past_cache):
            rows.copy_row(out, sums, band, sums.dtype, past_cache)


def is_wide(band: int, real: str) -> bool:
    return band % rows.vector_lanes(real) == 0


class Walk:
    """A worker's way through boxes' bins, with a row of the band for each: sums to fill, or the gradient."""

    def __init__(self, form: Form, band: int, planar: bool, args: Any, worker: Value) -> None:
        self.form, self.band, self.planar, self.args = form, band, planar, args
        self.wide = is_wide(band, form.real)
        self.bins = args.height * args.width
        self.tile = Pointer(args.tiles, form.real) + worker * minimum(self.bins, TILE_BINS) * band
        self.capacity = _CHUNK * max(1, _TAPS // _CHUNK // form.filter.taps**2)

    def pooled(self, box: Value, number: Value) -> Pointer:
        """The box's output or its gradient, from the band of this number on."""
        start = Pointer(self.args.pooled, self.form.dtype) + box * self.bins * self.form.channels
        return start + number * self.band * (self.bins if self.planar else 1)

    def tiles(self) -> Iterator[tuple[Value, Value]]:
        """Each one's first bin, and its number of bins."""
        for first in loop(0, self.bins, TILE_BINS):
            yield first, minimum(self.bins - first, TILE_BINS)

    def gradient_rows(self, pooled: Pointer, first: Value, count: Value) -> tuple[Pointer, int]:
        """A tile's first row, and the rows' stride."""
        if not self.planar:
            return pooled + first * self.form.channels, self.form.channels
        with when(count == self.bins):  # one run of memory, which the transpose would jump about in
            for at in loop(0, count * self.band, 64):
                (pooled + at).prefetch(64)
        pack_nchw(self.tile, pooled + first, self.bins, self.band, count, self.wide)
        return self.tile, self.band

    def write_planes(self, out: Pointer, count: Value) -> None:
        """From the tile to NCHW. Past the cache it must be the box's only tile."""
        streams = self.args.past_cache != 0
        with when(~streams):
            unpack_nchw(self.tile, out, self.bins, self.band, count, self.wide)
        if self.band <= MOST_STAGED:
            with when(streams):
                staged = on_stack(TILE_BINS * self.band, self.form.real)
                unpack_nchw(self.tile, staged, count, self.band, count, self.wide)
                for at in loop(0, count * self.band, self.band):
                    rows.copy_row(out + at, staged + at, self.band, self.form.real, past_cache=True)

    def batches(self, lattice: Lattice, first: Value, count: Value) -> Iterator[tuple[Value, Bins]]:
        """As many of a tile's bins as fit the tap table, or one; each batch with its place in the tile."""
        slots = simd.maximum(lattice.across.per_bin * lattice.down.per_bin, 1.0)
        step = select(slots > _CHUNK, 1.0, self.capacity / slots).to("int64")
        for at in loop(0, count, step):
            yield at, Bins(self.form, lattice, first + at, minimum(count - at, step), self.args.width)

    def chunks(self, bins: Bins) -> Iterator[Chunk]:
        """Ranges of slots that fit the table: at least one, and only one for several bins."""
        step = select(bins.slots_per_bin > _CHUNK, _CHUNK, self.capacity)
        for first in loop(0, simd.maximum(bins.slots, 1), step):
            yield first, minimum(first + step, bins.slots)

    def fill(
        self, taps: Taps, source: Pixels, bins: Bins, chunk: Chunk, map: Map, top: Any, end: Value
    ) -> None:
        """With the taps that lie in the map's rows [top, end)."""
        lanes = rows.vector_lanes(self.form.real)
        weight = bins.lattice.weight.to(self.form.real).spread(lanes)
        for slot, i, j, exists in bins.vectors(*chunk, lanes):
            footprint = bins.footprint(i, j, map.width, map.height)
            footprint.keep_rows(top, end - top, exists)
            taps.put(slot - chunk[0], source.entries(footprint.pixels()), footprint.weights(weight))


def each_bin(bins: Bins, chunk: Chunk) -> Iterator[tuple[Value, Value, Value]]:
    """Its number in the batch, and its range in the tap table."""
    for bin in loop(0, bins.count):
        yield bin, bin * bins.slots_per_bin, minimum((bin + 1) * bins.slots_per_bin, chunk[1] - chunk[0])
