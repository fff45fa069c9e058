"""Deformable convolution's CPU kernels. Each samples a tile for one tap, and multiplies it while in cache.

They read maps in *planes*: a band of channels of one image, as a spare pixel of zeros and then its pixels.
"""

from __future__ import annotations

from collections.abc import Iterator
from functools import cache
from math import gcd
from typing import Any, NamedTuple

from rtkernels.ops.deform_conv.rules import Form
from rtkernels.ops.sampling.filters import BILINEAR
from rtkernels.ops.sampling.footprint import Footprint
from rtkernels.ops.sampling.planes import pack_nchw, unpack, unpack_nchw
from rtkernels.ops.sampling.taps import Pixels, Taps
from rtkernels.runtime.cpu import rows
from rtkernels.runtime.cpu.kernel import Address, Body, cpu_kernel
from rtkernels.runtime.cpu.memory import Pointer, on_stack
from rtkernels.runtime.cpu.product import Matrix, multiply
from rtkernels.runtime.cpu.simd import Value, constant, loop, minimum, when

TILE = 96  # output pixels: a multiple of every vector's lanes, and of the product's rows
STRETCH = 1024  # the pixels that one task repacks
_BAND = 32  # channels


@cache
def band_of(form: Form) -> int:
    """Its channels share their offsets, and are part of one group or else whole groups."""
    shared, group = form.offset_channels, form.group_channels
    fitting = [n for n in range(_BAND, 7, -1) if shared % n == 0 and (group % n == 0 or n % group == 0)]
    return next((n for n in fitting if n % 8 == 0), fitting[0] if fitting else gcd(shared, group))


def span_of(form: Form) -> int:
    """The channels of a band that are in one group."""
    return min(band_of(form), form.group_channels)


def panel_of(form: Form) -> int:
    """The filters whose weights lie together in the forward pass."""
    return form.group_filters if form.group_filters % _BAND else _BAND


class Plane(Pixels):
    """Index -1, which is outside, reaches the spare pixel by itself."""

    def __init__(self, spare: Pointer, band: int) -> None:
        super().__init__(spare + band, band)

    def at(self, index: Value, channel: Any, elsewhere: Pointer | None = None) -> Pointer:
        return self.first + channel + index.to("int64") * self.stride


def _copy(destination: Pointer, source: Pointer, count: Any, real: str) -> None:
    lanes = rows.vector_lanes(real)
    whole = count // lanes * lanes
    for i in loop(0, whole, lanes):
        destination[i] = (source + i).load(lanes)
    for i in loop(whole, count):
        destination[i] = source[i]


def _write_pixels(image: Matrix, source: Pointer, count: Any, width: int) -> None:
    """Dense rows of `width` channels, to an image's [pixels, channels] in either layout."""
    with when(image.column_stride == 1):
        unpack(source, image.first, image.row_stride, width, count, ahead=0)
    with when(image.column_stride != 1):
        unpack_nchw(source, image.first, image.column_stride, width, count, wide=False)


class Repacking(NamedTuple):
    source: Address
    pixel_stride: int
    channel_stride: int  # one of the two is 1
    pixels: int
    bands: int
    band: int
    stretches: int
    planes: Address


@cpu_kernel(Repacking)
def repack(dtype: str, real: str) -> Body:
    def body(task: Any, _: Any, a: Any) -> None:
        plane, first = task // a.stretches, task % a.stretches * STRETCH
        count = minimum(a.pixels - first, STRETCH)
        start = Pointer(a.source, dtype) + plane // a.bands * a.pixels * a.bands * a.band
        source = Matrix(start, a.pixel_stride, a.channel_stride).at(first, plane % a.bands * a.band)
        spare = Pointer(a.planes, real) + plane * (a.pixels + 1) * a.band
        target = spare + (first + 1) * a.band
        with when(first == 0):
            spare.clear(a.band)
        with when(a.channel_stride == 1):
            for pixel in loop(0, count):
                _copy(target + pixel * a.band, source + pixel * a.pixel_stride, a.band, real)
        with when(a.channel_stride != 1):
            pack_nchw(target, source, a.channel_stride, a.band, count, wide=False)

    return body


