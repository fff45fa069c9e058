"""Splits attention into tasks for the CPU kernels."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import lru_cache
from itertools import accumulate
from typing import Any

import numpy as np

from rtkernels.ops.attention import cpu_kernels as kernels
from rtkernels.ops.attention import cpu_scatter
from rtkernels.ops.attention.cpu_samples import sample_lanes
from rtkernels.ops.attention.rules import DenseInputs
from rtkernels.runtime.arrays import Array, from_numpy
from rtkernels.runtime.cpu.kernel import Address
from rtkernels.runtime.cpu.memory import goes_past_cache
from rtkernels.runtime.cpu.threads import tile_for, workers_for
from rtkernels.runtime.cpu.vectors import VECTORS
from rtkernels.runtime.host import Host

# A plane is worth copying to a dense buffer once each pixel is touched about this often.
_TOUCHES_TO_PACK = 8
_STRIP_PIXELS = 56
_MOST_PACKED = 2**31  # elements of a plane; taps index them in 32 bits
_CACHED_BYTES = 4 << 20  # more than this is not expected to stay in the caches
_LEAST_BAND = 8
# Samples in a group of heads. Staged sums take a smaller group, to stay in the second-level cache.
_LANES, _STAGED_LANES = 8, 4
_WIDE_GROUP = 4  # heads; these span enough of a pixel that scratch planes do not pay


@lru_cache(maxsize=256)
def _level_table(sizes: tuple[int, ...], points: tuple[int, ...], group: int) -> Array:
    heights, widths = np.array(sizes[::2]), np.array(sizes[1::2])
    starts = np.cumsum(heights * widths) - heights * widths
    table = np.zeros((3, sample_lanes(group * sum(points))), np.int32)  # spare lanes sample an empty level
    table[:, : group * sum(points)] = np.tile(np.repeat([widths, heights, starts], points, axis=1), group)
    return from_numpy(table)


@lru_cache(maxsize=256)
def _parts(sizes: tuple[int, ...], points: tuple[int, ...], by_level: bool) -> Array:
    samples = [0, *accumulate(points)]
    pixels = [0, *accumulate(height * width for height, width in zip(sizes[::2], sizes[1::2], strict=True))]
    bounds = [(level, level + 1) for level in range(len(points))] if by_level else [(0, len(points))]
    return from_numpy(np.array([(samples[a], samples[b], pixels[a], pixels[b]) for a, b in bounds], np.int64))


@lru_cache(maxsize=16)
def _encoder_order(sizes: tuple[int, ...]) -> Array:
    """In an encoder each pixel is a query that samples around itself. Visiting all levels together,
    down narrow strips of the image, keeps the pixels that they read in the second-level cache."""
    strips, keys = max(1, round(max(sizes[1::2]) / _STRIP_PIXELS)), []
    for height, width in zip(sizes[::2], sizes[1::2], strict=True):
        y, x = (np.arange(height) + 0.5) / height, (np.arange(width) + 0.5) / width
        keys.append((y[:, None] + np.floor(x * strips)).ravel())
    return from_numpy(np.concatenate(keys).argsort(kind="stable").astype(np.int32))


def _group_for(call: DenseInputs, lanes: int) -> int:
    """How many heads share a vector, where one has too few samples to fill it."""
    samples, (_, pixels, heads, channels) = sum(call.form.points), call.value.shape
    if lanes % samples or pixels * heads * channels >= _MOST_PACKED:
        return 1
    group = math.gcd(heads, lanes // samples)
    if lanes == _LANES and group >= _WIDE_GROUP and VECTORS.size == 64:
        return math.gcd(heads, 2 * group)  # which fills AVX-512's vector
    return group


class _Work:
    def __init__(self, host: Host, call: DenseInputs, rows: Array) -> None:
        assert call.sizes is not None
        self.host, self.call, self.rows, self.sizes = host, call, rows, call.sizes
        images, self.pixels, self.heads, self.channels = call.value.shape
        self.queries = call.locations.shape[1]
        touches = self.queries * sum(call.form.points) * call.form.filter.taps**2  # of one head
        self.workers = workers_for(images * self.heads * touches * self.channels, host.threads)
        packable = 4096 <= self.pixels * self.channels < _MOST_PACKED
        self.busy = packable and touches >= _TOUCHES_TO_PACK * self.pixels
        # Packed planes hold single heads, which would leave most of a wide group's vector empty.
        cached = self.pixels * self.heads * self.channels * call.value.itemsize <= _CACHED_BYTES
        self.packs = self.busy and not (cached and _group_for(call, _LANES) >= _WIDE_GROUP)

    def _planes(self, group: int) -> int:
        return self.call.value.shape[0] * self.heads // group

    def _common(self, group: int) -> tuple[Any, ...]:
        """The arguments that `Samples` reads."""
        call = self.call
        levels = _level_table(self.sizes, call.form.points, group)
        order = _encoder_order(self.sizes) if self.queries == self.pixels else 0
        samples = call.locations, call.weights, call.reference or 0
        return *samples, levels, order, self.queries, self.heads, self.rows

    def read_values(self, gradients: tuple[Address, Address, Address] = (0, 0, 0)) -> None:
        """Forward, or with `gradients` those of the coordinates."""
        get_kernel = kernels.differentiate if gradients[0] else kernels.sample
        host, form, value, workers = self.host, self.call.form, self.call.value, self.workers
        pixels, heads, channels, queries = self.pixels, self.heads, self.channels, self.queries
        group = _group_for(self.call, _LANES)
        if not self.packs:
            planes = self._planes(group)
            tile = tile_for(queries, planes, workers)
            arguments = kernels.Sampling._make((*self._common(group), value, pixels, 0, tile, *gradients))
            get_kernel(form, False, group).run(host, planes * -(-queries // tile), workers, arguments)
            return
        # A few planes at a time, so that the copy is small and still in cache when it is read.
        wave = min(self._planes(1), workers)
        packed = self.host.empty((wave, pixels + 1, channels), form.real)
        streams = not gradients[0] and goes_past_cache([self.rows], channels, _CACHED_BYTES)
        pack = kernels.pack(value.dtype, form.real, channels)
        kernel = kernels.sample(form, True, 1, True) if streams else get_kernel(form, True, 1)
        for first in range(0, self._planes(1), wave):
            planes, tile = min(wave, self._planes(1) - first), tile_for(pixels, 1, workers)
            packing = kernels.Packing(value, packed, pixels, heads, first, planes, tile)
            pack.run(host, -(-pixels // tile), workers, packing)
            tile = tile_for(queries, planes, workers)
            arguments = kernels.Sampling._make((*self._common(1), packed, pixels, first, tile, *gradients))
            kernel.run(host, planes * -(-queries // tile), workers, arguments)

    def takes_whole_planes(self) -> bool:
        """Whether one walk should make all gradients, which needs enough planes to go round."""
        split = split_planes(self._planes(1), len(self.call.form.points), self.channels, self.workers)
        return self.packs and split == (False, self.channels)

    def all_gradients(self, others: tuple[Address, Address, Address]) -> Array:
        """Gives that of the values."""
        host, form, value = self.host, self.call.form, self.call.value
        gradient = host.empty(value.shape, form.value_dtype)
        planes = host.empty((self.workers, 2, self.pixels + 1, self.channels), form.real)
        arguments = (*self._common(1), value, self.pixels, planes, gradient, *others)
        kernel = cpu_scatter.all_gradients(form, goes_past_cache([gradient], self.channels, _CACHED_BYTES))
        kernel.run(host, self._planes(1), self.workers, cpu_scatter.WholePlanes._make(arguments))
        return gradient

    def _scatter_group(self) -> tuple[int, bool]:
        """The heads in a group, and whether their terms are added in place."""
        if self.busy:  # single heads make more tasks
            return 1, False
        value, group = self.call.value, _group_for(self.call, _LANES)
        cached = value.size * value.itemsize <= _CACHED_BYTES
        if group >= _WIDE_GROUP and cached and value.dtype == self.call.form.real:
            return group, True
        return _group_for(self.call, _STAGED_LANES), False

    def value_gradient(self) -> Array:
        form, host, (group, in_place) = self.call.form, self.host, self._scatter_group()
        workers = max(self.workers, workers_for(4 * self.call.value.size, host.threads))
        by_level, band = split_planes(self._planes(group), len(form.points), self.channels, workers)
        if group > 1:
            band = self.channels
        parts, strips = _parts(self.sizes, form.points, by_level), self._planes(group) * self.channels // band
        staged = not in_place and self.pixels * band < _MOST_PACKED
        per_worker = not by_level and workers < strips
        if staged:
            gradient = host.empty(self.call.value.shape, form.value_dtype)
            planes = workers if per_worker else strips
            sums = host.empty((planes, self.pixels + parts.shape[0], band * group), form.real)
        else:
            sums = gradient = host.empty(self.call.value.shape, form.real)
            tile = -(-sums.size // workers)
            clearing = cpu_scatter.Clearing(sums, sums.size, tile)
            cpu_scatter.clear(form.real).run(host, -(-sums.size // tile), workers, clearing)
        layout = gradient, self.pixels, parts, parts.shape[0]
        arguments = cpu_scatter.Scattering._make((*self._common(group), *layout, sums, per_worker))
        streams = goes_past_cache([gradient], band, _CACHED_BYTES)
        kernel = cpu_scatter.scatter(form, band, staged, group, streams, self.packs)
        kernel.run(host, strips * parts.shape[0], workers, arguments)
        return host.dense(gradient, form.value_dtype)


def split_planes(planes: int, levels: int, channels: int, workers: int) -> tuple[bool, int]:
    """Whether the value gradient's tasks are single levels, and their band of channels.

    Each split repeats the coordinate work, so planes are only split when workers would sit idle.
    """
    by_level = planes % workers != 0 and planes < 4 * workers
    tasks, band = planes * (levels if by_level else 1), channels
    while tasks < workers and band % 2 == 0 and band // 2 >= _LEAST_BAND:
        tasks, band = tasks * 2, band // 2
    return by_level, band


def forward(host: Host, call: DenseInputs, out: Array) -> None:
    _Work(host, call, out).read_values()


def backward(host: Host, call: DenseInputs, grad_output: Array, needs: Sequence[bool]) -> list[Array | None]:
    work = _Work(host, call, grad_output)
    gradients: list[Array | None] = [None] * 4
    if any(needs[1:]):
        locations, weights = (host.empty(x.shape, x.dtype) for x in (call.locations, call.weights))
        per_head = None
        if needs[3] and call.reference:
            per_head = host.empty((*call.locations.shape[:4], call.form.reference_size), call.form.real)
        if needs[0] and work.takes_whole_planes():
            gradients[0] = work.all_gradients((locations, weights, per_head or 0))
        else:
            work.read_values((locations, weights, per_head or 0))
        gradients[1:3] = locations, weights
        if per_head and call.reference:
            gradients[3] = total = host.empty(call.reference.shape, call.reference.dtype)
            shares = kernels.HeadShares(per_head, total, math.prod(total.shape[:2]), work.heads)
            kernels.sum_heads(call.form.real, total.dtype, math.prod(total.shape[2:])).run(host, 1, 1, shares)
    if needs[0] and gradients[0] is None:
        gradients[0] = work.value_gradient()
    return gradients
