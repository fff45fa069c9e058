"""Rotated RoIAlign's CPU kernels. Vectors run over a band of channels.

Forward and the box gradient split over boxes. In the feature gradient a task owns a stripe of one map's
rows, sums it in cache from the boxes in order, and writes it out once: no atomics, no zeroing pass,
and the same bits for any number of threads.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

from rtkernels.ops.roi_align.cpu_lattice import Bins, Lattice, may_touch_rows, read_lattice
from rtkernels.ops.roi_align.cpu_walk import Map, Walk, each_bin, is_wide, write_row
from rtkernels.ops.roi_align.rules import Form
from rtkernels.ops.sampling.planes import pack_nchw
from rtkernels.ops.sampling.taps import Pixels, Taps, in_place
from rtkernels.runtime.cpu import rows, simd
from rtkernels.runtime.cpu.kernel import Address, Body, cpu_kernel
from rtkernels.runtime.cpu.memory import Pointer, fence
from rtkernels.runtime.cpu.simd import Value, Variable, constant, fma, loop, minimum, select, when

PACK_PIXELS = 1024  # a page of each plane
_PREFETCH_BINS = 4
_BIN_LANES = 4  # a bin's samples at the usual sampling ratio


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
    past_cache: int  # whether to write the output so
    moments: int = 0  # float64 [K, bands, 6], for the box gradient


class Striped(NamedTuple):
    table: Address
    order: Address  # boxes by map
    maps: Address
    height: int
    width: int
    pooled: Address
    tiles: Address
    bounds: Address  # int64: where each map's boxes start in `order`
    stripes: Address  # int64 [n, 4]: level, image, first row, end row
    images: int
    sums: Address
    sums_per_worker: int  # elements
    past_cache: int  # whether to write channels-last gradients so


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


def _boxes(
    task: Value, args: Any, source_dtype: str, strided: bool, width: int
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
        offset = lattice.image.to("int64") * map.image_stride + band * map.band_stride
        start, stride = Pointer(map.address, source_dtype) + offset, map.pixel_stride
        number = box.value
        pixels = Pixels(start, stride, map.height * map.width) if strided else in_place(start, stride, width)
        yield number, band, lattice, map, pixels


@cpu_kernel(Pooled)
def pool(form: Form, band: int, planar: bool, source_dtype: str, strided: bool) -> Body:
    """`planar`: the output is NCHW. `strided`: so is the source."""

    def body(task: Value, worker: Value, args: Any) -> None:
        walk = Walk(form, band, planar, args, worker)
        for box, number, lattice, map, source in _boxes(task, args, source_dtype, strided, band):
            taps = Taps(form.filter.taps**2, walk.capacity, band, form.real, source.entry)
            out = walk.pooled(box, number)
            for first, count in walk.tiles():
                for at, bins in walk.batches(lattice, first, count):
                    for chunk in walk.chunks(bins):
                        walk.fill(taps, source, bins, chunk, map, 0, map.height)
                        for bin, start, stop in each_bin(bins, chunk):
                            sums = walk.tile + (at + bin) * band if planar else walk.tile
                            taps.gather(source, start, stop, sums, accumulate=chunk[0] > 0)
                            if not planar:
                                write_row(out + (first + at + bin) * form.channels, sums, band, args)
                if planar:
                    walk.write_planes(out + first, count)
        with when(args.past_cache != 0):
            fence()

    return body


@cpu_kernel(Pooled)
def measure_moments(form: Form, band: int, planar: bool, source_dtype: str, strided: bool) -> Body:
    """Sums each sample's gradient by x and by y: plain, times its lattice column, and times its row."""

    def body(task: Value, worker: Value, args: Any) -> None:
        walk, lanes = Walk(form, band, planar, args, worker), _BIN_LANES
        for box, number, lattice, map, source in _boxes(task, args, source_dtype, strided, band):
            taps = Taps(form.filter.taps**2, lanes, band, form.real, source.entry)
            moments = [Variable(constant(0, "float64", lanes)) for _ in range(6)]
            for first, count in walk.tiles():
                gradient, stride = walk.gradient_rows(walk.pooled(box, number), first, count)
                for at in loop(0, count):
                    bin = Bins(form, lattice, first + at, 1, args.width)
                    vectors = (x for chunk in walk.chunks(bin) for x in bin.vectors(*chunk, lanes))
                    for _, i, j, exists in vectors:
                        footprint = bin.footprint(i, j, map.width, map.height)
                        footprint.keep_rows(0, map.height, exists)
                        taps.put(0, source.entries(footprint.pixels()))
                        taps.project(source, 0, lanes, lanes, gradient + at * stride)
                        _, *slopes = footprint.interpolate(taps.dots(0, lanes))
                        slopes = [slope.to("float64") for slope in slopes]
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
            x_u = fma(across.first, x, x_i) * across.per_sample
            y_u = fma(across.first, y, y_i) * across.per_sample
            x_v = fma(down.first, x, x_j) * down.per_sample
            y_v = fma(down.first, y, y_j) * down.per_sample
            angle = down.size * (cos * x_v - sin * y_v) - across.size * (sin * x_u + cos * y_u)
            sizes = across.by_size * (cos * x_u - sin * y_u), down.by_size * (sin * x_v + cos * y_v)
            fields = constant(0, "float64"), x * lattice.scale, y * lattice.scale, *sizes
            angle = select(args.clockwise != 0, -angle, angle)
            Pointer(args.out, roi_dtype)[box * 6] = simd.vector_of([*fields, angle])

    return body


