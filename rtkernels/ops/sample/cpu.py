"""Splits `sample` into tasks for the CPU kernels."""

from __future__ import annotations

from collections.abc import Callable
from functools import lru_cache
from math import gcd, prod
from typing import Any

import numpy as np

from rtkernels.ops.sample import cpu_kernels as kernels
from rtkernels.ops.sample.cpu_chunks import Arguments, Pattern, capacity_for
from rtkernels.ops.sample.cpu_narrow import MOST_CHANNELS, MOST_TAPS
from rtkernels.ops.sample.rules import bad_image
from rtkernels.ops.sample.strided import StridedSamples
from rtkernels.runtime.arrays import ITEMSIZE, Array, from_numpy
from rtkernels.runtime.cpu.kernel import Address, CpuKernel
from rtkernels.runtime.cpu.memory import goes_past_cache
from rtkernels.runtime.cpu.threads import tile_for, workers_for
from rtkernels.runtime.cuda.launch import blocks_for
from rtkernels.runtime.host import Host

_CACHE_LINE = 64
_CACHED_BYTES = 4 << 20
_TOUCHES_TO_PACK = 8  # of each pixel, by one task
_MOST_PACKED = 2**24  # elements of a plane
_MOST_UNROLLED_POINTS = 16
_LEAST_WORK_PER_TAP = 8  # in multiply-adds: a few channels cost as much as a vector of them


@lru_cache(maxsize=256)
def _table(numbers: tuple[Any, ...], dtype: str) -> Array:
    return from_numpy(np.array(numbers, dtype))


class _Work:
    def __init__(self, host: Host, call: StridedSamples) -> None:
        if call.batch:
            batch = call.batch.numpy()
            for row in np.flatnonzero((batch < 0) | (batch >= call.images))[:1]:
                raise bad_image(row, batch[row], call.images)
        form, self.host, self.call, self.rows = call.form, host, call, prod(call.rows)
        steps = tuple(zip(call.strides(-2), call.strides(-1), strict=True))
        narrow = (
            call.points == 1
            and form.channels <= MOST_CHANNELS
            and form.real == "float32"
            and form.taps <= MOST_TAPS
        )
        by_tap = call.points <= min(capacity_for(form), _MOST_UNROLLED_POINTS) and form.taps in (4, 8)
        self.pattern = Pattern(
            call.points if call.points <= capacity_for(form) else 0, steps, narrow=narrow, by_tap=by_tap
        )
        taps = self.rows * call.groups * call.points * form.taps
        self.workers = workers_for(taps * max(form.channels, _LEAST_WORK_PER_TAP), host.threads)
        self.planes: Address = 0
        # Groups that share a cache line stay with one worker.
        self.together = blocks_for(_CACHE_LINE, form.channels * ITEMSIZE[form.real])

    def pack(self, tiles: int, copies: int = 1) -> None:
        """Chooses dense planes if they pay with `tiles` tasks to each, and are no more than the map has."""
        call, planes = self.call, self.call.images * self.call.groups
        pixels, touches = prod(call.sides), prod(call.rows[1:]) * call.points * call.form.taps
        if (
            not call.batch
            and call.groups > 1
            and self.together <= 2
            and self.workers <= planes
            and 0 < pixels * call.form.channels <= _MOST_PACKED
            and touches >= _TOUCHES_TO_PACK * tiles * pixels
        ):
            self.pattern, self.together = self.pattern._replace(packed=True), 1
            self.planes = self.host.scratch(
                self.workers * copies * (pixels + 1) * call.form.channels, call.form.real
            )

    def fills(self, result: Array) -> None:
        """Packed tasks write lines that are far apart. In a large result, reading them first is a waste."""
        fits = self.pattern.packed and self.pattern.points
        if fits and goes_past_cache([result], self.call.form.channels, _CACHED_BYTES):
            self.pattern = self.pattern._replace(past_cache=True)

    @property
    def blocks(self) -> int:
        return blocks_for(self.call.groups, self.together)

    def run(
        self, kernel: CpuKernel, tasks: int, tile: int, value: Array, rows: Array, *more: Address
    ) -> None:
        call = self.call
        axes = *enumerate(call.rows), (-3, call.groups)
        table = tuple([number for axis, size in axes for number in (size, *call.strides(axis))])
        width, height, depth = (*call.sides, 1, 1)[:3]
        points, weights, origin = (operand or 0 for operand in call.operands)
        first, second, third, sums = (*more, 0, 0, 0, 0)[:4]
        arguments = Arguments(
            value=value,
            image_stride=value.strides[0],
            planes=self.planes,
            rows=rows,
            points=points,
            weights=weights,
            origin=origin,
            parameters=call.parameters or 0,
            parameter_stride=call.parameters.strides[0] if call.parameters else 0,
            polynomials=_table(call.polynomials, call.form.real),
            batch=call.batch or 0,
            table=_table(table, "int64"),
            rank=len(call.rows),
            rows_per_image=prod(call.rows[1:]),
            all_rows=self.rows,
            points_per_row=call.points,
            width=width,
            height=height,
            depth=depth,
            together=self.together,
            tile=tile,
            first=first,
            second=second,
            third=third,
            sums=sums,
        )
        kernel.run(self.host, tasks, self.workers, arguments)

    def read(self, kernel: Callable[..., CpuKernel], value: Array, rows: Array, *results: Address) -> None:
        planes, per_image = self.call.images * self.call.groups, prod(self.call.rows[1:])
        tiles = 1 if planes >= 4 * self.workers else self.workers // gcd(planes, self.workers)  # even shares
        if not (results and self.call.form.shared_points):
            self.pack(tiles)
        if not results:
            self.fills(rows)
        if self.pattern.packed:
            tile = blocks_for(per_image, tiles)
            tasks = planes * blocks_for(per_image, tile)
        else:
            tile = tile_for(self.rows, self.blocks, self.workers)
            tasks = self.blocks * blocks_for(self.rows, tile)
        self.run(kernel(self.call.form, self.pattern), tasks, tile, value, rows, *results)


