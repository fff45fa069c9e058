"""Rotated RoIAlign's CPU kernels. Vectors run over a band of channels.

Forward and the box gradient split over boxes. In the feature gradient a task owns a stripe of one map's
rows, sums it in cache from the boxes in order, and writes it out once: no atomics, no zeroing pass,
and the same bits for any number of threads.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

from rtkernels.ops.roi_align.cpu_lattice import LANES, Bin, Lattice, may_touch_rows, read_lattice
from rtkernels.ops.roi_align.rules import Form
from rtkernels.ops.sampling.taps import Pixels, Taps
from rtkernels.runtime.cpu import rows, simd
from rtkernels.runtime.cpu.kernel import Address, Body, cpu_kernel
from rtkernels.runtime.cpu.memory import Pointer
from rtkernels.runtime.cpu.simd import Value, Variable, constant, fma, loop, minimum, select, when

TILE_BINS = 64  # bins that are transposed together to or from NCHW
PACK_PIXELS = 256
_SAMPLES = 64  # of one bin, in the tap table at a time


class Map(NamedTuple):
    """A row of the int64 table of levels. Strides count elements."""

    address: Any
    height: Any
    width: Any
    image_stride: Any
    band_stride: Any
    pixel_stride: Any


class Pooled(NamedTuple):
    table: int
    order: int  # int64 box numbers, or 0 for all in turn
    maps: int
    height: int
    width: int
    pooled: int  # the output or its gradient
    tiles: int  # scratch: TILE_BINS rows of a band for each worker
    boxes: int
    tile: int  # boxes in a task
    first_band: int
    moments: int = 0  # float64 [K, bands, 6], for the box gradient


class Striped(NamedTuple):
    table: int
    order: int  # boxes by map
    maps: int
    height: int
    width: int
    pooled: int
    tiles: int
    bounds: int  # int64: where each map's boxes start in `order`
    stripes: int  # int64 [n, 4]: level, image, first row, end row
    images: int
    sums: int
    sums_per_worker: int  # elements


class Packing(NamedTuple):
    planes: int
    packed: int
    pixels: int
    bands: int
    tile: int  # pixels in a task


class BoxGradients(NamedTuple):
    table: Address
    moments: Address
    boxes: int
    bands: int
    clockwise: int
    out: Address


def _read_map(args: Any, level: Value) -> Map:
    row = Pointer(args.maps, "int64") + level.to("int64") * len(Map._fields)
    return Map._make(row[i] for i in range(len(Map._fields)))


def _bins(
    form: Form,
    band: int,
    planar: bool,
    writes: bool,
    args: Any,
    worker: Value,
    box: Value,
    channel: Value,
    lattice: Lattice,
) -> Iterator[tuple[Bin, Pointer]]:
    """Yields each bin with its row of the band: sums to fill if `writes`, else the gradient."""
    bins, pooled = args.height * args.width, Pointer(args.pooled, form.dtype)
    pooled += box * bins * form.channels + (channel * bins if planar else channel)
    tile = Pointer(args.tiles, form.real) + worker * minimum(bins, TILE_BINS) * band
    row, column = Variable(constant(0, "int64")), Variable(constant(0, "int64"))
    for first in loop(0, bins, TILE_BINS):
        count = minimum(bins - first, TILE_BINS)
        if planar and not writes:
            rows.transpose(tile, band, pooled + first, bins, band, count, form.real)
        for index in loop(0, count):
            own = pooled + (first + index) * form.channels
            yield (
                Bin(form, lattice, row.value, column.value),
                tile + index * band if planar else tile if writes else own,
            )
            if writes and not planar:
                rows.copy_row(own, tile, band, form.real)
            wraps = column.value + 1 == args.width
            row.value, column.value = row.value + wraps.to("int64"), select(wraps, 0, column.value + 1)
        if planar and writes:
            rows.transpose(pooled + first, bins, tile, band, count, band, form.real)


def _chunks(bin: Bin) -> Iterator[tuple[Value, Value]]:
    for first in loop(0, bin.samples, _SAMPLES):
        yield first, minimum(first + _SAMPLES, bin.samples)


def _boxes(
    task: Value, args: Any, source_dtype: str, strided: bool
) -> Iterator[tuple[Value, Value, Lattice, Map, Pixels]]:
    """The boxes of a `Pooled` task, each with its band number, lattice, map and pixels."""
    tiles = (args.boxes + args.tile - 1) // args.tile
    band, first = args.first_band + task // tiles, task % tiles * args.tile
    for position in loop(first, minimum(first + args.tile, args.boxes)):
        box = Variable(position)
        with when(args.order != 0):
            box.value = Pointer(args.order, "int64")[position]
        lattice = read_lattice(args.table, box.value)
        map = _read_map(args, lattice.level)
        start = Pointer(map.address, source_dtype) + (
            lattice.image.to("int64") * map.image_stride + band * map.band_stride
        )
        yield (
            box.value,
            band,
            lattice,
            map,
            Pixels(start, map.pixel_stride, map.height * map.width if strided else None),
        )


@cpu_kernel(Pooled)
def pool(form: Form, band: int, planar: bool, source_dtype: str, strided: bool) -> Body:
    """`planar`: the output is NCHW. `strided`: so is the source."""

    def body(task: Value, worker: Value, args: Any) -> None:
        taps = Taps(form.filter.taps**2, _SAMPLES, band, form.real)
        for box, number, lattice, map, source in _boxes(task, args, source_dtype, strided):
            weight = lattice.weight.to(form.real).spread(LANES)
            for bin, sums in _bins(form, band, planar, True, args, worker, box, number * band, lattice):
                rows.clear_row(sums, band)
                for first, end in _chunks(bin):
                    for sample, i, j, _ in bin.vectors(first, end):
                        footprint = bin.footprint(i, j, map.width, map.height)
                        taps.put(sample - first, footprint.pixels(), footprint.weights(weight))
                    taps.gather(source, 0, end - first, sums, accumulate=True)

    return body


@cpu_kernel(Pooled)
def measure_moments(form: Form, band: int, planar: bool, source_dtype: str, strided: bool) -> Body:
    """Sums each sample's gradient by x and by y: plain, times its lattice column, and times its row."""

    def body(task: Value, worker: Value, args: Any) -> None:
        taps = Taps(form.filter.taps**2, LANES, band, form.real)
        for box, number, lattice, map, source in _boxes(task, args, source_dtype, strided):
            moments = [Variable(constant(0, "float64", LANES)) for _ in range(6)]
            for bin, gradient in _bins(form, band, planar, False, args, worker, box, number * band, lattice):
                for first, end in _chunks(bin):
                    for _, i, j, exists in bin.vectors(first, end):
                        footprint = bin.footprint(i, j, map.width, map.height)
                        footprint.keep_rows(0, map.height, exists)
                        taps.put(0, footprint.pixels())
                        taps.project(source, 0, LANES, LANES, gradient)
                        slopes = [
                            slope.to("float64") for slope in footprint.interpolate(taps.dots(0, LANES))[1:]
                        ]
                        terms = [slope * factor for slope in slopes for factor in (1.0, i, j)]
                        for moment, term in zip(moments, terms, strict=True):
                            moment.value += term
            totals = simd.vector_of([simd.fold(moment.value) for moment in moments])
            Pointer(args.moments, "float64")[(box * (form.channels // band) + number) * 6] = totals

    return body


@cpu_kernel(BoxGradients)
def box_gradients(roi_dtype: str) -> Body:
    def body(_: Value, __: Value, args: Any) -> None:
        for box in loop(0, args.boxes):
            lattice, total = read_lattice(args.table, box), Variable(constant(0, "float64", 6))
            for band in loop(0, args.bands):
                total.value += (Pointer(args.moments, "float64") + (box * args.bands + band) * 6).load(6)
            x, x_i, x_j, y, y_i, y_j = (total.value[i] * lattice.weight for i in range(6))
            across, down, cos, sin = lattice.across, lattice.down, lattice.cos, lattice.sin
            # The same moments, with each sample's place as a fraction of the box's side.
            x_u, y_u = (
                fma(across.first, plain, moment) * across.per_sample for plain, moment in ((x, x_i), (y, y_i))
            )
            x_v, y_v = (
                fma(down.first, plain, moment) * down.per_sample for plain, moment in ((x, x_j), (y, y_j))
            )
            angle = down.size * (cos * x_v - sin * y_v) - across.size * (sin * x_u + cos * y_u)
            sizes = across.by_size * (cos * x_u - sin * y_u), down.by_size * (sin * x_v + cos * y_v)
            fields = constant(0, "float64"), x * lattice.scale, y * lattice.scale, *sizes
            Pointer(args.out, roi_dtype)[box * 6] = simd.vector_of(
                [*fields, select(args.clockwise != 0, -angle, angle)]
            )

    return body


def _write_stripe(
    form: Form, band: int, planar: bool, out: Pointer, sums: Pointer, pixels: Value, map: Map
) -> None:
    if not planar:
        for pixel in loop(0, pixels):
            rows.copy_row(out + pixel * form.channels, sums + pixel * band, band, form.real)
        return
    # A few planes at a time: a map's planes often share their cache sets.
    plane, side = map.height * map.width, rows.vector_lanes(form.real)
    for first in loop(0, pixels, PACK_PIXELS):
        for channel in loop(0, band, side):
            count, channels = minimum(pixels - first, PACK_PIXELS), minimum(band - channel, side)
            rows.transpose(
                out + channel * plane + first,
                plane,
                sums + first * band + channel,
                band,
                count,
                channels,
                form.real,
            )


@cpu_kernel(Striped)
def scatter(form: Form, band: int, planar_gradient: bool, planar_features: bool) -> Body:
    def body(task: Value, worker: Value, args: Any) -> None:
        bands = form.channels // band
        level, image, top, end = (Pointer(args.stripes, "int64")[task // bands * 4 + i] for i in range(4))
        map, number = _read_map(args, level), task % bands
        sums, pixels = Pointer(args.sums, form.real) + worker * args.sums_per_worker, (end - top) * map.width
        sums.clear(pixels * band)
        taps = Taps(form.filter.taps**2, _SAMPLES, band, form.real)
        bounds = Pointer(args.bounds, "int64") + (level * args.images + image)
        for position in loop(bounds[0], bounds[1]):
            box = Pointer(args.order, "int64")[position]
            lattice = read_lattice(args.table, box)
            weight = lattice.weight.to(form.real).spread(LANES)
            with when(
                may_touch_rows(form, lattice, (0, 0), (lattice.across.length, lattice.down.length), top, end)
            ):
                for bin, gradient in _bins(
                    form, band, planar_gradient, False, args, worker, box, number * band, lattice
                ):
                    with when(may_touch_rows(form, lattice, bin.first, bin.counts, top, end)):
                        for first, stop in _chunks(bin):
                            for sample, i, j, exists in bin.vectors(first, stop):
                                footprint = bin.footprint(i, j, map.width, map.height)
                                footprint.keep_rows(top, end - top, exists)
                                taps.put(sample - first, footprint.pixels(), footprint.weights(weight))
                            taps.scatter(Pixels(sums, band), 0, stop - first, gradient, mostly_outside=True)
        out = Pointer(map.address, form.dtype) + (image * map.image_stride + number * map.band_stride)
        _write_stripe(
            form, band, planar_features, out + top * map.width * map.pixel_stride, sums, pixels, map
        )

    return body


@cpu_kernel(Packing)
def pack(dtype: str, real: str, band: int) -> Body:
    """Turns bands of NCHW planes into rows of channels."""

    def body(task: Value, _: Value, args: Any) -> None:
        tiles = (args.pixels + args.tile - 1) // args.tile
        start, first = task // tiles * band * args.pixels, task % tiles * args.tile
        end = minimum(first + args.tile, args.pixels)
        planes, packed = Pointer(args.planes, dtype) + start, Pointer(args.packed, real) + start
        for pixel in loop(first, end, PACK_PIXELS):
            count = minimum(end - pixel, PACK_PIXELS)
            rows.transpose(packed + pixel * band, band, planes + pixel, args.pixels, band, count, real)

    return body
