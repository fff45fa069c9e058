"""`sample`'s CPU kernels: stencils come a vector of samples at a time, and read a vector of channels.

Gather and projection: a task is a tile of rows and a few groups, and any split will do. Scatter: a task owns
some layers of one image's groups, and adds to them in the order of the samples, so it needs no atomics.
"""

from __future__ import annotations

from collections.abc import Iterator
from functools import reduce
from operator import or_
from typing import Any

from rtkernels.ops.sample.call import Form
from rtkernels.ops.sample.cpu_chunks import Arguments, Chunk, Chunks, Pattern, move_rows
from rtkernels.ops.sampling.taps import Pixels, Taps, in_place
from rtkernels.runtime.cpu import rows, simd
from rtkernels.runtime.cpu.kernel import Body, cpu_kernel
from rtkernels.runtime.cpu.memory import Pointer, on_stack
from rtkernels.runtime.cpu.simd import Value, Variable, constant, loop, minimum, when


class _Task(Chunks):
    def __init__(self, form: Form, pattern: Pattern, args: Any, dtype: str, plain: bool = False) -> None:
        """`dtype` is the map's. With `plain`, the table holds pixel indices rather than addresses."""
        super().__init__(form, pattern, args)
        self.stride = self.groups * form.channels  # between pixels, and between rows of the output
        self._map = Pointer(args.value, dtype)
        self.pixels = (
            Pixels(self._map, self.stride) if plain else in_place(self._map, self.stride, form.channels)
        )
        self.taps = Taps(form.taps, self.capacity, form.channels, form.real, self.pixels.entry)

    def move_to(self, image: Value, group: Value, pixel: Any = 0) -> None:
        offset = image * self.args.image_stride + group * self.form.channels + pixel * self.stride
        self.pixels.first = self._map + offset

    def tile(self, task: Value) -> Iterator[tuple[Value, Chunk]]:
        """The groups and chunks of a task that reads the map."""
        args = self.args
        tiles = (args.all_rows + args.tile - 1) // args.tile
        first = task % tiles * args.tile
        for group in self.each_group(task // tiles):
            for chunk in self.each(first, minimum(first + args.tile, args.all_rows), group):
                self.move_to(chunk.image, group)
                yield group, chunk

    def channels(self, row: Value, group: Value, dtype: str = "") -> Pointer:
        first = Pointer(self.args.rows, dtype or self.form.value_dtype)
        return first + (row * self.stride + group * self.form.channels)


@cpu_kernel(Arguments)
def gather(form: Form, pattern: Pattern) -> Body:
    """Rows that take several chunks are added to zeros, in the type of the sums."""

    def body(number: Value, _: Value, args: Any) -> None:
        task, whole = _Task(form, pattern, args, form.value_dtype), bool(pattern.points)
        for group, chunk in task.tile(number):
            for first in task.vectors(chunk):
                stencil = task.stencil(first)
                task.taps.put(
                    first, task.pixels.entries(stencil.pixels()), stencil.weights(task.weights(first))
                )
            for row in loop(0, chunk.rows):
                out = task.channels(chunk.row + row, group, "" if whole else form.real)
                task.taps.gather(task.pixels, row * chunk.points, (row + 1) * chunk.points, out, not whole)

    return body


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
    """Unless `striped`, a task has all the layers."""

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
                samples = row * chunk.points, (row + 1) * chunk.points
                task.taps.scatter(task.pixels, *samples, task.channels(chunk.row + row, group), striped)

    def body(number: Value, _: Value, args: Any) -> None:
        task = _Task(form, pattern, args, form.real, striped)
        *inner, side = (side.to("int64") for side in task.sides)
        stripes, blocks = (
            (side + args.tile - 1) // args.tile,
            (task.groups + args.together - 1) // args.together,
        )
        image, top = number // stripes // blocks, number % stripes * args.tile
        layers, per_layer = minimum(args.tile, side - top), reduce(Value.__mul__, inner, constant(1, "int64"))
        for group in task.each_group(number // stripes % blocks):
            task.move_to(image, group, top * per_layer)
            with when(task.groups == 1):
                task.pixels.first.clear(layers * per_layer * form.channels)
            with when(task.groups > 1):
                for pixel in loop(0, layers * per_layer):
                    rows.clear_row(task.pixels.first + pixel * task.stride, form.channels)
            for first, end in _rows_of_image(args, image):
                for chunk in task.each(first, end, group):
                    add_chunk(task, chunk, group, top, layers)

    return body


def _interleave(vectors: list[Value]) -> Value:
    lanes, joined = vectors[0].lanes, vectors[0]
    for vector in vectors[1:]:
        joined = simd.shuffle(joined, vector.padded(joined.lanes), range(joined.lanes + lanes))
    return joined[[lane + axis * lanes for lane in range(lanes) for axis in range(len(vectors))]]


def _store(
    task: _Task, chunk: Chunk, address: Value, staged: Pointer, width: int, group: Value | None
) -> None:
    """Into [rows, G, P, width]. With no `group` there is one for all, which is added to."""
    groups, points, real = 1 if group is None else task.groups, task.pattern.points, task.form.real
    sample = (chunk.row * groups + (0 if group is None else group)) * task.args.count + chunk.first_point
    out, per_row = Pointer(address, real) + sample * width, (points or 1) * width
    strides, count = ((groups * per_row, per_row), chunk.rows) if points else ((width, width), chunk.points)
    with when(address != 0):
        move_rows(out, staged, strides, count, [*range(per_row)], real, add=group is None)


def _add_by_row(task: _Task, chunk: Chunk, group: Value, by_parameter: list[Pointer]) -> None:
    with when(task.args.third != 0):
        for row in loop(0, chunk.rows):
            out = Pointer(task.args.third, task.form.real)
            out += ((chunk.row + row) * task.groups + group) * len(by_parameter)
            for sample in loop(row * chunk.points, (row + 1) * chunk.points):
                for i, terms in enumerate(by_parameter):
                    out[i] += terms[sample]


@cpu_kernel(Arguments)
def project(form: Form, pattern: Pattern) -> Body:
    def body(number: Value, _: Value, args: Any) -> None:
        task = _Task(form, pattern, args, form.value_dtype)
        axes, lanes, taps = task.axes, task.lanes, task.taps
        by_points, by_weights = on_stack(task.capacity * axes, form.real), on_stack(task.capacity, form.real)
        by_parameter = [on_stack(task.capacity, form.real) for _ in range(form.filter.parameters)]
        for group, chunk in task.tile(number):

            def gradient_of(sample: Value, chunk: Chunk = chunk, group: Value = group) -> Pointer:
                row = minimum(sample // pattern.points, chunk.rows - 1) if pattern.points else 0
                return task.channels(chunk.row + row, group)

            for first in task.vectors(chunk):
                taps.put(first, task.pixels.entries(task.stencil(first).pixels()))
            for first in task.vectors(chunk):
                taps.project(task.pixels, first, lanes, min(lanes, 8), gradient_of)
            for first in task.vectors(chunk):
                by_weights[first], *slopes = task.stencil(first).interpolate(taps.dots(first, lanes))
                slopes = [slope * task.weights(first) for slope in slopes]
                by_points[first * axes] = _interleave(slopes[:axes])
                for terms, slope in zip(by_parameter, slopes[axes:], strict=True):
                    terms[first] = slope
            _store(task, chunk, args.first, by_points, axes, None if form.shared_points else group)
            _store(task, chunk, args.second, by_weights, 1, group)
            if by_parameter:
                _add_by_row(task, chunk, group, by_parameter)

    return body