def gather(host: Host, call: StridedSamples, value: Array, out: Array) -> None:
    work = _Work(host, call)
    sums = out if work.pattern.points else host.zeros(out.shape, call.form.real)
    work.read(kernels.gather, value, sums)
    if sums is not out:
        host.copy(out, sums)


def scatter(host: Host, call: StridedSamples, grad_output: Array) -> Array:
    work, by_image = _Work(host, call), []
    if call.batch:
        order = call.batch.numpy().argsort(kind="stable")
        by_image = [order, call.batch.numpy()[order].searchsorted(np.arange(call.images + 1))]
    work.pack(1)
    # Each stripe works out every stencil, so there are only as many as it takes to occupy the workers.
    owners, side = call.images * work.blocks, call.sides[-1]
    layers = blocks_for(side, max(1, work.workers // owners))
    dtype = call.form.value_dtype if work.pattern.packed else call.form.real
    sums = host.empty((call.images, prod(call.sides), call.groups, call.form.channels), dtype)
    work.fills(sums)
    kernel = kernels.scatter(call.form, work.pattern, layers < side)
    work.run(kernel, owners * blocks_for(side, layers), layers, sums, grad_output, *map(from_numpy, by_image))
    return sums


def project(
    host: Host, call: StridedSamples, value: Array, grad_output: Array, *results: Array | None
) -> None:
    work = _Work(host, call)
    if call.form.shared_points:  # one task adds up their gradient
        work.together = call.groups
    work.read(kernels.project, value, grad_output, *[x or 0 for x in results])


def scatter_and_project(
    host: Host, call: StridedSamples, value: Array, grad_output: Array, *results: Array | None
) -> Array:
    """In one walk where that pays. The bits are the same either way."""
    work, planes = _Work(host, call), call.images * call.groups
    even_shares = planes % work.workers == 0 or planes >= 4 * work.workers
    if work.pattern.by_tap and even_shares and not call.form.shared_points:
        work.pack(1, copies=2)
    if not work.pattern.packed:
        project(host, call, value, grad_output, *results)
        return scatter(host, call, grad_output)
    sums = host.empty(value.shape, value.dtype)
    work.fills(sums)
    kernel = kernels.project(call.form, work.pattern._replace(scatters=True))
    work.run(kernel, planes, prod(call.rows[1:]), value, grad_output, *[x or 0 for x in results], sums)
    return sums


def correlate(host: Host, call: StridedSamples, value: Array, query: Array, out: Array) -> None:
    _Work(host, call).read(kernels.project, value, query, 0, out)
