"""Attention's CPU kernels. One vector holds all the samples of a (query, head); a plane is an (image, head).

Forward and the coordinate gradients split freely over queries. The value gradient is a second pass
whose tasks own disjoint pixels or channels and visit queries in order: no atomics, and the same bits
for any number of threads.
"""

from __future__ import annotations

from itertools import accumulate
from typing import Any, NamedTuple

from rtkernels.ops.attention.rules import Form
from rtkernels.ops.sampling.footprint import Footprint
from rtkernels.ops.sampling.taps import Pixels, Taps
from rtkernels.runtime.cpu import rows, simd
from rtkernels.runtime.cpu.kernel import Body, cpu_kernel
from rtkernels.runtime.cpu.memory import Pointer
from rtkernels.runtime.cpu.simd import Value, constant, fma, loop, select, when

_PREFETCH_QUERIES = 8


def sample_lanes(points: tuple[int, ...]) -> int:
    count = sum(points)
    return 1 << (count - 1).bit_length() if count < 8 else -(-count // 8) * 8


class Sampling(NamedTuple):
    # The first fields are the same in `Scattering`: `_Samples` reads them from either.
    locations: int
    weights: int
    reference: int
    levels: int  # int32 [3, lanes]: each sample's level's width, height and first pixel
    queries: int
    heads: int
    rows: int  # [B, Q, H, D]: the output, or its gradient
    source: int
    image_stride: int
    head_stride: int
    pixel_stride: int
    first_plane: int
    tile: int  # queries in a task
    grad_locations: int
    grad_weights: int
    grad_reference: int  # [B, Q, H, L, 2 or 4], or 0


class Scattering(NamedTuple):
    locations: int
    weights: int
    reference: int
    levels: int
    queries: int
    heads: int
    rows: int
    grad_value: int
    pixels: int
    parts: int  # int64 [part_count, 4]: first sample, end sample, first pixel, end pixel
    part_count: int
    sums: int  # scratch planes, or 0 to add straight into a zeroed grad_value
    sums_per_worker: int  # else there is one per band of every plane


class Packing(NamedTuple):
    value: int
    packed: int
    pixels: int
    heads: int
    first_plane: int
    planes: int
    tile: int  # pixels in a task


class _Samples:
    """Positions and weights of one (query, head) at a time."""

    def __init__(self, form: Form, args: Any) -> None:
        self.form, self.args = form, args
        self.count, self.lanes = sum(form.points), sample_lanes(form.points)
        table = Pointer(args.levels, "int32")
        self.width, self.height, self.start = ((table + i * self.lanes).load(self.lanes) for i in range(3))
        self.sizes = self.width.to(form.real), self.height.to(form.real)

    def _lanes_from(self, loaded: Value, picks: list[int]) -> Value:
        return loaded[picks + picks[-1:] * (self.lanes - self.count)].to(self.form.real)

    def locate(self, query: Value, head: Value) -> Footprint:
        """`query` counts over all images. Also sets `row`, `weights`, `offsets` and `per_offset`."""
        form, count, args = self.form, self.count, self.args
        self.row = query * args.heads + head
        ahead = args.heads * (_PREFETCH_QUERIES * count)
        locations = Pointer(args.locations, form.location_dtype) + self.row * (2 * count)
        weights = Pointer(args.weights, form.weight_dtype) + self.row * count
        (locations + 2 * ahead).prefetch(2 * count)
        (weights + ahead).prefetch(count)
        pairs = locations.load(2 * count)
        self.offsets = [self._lanes_from(pairs, list(range(axis, 2 * count, 2))) for axis in (0, 1)]
        self.weights = self._lanes_from(weights.load(count), list(range(count)))
        x, y = self._fused_positions(query) if form.reference_size else self._plain_positions()
        return Footprint(form.filter, x, y, self.width, self.height)

    def _plain_positions(self) -> list[Value]:
        self.per_offset: Any = self.sizes  # the position's derivative by the location
        both = zip(self.offsets, self.sizes, strict=True)
        if self.form.filter.taps > 1:
            return [fma(location, size, -0.5) for location, size in both]
        # Rounded twice, as torch would. The difference is NaN for a location that is not finite.
        return [
            simd.clamp(location, 0.0, 1.0) * size + 0.5 + (location - location) for location, size in both
        ]

    def _fused_positions(self, query: Value) -> list[Value]:
        form = self.form
        powers = simd.exp_of_nonpositive(self.weights - simd.fold(self.weights, simd.maximum))
        powers = powers[: self.count].padded(self.lanes)
        self.weights = powers * (1.0 / simd.fold(powers))
        per_query, size = len(form.points) * form.reference_size, form.reference_size
        reference = (Pointer(self.args.reference, form.reference_dtype) + query * per_query).load(per_query)
        levels = [level for level, points in enumerate(form.points) for _ in range(points)]
        fields = [self._lanes_from(reference, [level * size + i for level in levels]) for i in range(size)]
        centres = [fma(fields[axis], self.sizes[axis], -0.5) for axis in (0, 1)]
        if size == 2:
            self.per_offset = 1.0, 1.0
        else:
            self.per_offset = [
                fields[2 + axis] * (self.sizes[axis] * (0.5 / form.points[0])) for axis in (0, 1)
            ]
        return [fma(self.offsets[axis], self.per_offset[axis], centres[axis]) for axis in (0, 1)]

    def channels(self, prefetch: int, first: Any = 0) -> Pointer:
        """This row of the output or its gradient."""
        row = Pointer(self.args.rows, self.form.value_dtype) + self.row * self.form.channels + first
        (row + self.args.heads * (_PREFETCH_QUERIES * self.form.channels)).prefetch(min(prefetch, 128))
        return row


def _tile(task: Value, args: Any, source_dtype: str) -> tuple[Pixels, Value, Value, Value]:
    """The pixels, head and range of queries of a `Sampling` task."""
    tiles = (args.queries + args.tile - 1) // args.tile
    plane, first = args.first_plane + task // tiles, task % tiles * args.tile
    image, head = plane // args.heads, plane % args.heads
    source = Pointer(args.source, source_dtype) + (image * args.image_stride + head * args.head_stride)
    end = simd.minimum(first + args.tile, args.queries)
    return Pixels(source, args.pixel_stride), head, image * args.queries + first, image * args.queries + end


@cpu_kernel(Sampling)
def sample(form: Form, source_dtype: str) -> Body:
    def body(task: Value, _: Value, args: Any) -> None:
        source, head, first, end = _tile(task, args, source_dtype)
        samples = _Samples(form, args)
        taps = Taps(form.filter.taps**2, samples.lanes, form.channels, form.real)
        for query in loop(first, end):
            footprint = samples.locate(query, head)
            taps.put(0, footprint.pixels(samples.start), footprint.weights(samples.weights))
            taps.gather(source, 0, samples.count, samples.channels(form.channels))

    return body


def _chain(gradient: Value, factor: Any) -> Value:
    """A sample that is outside because `factor` is not finite still has no gradient."""
    return select(gradient == 0.0, 0.0, gradient * factor)


def _store_reference_gradient(samples: _Samples, by_position: list[Value], out: Pointer) -> None:
    form = samples.form
    fields = [gradient * size for gradient, size in zip(by_position, samples.sizes, strict=True)]
    if form.reference_size == 4:
        fields += [_chain(fields[axis], samples.offsets[axis] * (0.5 / form.points[0])) for axis in (0, 1)]
    ends = list(accumulate(form.points))
    sums = [simd.fold(field[end - form.points[0] : end]) for end in ends for field in fields]
    out[samples.row * len(sums)] = simd.vector_of(sums)


@cpu_kernel(Sampling)
def differentiate(form: Form, source_dtype: str) -> Body:
    """Gradients of everything but the values."""

    def body(task: Value, _: Value, args: Any) -> None:
        source, head, first, end = _tile(task, args, source_dtype)
        samples = _Samples(form, args)
        count, lanes = samples.count, samples.lanes
        taps = Taps(form.filter.taps**2, lanes, form.channels, form.real)
        for query in loop(first, end):
            footprint = samples.locate(query, head)
            taps.put(0, footprint.pixels(samples.start))
            taps.project(
                source, 0, lanes, min(lanes, rows.vector_lanes(form.real)), samples.channels(form.channels)
            )
            by_weight, *slopes = footprint.interpolate(taps.dots(0, lanes))
            by_position = [slope * samples.weights for slope in slopes]
            x, y = map(_chain, by_position, samples.per_offset)
            pairs = simd.shuffle(x, y, [i // 2 + i % 2 * lanes for i in range(2 * count)])
            if form.filter.taps == 1:
                pairs = constant(0, form.real, 2 * count)
            if form.reference_size:
                by_weight = samples.weights * (by_weight - simd.fold(by_weight * samples.weights))
                with when(args.grad_reference != 0):
                    _store_reference_gradient(samples, by_position, Pointer(args.grad_reference, form.real))
            for address, dtype, vector in (
                (args.grad_locations, form.location_dtype, pairs),
                (args.grad_weights, form.weight_dtype, by_weight[:count]),
            ):
                out = Pointer(address, dtype) + samples.row * vector.lanes
                (out + args.heads * (_PREFETCH_QUERIES * vector.lanes)).prefetch(vector.lanes)
                out.store(vector)

    return body


@cpu_kernel(Scattering)
def scatter(form: Form, band: int) -> Body:
    """The value gradient. A task owns `band` channels of some levels of a plane."""

    def body(task: Value, worker: Value, args: Any) -> None:
        bands = form.channels // band
        strip, part = task // args.part_count, Pointer(args.parts, "int64") + task % args.part_count * 4
        first_sample, end_sample, first_pixel, end_pixel = (part[i] for i in range(4))
        plane, channel = strip // bands, strip % bands * band
        image, head = plane // args.heads, plane % args.heads
        pixel_stride = args.heads * form.channels
        out = Pointer(args.grad_value, form.value_dtype)
        out += image * args.pixels * pixel_stride + head * form.channels + channel
        staged = args.sums != 0
        sums = (
            Pointer(args.sums, form.real)
            + select(args.sums_per_worker != 0, worker, strip) * args.pixels * band
        )
        with when(staged):
            (sums + first_pixel * band).clear((end_pixel - first_pixel) * band)
        target = Pixels(
            Pointer(select(staged, sums.address, out.address), form.real), select(staged, band, pixel_stride)
        )

        samples = _Samples(form, args)
        taps = Taps(form.filter.taps**2, samples.lanes, band, form.real)
        for query in loop(image * args.queries, (image + 1) * args.queries):
            footprint = samples.locate(query, head)
            taps.put(0, footprint.pixels(samples.start), footprint.weights(samples.weights))
            taps.scatter(target, first_sample, end_sample, samples.channels(band, channel))

        with when(staged):
            for pixel in loop(first_pixel, end_pixel):
                (out + (pixel + 16) * pixel_stride).prefetch(min(band, 128))
                rows.copy_row(out + pixel * pixel_stride, sums + pixel * band, band, form.real)

    return body


@cpu_kernel(Packing)
def pack(dtype: str, real: str, channels: int) -> Body:
    """Copies planes out of [B, S, H, D], where one head's pixels would all fall in a few cache sets."""

    def body(task: Value, _: Value, args: Any) -> None:
        slot, first = task % args.planes, task // args.planes * args.tile
        plane, stride = args.first_plane + slot, args.heads * channels
        source = Pointer(args.value, dtype) + (
            plane // args.heads * args.pixels * stride + plane % args.heads * channels
        )
        packed = Pointer(args.packed, real) + slot * args.pixels * channels
        for pixel in loop(first, simd.minimum(first + args.tile, args.pixels)):
            (source + (pixel + 16) * stride).prefetch(min(channels, 128))
            rows.copy_row(packed + pixel * channels, source + pixel * stride, channels, real)

    return body