def _write_stripe(
    form: Form, band: int, planar: bool, out: Pointer, sums: Pointer, pixels: Value, map: Map, args: Any
) -> None:
    if not planar:
        for pixel in loop(0, pixels):
            write_row(out + pixel * form.channels, sums + pixel * band, band, args)
        fence()
        return
    # A few planes at a time: a map's planes often share their cache sets.
    plane, side = map.height * map.width, rows.vector_lanes(form.real)
    for first in loop(0, pixels, PACK_PIXELS):
        for channel in loop(0, band, side):
            count, channels = minimum(pixels - first, PACK_PIXELS), minimum(band - channel, side)
            target, source = out + channel * plane + first, sums + first * band + channel
            rows.transpose(target, plane, source, band, count, channels, form.real, is_wide(band, form.real))


@cpu_kernel(Striped)
def scatter(form: Form, band: int, planar_gradient: bool, planar_features: bool) -> Body:
    def body(task: Value, worker: Value, args: Any) -> None:
        bands = form.channels // band
        level, image, top, end = (Pointer(args.stripes, "int64")[task // bands * 4 + i] for i in range(4))
        map, number = _read_map(args, level), task % bands
        sums, pixels = Pointer(args.sums, form.real) + worker * args.sums_per_worker, (end - top) * map.width
        sums.clear(pixels * band)
        walk, target = Walk(form, band, planar_gradient, args, worker), Pixels(sums, band)
        taps = Taps(form.filter.taps**2, walk.capacity, band, form.real)
        bounds = Pointer(args.bounds, "int64") + (level * args.images + image)
        for position in loop(bounds[0], bounds[1]):
            box = Pointer(args.order, "int64")[position]
            lattice = read_lattice(args.table, box)
            window = lattice.across.length, lattice.down.length
            with when(may_touch_rows(form, lattice, (0, 0), window, top, end)):
                for first, count in walk.tiles():
                    gradient, stride = walk.gradient_rows(walk.pooled(box, number), first, count)
                    for at, bins in walk.batches(lattice, first, count):
                        several = bins.count > 1
                        with when(several | may_touch_rows(form, lattice, bins.first, bins.counts, top, end)):
                            for chunk in walk.chunks(bins):
                                walk.fill(taps, target, bins, chunk, map, top, end)
                                for bin, start, stop in each_bin(bins, chunk):
                                    row = gradient + (at + bin) * stride
                                    if not planar_gradient:
                                        (row + _PREFETCH_BINS * stride).prefetch(min(band, 128))
                                    taps.scatter(target, start, stop, row, mostly_outside=True)
        out = Pointer(map.address, form.dtype) + (image * map.image_stride + number * map.band_stride)
        out += top * map.width * map.pixel_stride
        _write_stripe(form, band, planar_features, out, sums, pixels, map, args)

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
            pack_nchw(packed + pixel * band, planes + pixel, args.pixels, band, count, is_wide(band, real))

    return body