class Convolution(NamedTuple):
    """All three passes take this. Arrays are dense and of the form's `real`, but for `result`."""

    planes: Address
    offset: Address
    mask: Address  # or 0
    origins: Address  # [2, tiles * TILE]: y and x of each output pixel's first tap; past the last, -inf
    images: int
    height: int
    width: int
    positions: int
    tiles: int
    taps: int
    kernel_width: int
    dilation_y: int
    dilation_x: int
    weights: Address = 0  # in the pass's own order
    bias: Address = 0
    grad_output: Address = 0  # one plane for each image, then a tile to spare
    result: Address = 0  # the output, or the input's gradient
    pixel_stride: int = 0
    channel_stride: int = 0
    shares: Address = 0  # [B, bands, taps, 3, tiles * TILE]: each band's part of the gradients by y, x, mask
    taps_per_task: int = 0
    scratch: Address = 0
    scratch_size: int = 0  # of one worker


class _Sampler:
    """Where the samples of a tile lie, for one tap and offset group at a time."""

    def __init__(self, form: Form, a: Any) -> None:
        self.form, self.a, self.band = form, a, band_of(form)
        self.bands, self.lanes = form.channels // self.band, rows.vector_lanes(form.real)
        self.plane_size = (a.height * a.width + 1) * self.band
        self.taps = Taps(4, TILE, self.band, form.real)
        self._fields = on_stack(3 * TILE, form.real)  # dy, dx, mask
        self._fields[0] = constant([0] * 2 * TILE + [1] * TILE, form.real, 3 * TILE)

    def plane(self, image: Any, band: Any) -> Plane:
        start = Pointer(self.a.planes, self.form.real) + (image * self.bands + band) * self.plane_size
        return Plane(start, self.band)

    def count(self, first: Any) -> Value:
        return minimum(self.a.positions - first, TILE)

    def footprints(
        self, image: Any, group: Any, tap: Any, first: Any
    ) -> Iterator[tuple[Value, Footprint, Value]]:
        """Fills `taps` a vector at a time, and yields its first sample, footprint and mask."""
        a, real, count = self.a, self.form.real, self.count(first)
        row = (image * self.form.offset_groups + group) * a.taps + tap
        for axis in loop(0, 2):
            source = Pointer(a.offset, real) + (2 * row + axis) * a.positions + first
            _copy(self._fields + axis * TILE, source, count, real)
        with when(a.mask != 0):
            _copy(self._fields + 2 * TILE, Pointer(a.mask, real) + row * a.positions + first, count, real)
        steps = tap // a.kernel_width * a.dilation_y, tap % a.kernel_width * a.dilation_x
        for sample in loop(0, count, self.lanes):
            origins = Pointer(a.origins, real) + first + sample
            dy, dx, mask = ((self._fields + sample + i * TILE).load(self.lanes) for i in range(3))
            y = origins.load(self.lanes) + steps[0] + dy
            x = (origins + a.tiles * TILE).load(self.lanes) + steps[1] + dx
            footprint = Footprint(BILINEAR, x, y, a.width.to("int32"), a.height.to("int32"))
            self.taps.put(sample, footprint.pixels(), footprint.weights(mask))
            yield sample, footprint, mask

    def place(self, image: Any, group: Any, tap: Any, first: Any) -> None:
        for _ in self.footprints(image, group, tap, first):
            pass

    def read(self, image: Any, band: Any, first: Any, columns: Matrix) -> None:
        plane = self.plane(image, band)
        for sample in loop(0, self.count(first)):
            self.taps.gather(plane, sample, sample + 1, columns.at(sample, 0))


