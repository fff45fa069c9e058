"""`sample`'s CPU kernels: stencils come a vector of samples at a time, and read a vector of channels.

Gather and projection: a task is a tile of rows and a few groups, and any split will do. Scatter: a task owns
some layers of one image's groups, and adds to them in the order of the samples, so it needs no atomics.

Where each pixel is touched often, a task takes one (image, group) and works on a plane of it. A projection
can then scatter too, in the same walk. cpu_narrow.py has the inner loops for warping an image.
"""

from __future__ import annotations

from collections.abc import Iterator
from functools import reduce
from math import gcd
from operator import or_
from typing import Any

from rtkernels.ops.sample.cpu_chunks import Arguments, Chunk, Chunks, Pattern, Strided, interleave, move_rows
from rtkernels.ops.sample.cpu_narrow import NarrowRows
from rtkernels.ops.sample.strided import Form
from rtkernels.ops.sampling import planes
from rtkernels.ops.sampling.taps import PackedPixels, Pixels, Taps, in_place
from rtkernels.runtime.cpu import rows, simd
from rtkernels.runtime.cpu.kernel import Body, cpu_kernel
from rtkernels.runtime.cpu.memory import Pointer, fence, on_stack
from rtkernels.runtime.cpu.simd import Value, Variable, constant, loop, minimum, select, when

_PREFETCH_PIXELS, _PREFETCH_WIDTH = 32, 128


