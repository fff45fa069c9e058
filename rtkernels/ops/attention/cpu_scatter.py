"""The CPU kernels for attention's value gradient.

Tasks own disjoint pixels or channels and visit queries in a fixed order: no atomics, and the same bits
for any number of threads.
"""

from __future__ import annotations

import math
from typing import Any, NamedTuple

from rtkernels.ops.attention.cpu_kernels import PREFETCH_PIXELS, store_gradients
from rtkernels.ops.attention.cpu_samples import Samples
from rtkernels.ops.attention.rules import Form
from rtkernels.ops.sampling.planes import pack, unpack
from rtkernels.ops.sampling.taps import PackedPixels, Pixels, in_place
from rtkernels.runtime.cpu import rows, simd
from rtkernels.runtime.cpu.kernel import Address, Body, cpu_kernel
from rtkernels.runtime.cpu.memory import Pointer, fence
from rtkernels.runtime.cpu.simd import Value, loop, select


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


class WholePlanes(NamedTuple):
    locations: Address
    weights: Address
    reference: Address
    levels: Address
    order: Address
    queries: int
    heads: int
    rows: Address
    value: Address
    pixels: int
    planes: Address  # scratch: values and sums for each worker, each after a spare pixel
    grad_value: Address
    grad_locations: Address
    grad_weights: Address
    grad_reference: Address


class Clearing(NamedTuple):
    memory: Address
    size: int
    tile: int  # elements in a task


@cpu_kernel(Scattering)
def scatter(form: Form, band: int, staged: bool, group: int, past_cache: bool, by_tap: bool) -> Body:
    """The value gradient. A task owns `band` channels of some levels of a head, or all of a group's.

    If `staged` it sums them in scratch and then writes them out; else it adds to a cleared gradient.
    `by_tap` adds terms in the order of `all_gradients`.
    """

    def body(task: Value, worker: Value, args: Any) -> None:
        bands, strip, part = form.channels // band, task // args.part_count, task % args.part_count
        first_sample, end_sample, first_pixel, end_pixel = (
            Pointer(args.parts, "int64")[part * 4 + i] for i in range(4)
        )
        first_head, channel, pixels = strip // bands * group, strip % bands * band, end_pixel - first_pixel
        image, head = first_head // args.heads, first_head % args.heads
        pixel_stride = args.heads * form.channels
        out = Pointer(args.grad_value, form.value_dtype if staged else form.real)
        out += (image * args.pixels + first_pixel) * pixel_stride + head * form.channels + channel
        width = band * group
        if staged:
            slot = select(args.sums_per_worker != 0, worker, strip)
            spare_pixel = slot * (args.pixels + args.part_count) + first_pixel + part
            spare = Pointer(args.sums, form.real) + spare_pixel * width
            spare.clear((pixels + 1) * width)
            target: Pixels = PackedPixels(spare + width, band)
        else:
            target = in_place(out, band if group > 1 else pixel_stride, band)

        samples = Samples(form, args, group)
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
                    slots = start + first_sample, start + end_sample
                    taps.scatter(target, *slots, gradient + offset, by_tap=by_tap)

        if staged:
            unpack(target.first, out, pixel_stride, width, pixels, PREFETCH_PIXELS, past_cache)
            if past_cache:
                fence()

    return body


@cpu_kernel(WholePlanes)
def all_gradients(form: Form, past_cache: bool) -> Body:
    """A task packs a head's values, and makes all its gradients in one walk over the queries.

    The bits are those of `differentiate` and `scatter`.
    """

    def body(task: Value, worker: Value, args: Any) -> None:
        image, head, channels = task // args.heads, task % args.heads, form.channels
        start, size = (image * args.pixels * args.heads + head) * channels, (args.pixels + 1) * channels
        planes = Pointer(args.planes, form.real) + worker * 2 * size
        values, sums = (PackedPixels(planes + i * size + channels, channels) for i in (0, 1))
        rows.clear_row(planes, channels)
        source = Pointer(args.value, form.value_dtype) + start
        pack(values.first, source, args.heads * channels, channels, 0, args.pixels, PREFETCH_PIXELS)
        (planes + size).clear(size)

        samples = Samples(form, args, 1)
        taps, lanes = samples.taps(channels, values), samples.lanes
        at_once = math.gcd(lanes, rows.vector_lanes(form.real))
        for turn in loop(0, args.queries):
            footprint = samples.locate(image, head, turn)
            taps.put(0, values.entries(samples.pixels(footprint, 1)), footprint.weights(samples.weights))
            taps.project_and_scatter(values, sums, at_once, samples.channels())
            store_gradients(samples, footprint, taps.dots(0, lanes))
        out = Pointer(args.grad_value, form.value_dtype) + start
        unpack(sums.first, out, args.heads * channels, channels, args.pixels, PREFETCH_PIXELS, past_cache)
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