@cpu_kernel(Convolution)
def convolve(form: Form, dtype: str) -> Body:
    """A task is a tile. `weights` is [taps, O / panel, C / groups, panel]."""
    real, panel, depth = form.real, panel_of(form), form.group_channels

    def body(task: Any, worker: Any, a: Any) -> None:
        sampler = _Sampler(form, a)
        image, first = task // a.tiles, task % a.tiles * TILE
        sums = Pointer(a.scratch, real) + worker * a.scratch_size
        columns = Matrix(sums + TILE * form.filters, form.channels)
        for pixel in loop(0, TILE):
            rows.copy_row(sums + pixel * form.filters, Pointer(a.bias, real), form.filters, real)
        with when(sampler.count(first) < TILE):
            columns.first.clear(TILE * form.channels)
        per_group = form.offset_channels // sampler.band
        for tap in loop(0, a.taps):
            for group in loop(0, form.offset_groups):
                sampler.place(image, group, tap, first)
                for band in loop(group * per_group, (group + 1) * per_group):
                    sampler.read(
                        image, band, first, Matrix(columns.at(0, band * sampler.band), form.channels)
                    )
            for filter in loop(0, form.filters, panel):
                left = Matrix(columns.at(0, filter // form.group_filters * depth), form.channels)
                right = Matrix(Pointer(a.weights, real) + (tap * form.filters + filter) * depth, panel)
                multiply(Matrix(sums + filter, form.filters), left, right, sampler.count(first), depth, panel)
        start = Pointer(a.result, dtype) + image * a.positions * form.filters + first * a.pixel_stride
        out = Matrix(start, a.pixel_stride, a.channel_stride)
        _write_pixels(out, sums, sampler.count(first), form.filters)

    return body


def _incoming(form: Form, a: Any, image: Any, first: Any) -> Pointer:
    return Pointer(a.grad_output, form.real) + (image * (a.positions + 1) + 1 + first) * form.filters


def _spans(form: Form, a: Any, band: Any, tap: Any) -> Iterator[tuple[Value, Value, Matrix]]:
    """For each group in the band: its first channel there, its first filter, and its [filters, span] weights.

    In both backward kernels, `weights` is [C / span, taps, O / groups, span].
    """
    span = span_of(form)
    for within in loop(0, band_of(form), span):
        channel = band * band_of(form) + within
        weights = Pointer(a.weights, form.real) + (channel * a.taps + tap * span) * form.group_filters
        yield within, channel // form.group_channels * form.group_filters, Matrix(weights, span)


@cpu_kernel(Convolution)
def sample_gradients(form: Form, dtype: str) -> Body:
    """For the input, offsets and mask. A task is a plane: it owns its pixels, so the order is fixed."""
    real, width = form.real, band_of(form)

    def body(task: Any, worker: Any, a: Any) -> None:
        sampler = _Sampler(form, a)
        image, band, lanes = task // sampler.bands, task % sampler.bands, sampler.lanes
        columns = Pointer(a.scratch, real) + worker * a.scratch_size
        sums, padded = Plane(columns + TILE * width, width), a.tiles * TILE
        with when(a.result != 0):
            (columns + TILE * width).clear(sampler.plane_size)
        for first in loop(0, a.positions, TILE):
            for tap in loop(0, a.taps):
                for within, filter, weights in _spans(form, a, band, tap):
                    incoming = Matrix(_incoming(form, a, image, first) + filter, form.filters)
                    sizes = sampler.count(first), form.group_filters, span_of(form)
                    multiply(Matrix(columns + within, width), incoming, weights, *sizes, accumulate=False)
                group = band * width // form.offset_channels
                for sample, footprint, mask in sampler.footprints(image, group, tap, first):
                    with when(a.shares != 0):
                        plane, gradients = sampler.plane(image, band), columns + sample * width
                        sampler.taps.project(plane, sample, lanes, lanes, gradients, per_row=1)
                        value, by_x, by_y = footprint.interpolate(sampler.taps.dots(sample, lanes))
                        shares = Pointer(a.shares, real) + (task * a.taps + tap) * 3 * padded + first + sample
                        shares[0], shares[padded], shares[2 * padded] = by_y * mask, by_x * mask, value
                with when(a.result != 0):
                    for sample in loop(0, sampler.count(first)):
                        sampler.taps.scatter(sums, sample, sample + 1, columns + sample * width)
        with when(a.result != 0):
            pixels = a.height * a.width
            start = (
                Pointer(a.result, dtype) + image * pixels * form.channels + band * width * a.channel_stride
            )
            _write_pixels(Matrix(start, a.pixel_stride, a.channel_stride), sums.first, pixels, width)

    return body


@cpu_kernel(Convolution)
def weight_gradient(form: Form) -> Body:
    """Adds to `weights`. A task is some taps of one band, over all images in order."""
    real, width = form.real, band_of(form)

    def body(task: Any, worker: Any, a: Any) -> None:
        sampler = _Sampler(form, a)
        band, first_tap = task % sampler.bands, task // sampler.bands * a.taps_per_task
        columns = Pointer(a.scratch, real) + worker * a.scratch_size
        for tile in loop(0, a.images * a.tiles):
            image, first = tile // a.tiles, tile % a.tiles * TILE
            for tap in loop(first_tap, minimum(first_tap + a.taps_per_task, a.taps)):
                sampler.place(image, band * width // form.offset_channels, tap, first)
                sampler.read(image, band, first, Matrix(columns, width))
                for within, filter, sums in _spans(form, a, band, tap):
                    incoming = Matrix(_incoming(form, a, image, first) + filter, 1, form.filters)
                    sizes = form.group_filters, sampler.count(first), span_of(form)
                    multiply(sums, incoming, Matrix(columns + within, width), *sizes)

    return body
