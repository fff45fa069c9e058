"""Attention's CPU kernels. One vector holds a query's samples for a group of heads, usually of one.
A plane is an (image, group).

Forward and the coordinate gradients split freely over queries. The value gradient is a second pass
whose tasks own disjoint pixels or channels and visit queries in a fixed order: no atomics, and the same bits
for any number of threads.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable, Iterator
from itertools import accumulate
from typing import Any, NamedTuple

from rtkernels.ops.attention.rules import Form
from rtkernels.ops.sampling.footprint import Footprint
from rtkernels.ops.sampling.taps import PackedPixels, Pixels, Taps, in_place
from rtkernels.runtime.cpu import rows, simd
from rtkernels.runtime.cpu.kernel import Address, Body, cpu_kernel
from rtkernels.runtime.cpu.memory import Pointer, fence
from rtkernels.runtime.cpu.simd import Value, Variable, constant, fma, loop, select, when

_PREFETCH_QUERIES = 8
_PREFETCH_PIXELS = 16
_RUN_TAPS = 64  # of each sample, over a run of queries


def sample_lanes(count: int) -> int:
    return 1 << (count - 1).bit_length() if count < 8 else -(-count // 8) * 8


class Sampling(NamedTuple):
    # The first fields are the same in `Scattering`: `_Samples` reads them from either.
    locations: Address
    weights: Address
    reference: Address
    levels: Address  # int32 [3, lanes]: each sample's level's width, height and first pixel
    order: Address  # int32: the order in which to visit an image's queries, or 0
    queries: int
    heads: int
    rows: Address  # [B, Q, H, D]: the output, or its gradient
    source: Address  # the values, or the planes that `pack` made of them
    pixels: int
    first_plane: int
    tile: int  # queries in a task
    grad_locations: Address
    grad_weights: Address
    grad_reference: Address  # [B, Q, H, L, 2 or 4], or 0


class Scattering(NamedTuple):
    locations: Address
    weights: Address
    reference: Address
    levels: Address
    order: Address
    queries: int
    heads: int
    rows: Address
    grad_value: Address
    pixels: int
    parts: Address  # int64 [part_count, 4]: first sample, end sample, first pixel, end pixel
    part_count: int
    sums: Address  # scratch planes, with a spare pixel before each part
    sums_per_worker: int  # else there is one per band of every plane


class Packing(NamedTuple):
    value: Address
    packed: Address
    pixels: int
    heads: int
    first_plane: int
    planes: int
    tile: int  # pixels in a task


class Clearing(NamedTuple):
    memory: Address
    size: int
    tile: int  # elements in a task


class HeadShares(NamedTuple):
    shares: Address  # [queries, heads, width]
    total: Address
    queries: int  # of all images
    heads: int


class _Samples:
    """Positions and weights of one query and `group` heads at a time."""

    def __init__(self, form: Form, args: Any, group: int) -> None:
        self.form, self.args, self.group, self.per_head = form, args, group, sum(form.points)
        self.count = group * self.per_head
        self.lanes = sample_lanes(self.count)
        # With few samples a head, a query's reads would spend their time waiting for its positions.
        self.run_length = max(1, _RUN_TAPS // form.filter.taps**2) if group > 1 else 1
        table = Pointer(args.levels, "int32")
        self.width, self.height, self.start = ((table + i * self.lanes).load(self.lanes) for i in range(3))
        self.sizes = self.width.to(form.real), self.height.to(form.real)

    def _lanes_from(self, loaded: Value, picks: list[int]) -> Value:
        return loaded[picks + picks[-1:] * (self.lanes - self.count)].to(self.form.real)

    def over_each_head(self, vector: Value, combine: Any = operator.add) -> Value:
        """In a group, a head's samples are a power of two."""
        if self.group == 1:
            return simd.fold(vector, combine)
        for bit in range(self.per_head.bit_length() - 1):
            vector = combine(vector, vector[[lane ^ 1 << bit for lane in range(self.lanes)]])
        return vector

    def pixels(self, footprint: Footprint, spacing: Any, first: Any = 0) -> list[Value]:
        """In a group, taps index rows of one head's channels, of which a pixel has `spacing`."""
        pixels = footprint.pixels(self.start - first)
        if self.group == 1:
            return pixels
        heads = constant([lane // self.per_head for lane in range(self.lanes)], "int32", self.lanes)
        return [select(pixel < 0, -1, pixel * spacing + heads) for pixel in pixels]

    def taps(self, width: int, pixels: Pixels) -> Taps:
        return Taps(
            self.form.filter.taps**2, self.run_length * self.lanes, width, self.form.real, pixels.entry
        )

    def runs(self, first: Any, end: Value) -> Iterator[Callable[[], Iterable[tuple[Value, Any]]]]:
        """Splits the turns into runs. Calling a run walks its turns, each with its first slot in `taps`."""
        for start in loop(first, end, self.run_length):

            def run(start: Value = start) -> Iterable[tuple[Value, Any]]:
                if self.run_length == 1:
                    return [(start, 0)]
                turns = loop(start, simd.minimum(start + self.run_length, end))
                return ((turn, (turn - start) * self.lanes) for turn in turns)

            yield run

    def each_head(self, slot: Any) -> Iterator[tuple[int, Any]]:
        """Its first channel, and its first sample's slot."""
        return ((head * self.form.channels, slot + head * self.per_head) for head in range(self.group))

    def _query_at(self, turn: Value) -> Value:
        query = Variable(turn)
        with when(self.args.order != 0):
            query.value = Pointer(self.args.order, "int32")[turn].to("int64")
        return query.value

    def own_row(
        self, address: Value, dtype: str, width: int, first: Any = 0, used: int | None = None
    ) -> Pointer:
        """Into this row of a [B, Q, H, width] array, whose rows the hardware would not prefetch."""
        array = Pointer(address, dtype) + first
        (array + self._later_row * width).prefetch(min(used or width * self.group, 128))
        return array + self.row * width

    def move_to(self, image: Value, head: Value, turn: Value) -> Value:
        """Sets `row`, and gives the query's index among those of all images."""
        args = self.args
        turns = turn, simd.minimum(turn + _PREFETCH_QUERIES, args.queries - 1)
        query, later = (image * args.queries + self._query_at(turn) for turn in turns)
        self.row, self._later_row = query * args.heads + head, later * args.heads + head
        return query

    def locate(self, image: Value, head: Value, turn: Value) -> Footprint:
        """Moves to a query. Also sets `weights`, `offsets` and `per_offset`."""
        form, count, args = self.form, self.count, self.args
        query = self.move_to(image, head, turn)
        weights = self.own_row(args.weights, form.weight_dtype, self.per_head)
        pairs = self.own_row(args.locations, form.location_dtype, 2 * self.per_head).load(2 * count)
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
        powers = simd.exp_of_nonpositive(self.weights - self.over_each_head(self.weights, simd.maximum))
        powers = powers[: self.count].padded(self.lanes)
        self.weights = powers * (1.0 / self.over_each_head(powers))
        per_query, size = len(form.points) * form.reference_size, form.reference_size
        reference = (Pointer(self.args.reference, form.reference_dtype) + query * per_query).load(per_query)
        levels = [level for level, points in enumerate(form.points) for _ in range(points)] * self.group
        fields = [self._lanes_from(reference, [level * size + i for level in levels]) for i in range(size)]
        centres = [fma(fields[axis], self.sizes[axis], -0.5) for axis in (0, 1)]
        if size == 2:
            self.per_offset = 1.0, 1.0
        else:
            self.per_offset = [
                fields[2 + axis] * (self.sizes[axis] * (0.5 / form.points[0])) for axis in (0, 1)
            ]
        return [fma(self.offsets[axis], self.per_offset[axis], centres[axis]) for axis in (0, 1)]

    def channels(self, first: Any = 0, count: int | None = None) -> Pointer:
        """This row of the output or its gradient."""
        return self.own_row(self.args.rows, self.form.value_dtype, self.form.channels, first, count)


def _tile(
    task: Value, args: Any, form: Form, packed: bool, group: int
) -> tuple[Pixels, Value, Value, Value, Value]:
    """The pixels, image, head and range of turns of a `Sampling` task."""
    tiles = (args.queries + args.tile - 1) // args.tile
    slot, first = task // tiles, task % tiles * args.tile
    first_head = (args.first_plane + slot) * group
    image, head = first_head // args.heads, first_head % args.heads
    if packed:
        start = Pointer(args.source, form.real) + (slot * (args.pixels + 1) + 1) * form.channels
        source: Pixels = PackedPixels(start, form.channels)
    else:
        start = (
            Pointer(args.source, form.value_dtype) + (image * args.pixels * args.heads + head) * form.channels
        )
        source = in_place(start, form.channels if group > 1 else args.heads * form.channels, form.channels)
    end = simd.minimum(first + args.tile, args.queries)
    return source, image, head, first, end


@cpu_kernel(Sampling)
def sample(form: Form, packed: bool, group: int) -> Body:
    def body(task: Value, _: Value, args: Any) -> None:
        source, image, head, first, end = _tile(task, args, form, packed, group)
        samples = _Samples(form, args, group)
        taps = samples.taps(form.channels, source)
        for run in samples.runs(first, end):
            for turn, slot in run():
                footprint = samples.locate(image, head, turn)
                entries = source.entries(samples.pixels(footprint, args.heads))
                taps.put(slot, entries, footprint.weights(samples.weights))
            if not packed and group == 1:
                taps.prefetch(source, samples.count)
            for turn, slot in run():
                samples.move_to(image, head, turn)
                out = samples.channels()
                for channel, start in samples.each_head(slot):
                    taps.gather(source, start, start + samples.per_head, out + channel)

    return body


def _chain(gradient: Value, factor: Any) -> Value:
    """A sample that is outside because `factor` is not finite still has no gradient."""
    return select(gradient == 0.0, 0.0, gradient * factor)


def _store_reference_gradient(samples: _Samples, by_position: list[Value], out: Pointer) -> None:
    form = samples.form
    fields = [gradient * size for gradient, size in zip(by_position, samples.sizes, strict=True)]
    if form.reference_size == 4:
        fields += [_chain(fields[axis], samples.offsets[axis] * (0.5 / form.points[0])) for axis in (0, 1)]
    ends = list(accumulate(form.points * samples.group))
    sums = [simd.fold(field[end - form.points[0] : end]) for end in ends for field in fields]
    out[samples.row * (len(sums) // samples.group)] = simd.vector_of(sums)


def _store_gradients(samples: _Samples, footprint: Footprint, dots: list[Value]) -> None:
    form, args, count = samples.form, samples.args, samples.count
    by_weight, *slopes = footprint.interpolate(dots)
    by_position = [slope * samples.weights for slope in slopes]
    x, y = map(_chain, by_position, samples.per_offset)
    pairs = simd.shuffle(x, y, [i // 2 + i % 2 * samples.lanes for i in range(2 * count)])
    if form.filter.taps == 1:
        pairs = constant(0, form.real, 2 * count)
    if form.reference_size:
        by_weight = samples.weights * (by_weight - samples.over_each_head(by_weight * samples.weights))
        with when(args.grad_reference != 0):
            _store_reference_gradient(samples, by_position, Pointer(args.grad_reference, form.real))
    for address, dtype, vector in (
        (args.grad_locations, form.location_dtype, pairs),
        (args.grad_weights, form.weight_dtype, by_weight[:count]),
    ):
        samples.own_row(address, dtype, vector.lanes // samples.group).store(vector)


@cpu_kernel(Sampling)
def differentiate(form: Form, packed: bool, group: int) -> Body:
    """Gradients of everything but the values."""

    def body(task: Value, _: Value, args: Any) -> None:
        source, image, head, first, end = _tile(task, args, form, packed, group)
        samples = _Samples(form, args, group)
        taps, lanes = samples.taps(form.channels, source), samples.lanes
        at_once, per_row = min(lanes, rows.vector_lanes(form.real)), samples.per_head if group > 1 else None
        for run in samples.runs(first, end):
            for turn, slot in run():
                footprint = samples.locate(image, head, turn)
                taps.put(slot, source.entries(samples.pixels(footprint, args.heads)))
            if not packed and group == 1:
                taps.prefetch(source, samples.count)
            for turn, slot in run():
                samples.move_to(image, head, turn)
                taps.project(source, slot, lanes, at_once, samples.channels(), per_row)
            for turn, slot in run():
                if samples.run_length > 1:  # quicker than keeping every footprint
                    footprint = samples.locate(image, head, turn)
                _store_gradients(samples, footprint, taps.dots(slot, lanes))

    return body


@cpu_kernel(Scattering)
def scatter(form: Form, band: int, staged: bool, group: int, past_cache: bool) -> Body:
    """The value gradient. A task owns `band` channels of some levels of a head, or all of a group's.

    If `staged` it sums them in scratch and then writes them out; else it adds to a cleared gradient.
    """

    def body(task: Value, worker: Value, args: Any) -> None:
        bands, strip, part = form.channels // band, task // args.part_count, task % args.part_count
        first_sample, end_sample, first_pixel, end_pixel = (
            Pointer(args.parts, "int64")[part * 4 + i] for i in range(4)
        )
        first_head, channel, pixels = strip // bands * group, strip % bands * band, end_pixel - first_pixel
        image, head, pixel_stride = (
            first_head // args.heads,
            first_head % args.heads,
            args.heads * form.channels,
        )
        out = Pointer(args.grad_value, form.value_dtype if staged else form.real)
        out += (image * args.pixels + first_pixel) * pixel_stride + head * form.channels + channel
        width = band * group
        if staged:
            slot = select(args.sums_per_worker != 0, worker, strip)
            spare = (
                Pointer(args.sums, form.real)
                + (slot * (args.pixels + args.part_count) + first_pixel + part) * width
            )
            spare.clear((pixels + 1) * width)
            target: Pixels = PackedPixels(spare + width, band)
        else:
            target = in_place(out, band if group > 1 else pixel_stride, band)

        samples = _Samples(form, args, group)
        taps = samples.taps(band, target)
        for run in samples.runs(0, args.queries):
            for turn, slot in run():
                footprint = samples.locate(image, head, turn)
                indices = samples.pixels(footprint, group if staged else args.heads, first_pixel)
                taps.put(slot, target.entries(indices), footprint.weights(samples.weights))
            for turn, slot in run():
                samples.move_to(image, head, turn)
                gradient = samples.channels(channel, width)
                for offset, start in samples.each_head(slot):
                    taps.scatter(target, start + first_sample, start + end_sample, gradient + offset)

        if staged:
            for pixel in loop(0, pixels):
                if not past_cache:
                    (out + (pixel + _PREFETCH_PIXELS) * pixel_stride).prefetch(min(width, 128))
                row = target.first + pixel * width
                rows.copy_row(out + pixel * pixel_stride, row, width, form.real, past_cache)
            if past_cache:
                fence()

    return body


@cpu_kernel(Clearing)
def clear(real: str) -> Body:
    """In long runs, which the processor writes without reading them, and whose pages one worker faults in."""

    def body(task: Value, _: Value, args: Any) -> None:
        first = task * args.tile
        (Pointer(args.memory, real) + first).clear(simd.minimum(args.tile, args.size - first))

    return body


@cpu_kernel(Packing)
def pack(dtype: str, real: str, channels: int) -> Body:
    """Copies planes out of [B, S, H, D], where one head's pixels would all fall in a few cache sets."""

    def body(task: Value, _: Value, args: Any) -> None:
        stride, end = args.heads * channels, simd.minimum((task + 1) * args.tile, args.pixels)
        # In short runs, so that neighbouring heads are read while their page is still at hand.
        for first in loop(task * args.tile, end, _PREFETCH_PIXELS):
            for slot in loop(0, args.planes):
                image, head = (args.first_plane + slot) // args.heads, (args.first_plane + slot) % args.heads
                source = Pointer(args.value, dtype) + (image * args.pixels * stride + head * channels)
                spare = Pointer(args.packed, real) + slot * (args.pixels + 1) * channels
                with when(first == 0):
                    rows.clear_row(spare, channels)
                for pixel in loop(first, simd.minimum(first + _PREFETCH_PIXELS, end)):
                    (source + (pixel + _PREFETCH_PIXELS) * stride).prefetch(min(channels, 128))
                    rows.copy_row(spare + (pixel + 1) * channels, source + pixel * stride, channels, real)

    return body


@cpu_kernel(HeadShares)
def sum_heads(real: str, dtype: str, width: int) -> Body:
    def body(_: Value, __: Value, args: Any) -> None:
        for query in loop(0, args.queries):
            total = Variable(constant(0, real, width))
            for head in loop(0, args.heads):
                total.value += (Pointer(args.shares, real) + (query * args.heads + head) * width).load(width)
            Pointer(args.total, dtype)[query * width] = total.value

    return body