class _Task(Chunks):
    def __init__(
        self, form: Form, pattern: Pattern, args: Any, worker: Value, dtype: str, plain: bool = False
    ) -> None:
        """`dtype` is the map's. With `plain`, the table holds pixel indices rather than addresses."""
        super().__init__(form, pattern, args)
        self.stride = self.groups * form.channels  # between pixels, and between rows of the output
        self.area, self._map = args.width * args.height * args.depth, Pointer(args.value, dtype)
        if pattern.packed:  # after a spare pixel
            pitch = form.channels * (1 + pattern.scatters)
            plane = Pointer(args.planes, form.real) + (worker * (self.area + 1) + 1) * pitch
            rows.clear_row(plane + -pitch, pitch)
            self.pixels: Pixels = PackedPixels(plane, pitch)
        else:
            self.pixels = (
                Pixels(self._map, self.stride) if plain else in_place(self._map, self.stride, form.channels)
            )
        self.taps = Taps(form.taps, self.capacity, form.channels, form.real, self.pixels.entry)

    def map_of(self, image: Value, group: Value) -> Pointer:
        return self._map + (image * self.args.image_stride + group * self.form.channels)

    def plane_and_map(self, image: Any, group: Value) -> tuple[Pointer, Pointer, Value, int]:
        """As `planes.pack` and `planes.unpack` take them."""
        return self.pixels.first, self.map_of(image, group), self.stride, self.form.channels

    def tile(self, task: Value) -> Iterator[tuple[Value, Chunk]]:
        """The groups and chunks of a task that reads the map."""
        args, packed = self.args, self.pattern.packed
        count = args.rows_per_image if packed else args.all_rows
        tiles = (count + args.tile - 1) // args.tile
        block, first = task // tiles, task % tiles * args.tile
        image, block = (block // self.groups, block % self.groups) if packed else (0, block)
        for group in self.each_group(block):
            if self.pattern.scatters:
                self.pixels.first.clear(self.area * self.pixels.stride)
            if packed:
                planes.pack(
                    *self.plane_and_map(image, group), 0, self.area, _PREFETCH_PIXELS, self.pixels.stride
                )
            start, end = image * count + first, image * count + minimum(first + args.tile, count)
            for chunk in self.each_staggered(start, end, group) if packed else self.each(start, end, group):
                if not packed:
                    self.pixels.first = self.map_of(chunk.image, group)
                yield group, chunk
            if self.pattern.scatters:
                self._unpack_sums(image, group)

    def _unpack_sums(self, image: Any, group: Value) -> None:
        width, past_cache = self.form.channels, self.pattern.past_cache
        out = Pointer(self.args.sums, self.form.value_dtype) + (
            image * self.area * self.stride + group * width
        )
        sums = self.pixels.first + width
        planes.unpack(sums, out, self.stride, width, self.area, _PREFETCH_PIXELS, past_cache, 2 * width)
        fence()

    def each_staggered(self, start: Value, end: Value, group: Value) -> Iterator[Chunk]:
        """Groups share their results' cache lines, so each starts at another row and wraps round."""
        middle = start + (end - start) * group // self.groups
        for half in loop(0, 2):
            yield from self.each(select(half == 0, middle, start), select(half == 0, end, middle), group)

    def put_weighted_taps(self, chunk: Chunk) -> None:
        for first in self.vectors(chunk):
            stencil = self.stencil(first)
            self.taps.put(first, self.pixels.entries(stencil.pixels()), stencil.weights(self.weights(first)))

    def prefetch(self, chunk: Chunk, row: Value, *others: Strided) -> None:
        """That row of the next chunk. One group's rows are too far apart for the hardware to foresee."""
        for first, stride, width in (*self.sources, *others) if self.pattern.packed else ():
            ahead = first + (row + self.at_once) * stride
            ahead.prefetch(min(width, _PREFETCH_WIDTH))
            if width & (width - 1):  # it may reach into one more line
                (ahead + (width - 1)).prefetch(1)

    def rows_of(self, chunk: Chunk, group: Value) -> Strided:
        return Strided(self.channels(chunk.row, group), self.stride, self.form.channels)

    def channels(self, row: Value, group: Value, dtype: str = "") -> Pointer:
        first = Pointer(self.args.rows, dtype or self.form.value_dtype)
        return first + (row * self.stride + group * self.form.channels)


@cpu_kernel(Arguments)
def gather(form: Form, pattern: Pattern) -> Body:
    """Rows that take several chunks are added to zeros, in the type of the sums."""

    def body(number: Value, worker: Value, args: Any) -> None:
        task, whole = _Task(form, pattern, args, worker, form.value_dtype), bool(pattern.points)
        for group, chunk in task.tile(number):
            task.put_weighted_taps(chunk)
            for row in loop(0, chunk.rows):
                task.prefetch(chunk, row, *[] if pattern.past_cache else [task.rows_of(chunk, group)])
                out = task.channels(chunk.row + row, group, "" if whole else form.real)
                task.taps.gather(
                    task.pixels,
                    row * chunk.points,
                    (row + 1) * chunk.points,
                    out,
                    not whole,
                    pattern.past_cache,
                )
        if pattern.past_cache:
            fence()

    def narrow_body(number: Value, worker: Value, args: Any) -> None:
        task = _Task(form, pattern, args, worker, form.value_dtype)
        narrow = NarrowRows(task, task.pixels, task.area)
        for group, chunk in task.tile(number):
            narrow.gather(chunk, task.rows_of(chunk, group))

    return narrow_body if pattern.narrow else body


def _rows_of_image(args: Any, image: Value) -> Iterator[tuple[Value, Value]]:
    start, stop = Variable(image), Variable(image + 1)
    with when(args.batch != 0):
        start.value, stop.value = (Pointer(args.second, "int64")[image + i] for i in (0, 1))
    for turn in loop(start.value, stop.value):
        entry = Variable(turn)
        with when(args.batch != 0):
            entry.value = Pointer(args.first, "int64")[turn]
        yield entry.value * args.rows_per_image, (entry.value + 1) * args.rows_per_image


@cpu_kernel(Arguments)
def scatter(form: Form, pattern: Pattern, striped: bool) -> Body:
    """Unless `striped`, a task has all the layers. The result is in the type of the sums, unless packed."""

    def add_chunk(task: _Task, chunk: Chunk, group: Value, top: Value, layers: Value) -> None:
        reached = Variable(constant(not striped, "bool", task.lanes))
        for first in task.vectors(chunk):
            stencil = task.stencil(first)
            if striped:
                stencil.keep_rows(top, layers, constant(1, "bool", task.lanes))
                reached.value |= reduce(or_, [tap.inside for tap in stencil.axes[-1]])
            task.taps.put(first, task.pixels.entries(stencil.pixels()), stencil.weights(task.weights(first)))
        with when(simd.fold(reached.value, or_)):
            for row in loop(0, chunk.rows):
                task.prefetch(chunk, row, task.rows_of(chunk, group))
                samples = row * chunk.points, (row + 1) * chunk.points
                gradient = task.channels(chunk.row + row, group)
                task.taps.scatter(
                    task.pixels, *samples, gradient, striped, by_tap=pattern.by_tap or form.taps == 8
                )

    def body(number: Value, worker: Value, args: Any) -> None:
        task = _Task(form, pattern, args, worker, form.value_dtype if pattern.packed else form.real, striped)
        *inner, side = (side.to("int64") for side in task.sides)
        stripes, blocks = (
            (side + args.tile - 1) // args.tile,
            (task.groups + args.together - 1) // args.together,
        )
        image, top = number // stripes // blocks, number % stripes * args.tile
        layers, per_layer = minimum(args.tile, side - top), reduce(Value.__mul__, inner, constant(1, "int64"))
        for group in task.each_group(number // stripes % blocks):
            if not pattern.packed:
                task.pixels.first = task.map_of(image, group) + top * per_layer * task.stride
            dense = constant(1, "bool") if pattern.packed else task.groups == 1
            with when(dense):
                task.pixels.first.clear(layers * per_layer * form.channels)
            with when(~dense):
                for pixel in loop(0, layers * per_layer):
                    rows.clear_row(task.pixels.first + pixel * task.stride, form.channels)
            for first, end in _rows_of_image(args, image):
                for chunk in task.each_staggered(first, end, group):  # the order of a packed projection
                    add_chunk(task, chunk, group, top, layers)
            if pattern.packed:
                planes.unpack(
                    *task.plane_and_map(image, group), task.area, _PREFETCH_PIXELS, pattern.past_cache
                )
        if pattern.past_cache:
            fence()

    return body


def _result(task: _Task, chunk: Chunk, address: Value, width: int, group: Value | None) -> Strided:
    """In [rows, G, P, width], with G = 1 if there is no `group`. In a part of a row, samples are rows."""
    groups, points = 1 if group is None else task.groups, task.pattern.points
    sample = (
        chunk.row * groups + (0 if group is None else group)
    ) * task.args.points_per_row + chunk.first_point
    first = Pointer(address, task.form.real) + sample * width
    return Strided(first, groups * points * width, points * width) if points else Strided(first, width, width)


def _store(task: _Task, chunk: Chunk, result: Strided, staged: Pointer, add: bool = False) -> None:
    count, strides = chunk.rows if task.pattern.points else chunk.points, (result.stride, result.width)
    move_rows(result.first, staged, strides, count, [*range(result.width)], task.form.real, add)


def _add_by_row(task: _Task, chunk: Chunk, group: Value, by_parameter: list[Pointer]) -> None:
    with when(task.args.third != 0):
        for row in loop(0, chunk.rows):
            out = Pointer(task.args.third, task.form.real)
            out += ((chunk.row + row) * task.groups + group) * len(by_parameter)
            for sample in loop(row * chunk.points, (row + 1) * chunk.points):
                for i, terms in enumerate(by_parameter):
                    out[i] += terms[sample]


def _find_dots(task: _Task, chunk: Chunk, group: Value, results: list[Strided]) -> None:
    def gradients_of(first: Value, count: int) -> list[Pointer]:
        alike = gcd(task.pattern.points, count)  # so many samples in turn are of one row
        own = [(first + i) // (task.pattern.points or task.capacity) for i in range(0, count, alike)]
        found = [task.channels(chunk.row + minimum(row, chunk.rows - 1), group) for row in own]
        return [row for row in found for _ in range(alike)]

    for first in task.vectors(chunk):
        task.taps.put(first, task.pixels.entries(task.stencil(first).pixels()))
    for first in task.vectors(chunk):
        for row in loop(first // chunk.points, (first + task.lanes) // chunk.points):
            task.prefetch(chunk, row, task.rows_of(chunk, group), *results)
        task.taps.project_each(task.pixels, first, task.lanes, gradients_of)


def _find_dots_and_scatter(task: _Task, chunk: Chunk, group: Value, results: list[Strided]) -> None:
    task.put_weighted_taps(chunk)
    for row in loop(0, chunk.rows):
        task.prefetch(chunk, row, task.rows_of(chunk, group), *results)
        gradient = task.channels(chunk.row + row, group)
        task.taps.project_and_scatter_row(task.pixels, row * chunk.points, chunk.points, gradient)


@cpu_kernel(Arguments)
def project(form: Form, pattern: Pattern) -> Body:
    def body(number: Value, worker: Value, args: Any) -> None:
        task = _Task(form, pattern, args, worker, form.value_dtype)
        axes, lanes, taps = task.axes, task.lanes, task.taps
        by_points, by_weights = on_stack(task.capacity * axes, form.real), on_stack(task.capacity, form.real)
        by_parameter = [on_stack(task.capacity, form.real) for _ in range(form.filter.parameters)]
        narrow = pattern.narrow and NarrowRows(task, task.pixels, task.area)
        for group, chunk in task.tile(number):
            results = [
                _result(task, chunk, args.first, axes, None if form.shared_points else group),
                _result(task, chunk, args.second, 1, group),
            ]
            if narrow:
                narrow.project(chunk, task.rows_of(chunk, group), taps, results[0])
            elif pattern.scatters:
                _find_dots_and_scatter(task, chunk, group, results)
            else:
                _find_dots(task, chunk, group, results)
            for first in task.vectors(chunk):
                by_weights[first], *slopes = task.stencil(first).interpolate(taps.dots(first, lanes))
                slopes = [slope * task.weights(first) for slope in slopes]
                by_points[first * axes] = interleave(slopes[:axes])
                for terms, slope in zip(by_parameter, slopes[axes:], strict=True):
                    terms[first] = slope
            with when(args.first != 0):
                _store(task, chunk, results[0], by_points, form.shared_points)
            with when(args.second != 0):
                _store(task, chunk, results[1], by_weights)
            if by_parameter:
                _add_by_row(task, chunk, group, by_parameter)

    return body
