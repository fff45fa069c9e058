"""The CPU kernels that read attention's values: forward and the coordinate gradients. Any split will do."""

from __future__ import annotations

import math
from itertools import accumulate
from typing import Any, NamedTuple

from rtkernels.ops.attention.cpu_samples import Samples
from rtkernels.ops.attention.rules import Form
from rtkernels.ops.sampling import planes
from rtkernels.ops.sampling.footprint import Footprint
from rtkernels.ops.sampling.taps import PackedPixels, Pixels, in_place
from rtkernels.runtime.cpu import rows, simd
from rtkernels.runtime.cpu.kernel import Address, Body, cpu_kernel
from rtkernels.runtime.cpu.memory import Pointer, fence
from rtkernels.runtime.cpu.simd import Value, Variable, constant, loop, select, when

PREFETCH_PIXELS = 16


class Sampling(NamedTuple):
    # The first fields are the same in `cpu_scatter.Scattering`: `Samples` reads them from either.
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


class Packing(NamedTuple):
    value: Address
    packed: Address
    pixels: int
    heads: int
    first_plane: int
    planes: int
    tile: int  # pixels in a task


class HeadShares(NamedTuple):
    shares: Address  # [queries, heads, width]
    total: Address
    queries: int  # of all images
    heads: int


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
        row = image * args.pixels * args.heads + head
        start = Pointer(args.source, form.value_dtype) + row * form.channels
        source = in_place(start, form.channels if group > 1 else args.heads * form.channels, form.channels)
    end = simd.minimum(first + args.tile, args.queries)
    return source, image, head, first, end


@cpu_kernel(Sampling)
def sample(form: Form, packed: bool, group: int, past_cache: bool = False) -> Body:
    def body(task: Value, _: Value, args: Any) -> None:
        source, image, head, first, end = _tile(task, args, form, packed, group)
        samples = Samples(form, args, group, in_runs=packed)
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
                if past_cache:  # so without prefetching
                    out = Pointer(args.rows, form.value_dtype) + samples.row * form.channels
                else:
                    out = samples.channels()
                for channel, start in samples.each_head(slot):
                    taps.gather(source, start, start + samples.per_head, out + channel, past_cache=past_cache)
        if past_cache:
            fence()

    return body


def _chain(gradient: Value, factor: Any) -> Value:
    """A sample that is outside because `factor` is not finite still has no gradient."""
    return select(gradient == 0.0, 0.0, gradient * factor)


def _store_reference_gradient(samples: Samples, by_position: list[Value], out: Pointer) -> None:
    form = samples.form
    fields = [gradient * size for gradient, size in zip(by_position, samples.sizes, strict=True)]
    if form.reference_size == 4:
        fields += [_chain(fields[axis], samples.offsets[axis] * (0.5 / form.points[0])) for axis in (0, 1)]
    ends = list(accumulate(form.points * samples.group))
    sums = [simd.fold(field[end - form.points[0] : end]) for end in ends for field in fields]
    out[samples.row * (len(sums) // samples.group)] = simd.vector_of(sums)


def store_gradients(samples: Samples, footprint: Footprint, dots: list[Value]) -> None:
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
        samples = Samples(form, args, group)
        taps, lanes = samples.taps(form.channels, source), samples.lanes
        at_once = math.gcd(lanes, rows.vector_lanes(form.real))
        per_row = samples.per_head if group > 1 else None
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
                if samples.run_length > 1:  # only the last query's footprint is still at hand
                    footprint = samples.locate(image, head, turn)
                store_gradients(samples, footprint, taps.dots(slot, lanes))

    return body


@cpu_kernel(Packing)
def pack(dtype: str, real: str, channels: int) -> Body:
    """Copies planes out of [B, S, H, D], where one head's pixels would all fall in a few cache sets."""

    def body(task: Value, _: Value, args: Any) -> None:
        end = simd.minimum((task + 1) * args.tile, args.pixels)
        # In short runs, so that neighbouring heads are read while their page is still at hand.
        for first in loop(task * args.tile, end, PREFETCH_PIXELS):
            for slot in loop(0, args.planes):
                image, head = (args.first_plane + slot) // args.heads, (args.first_plane + slot) % args.heads
                source = Pointer(args.value, dtype) + (image * args.pixels * args.heads + head) * channels
                spare = Pointer(args.packed, real) + slot * (args.pixels + 1) * channels
                with when(first == 0):
                    rows.clear_row(spare, channels)
                stop = simd.minimum(first + PREFETCH_PIXELS, end)
                planes.pack(
                    spare + channels, source, args.heads * channels, channels, first, stop, PREFETCH_PIXELS
                )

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
