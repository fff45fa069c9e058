"""The CPU kernels of IoU, for rotated boxes or any other kind of `Shapes`.

Pairwise IoU works on a `Table` of boxes. One box's upright bounds are compared with 64 others' at
a time; the few pairs that pass are queued, and clipped a vector at a time.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from rtkernels.ops.boxes import cpu_geometry as geometry
from rtkernels.ops.boxes.cpu_geometry import Box
from rtkernels.ops.boxes.cpu_table import LANES, TILE, Table, gather, lanes_from, scatter
from rtkernels.runtime.cpu import simd
from rtkernels.runtime.cpu.kernel import Body, cpu_kernel
from rtkernels.runtime.cpu.memory import Pointer, on_stack
from rtkernels.runtime.cpu.simd import Value, Variable, loop, minimum, when

BOXES_PER_TASK = 4096
_QUEUE = 256  # pairs that pairwise IoU collects before it clips them


class Entry(NamedTuple):
    """A shape in a `Table`."""

    fields: Sequence[Value]
    bounds: Sequence[Value]
    area: Value


class Shapes:
    """A kind of shape, as traced code. Pass the class itself, whose repr names it in the kernel cache."""

    width: int  # numbers in a row of input
    fields: int  # numbers in the table

    @classmethod
    def entry(cls, numbers: Sequence[Value], turn: Value) -> Entry:
        raise NotImplementedError

    @staticmethod
    def ratio(first: Sequence[Value], second: Sequence[Value], over_first: Value) -> Value:
        """From two shapes' fields, the IoU, or the IoF if `over_first`.

        NMS relies on the shared area lying within both shapes and their bounds.
        """
        raise NotImplementedError

    @staticmethod
    def gradients(
        first: Sequence[Value], second: Sequence[Value], over_first: Value, turn: Value, incoming: Value
    ) -> list[list[Value]]:
        """From two shapes' numbers, the ratio's gradients by them."""
        raise NotImplementedError


class RotatedBoxes(Shapes):
    width, fields = 5, len(Box._fields)

    @classmethod
    def entry(cls, numbers: Sequence[Value], turn: Value) -> Entry:
        box = geometry.make_box(numbers, turn)
        return Entry(box, geometry.bounds(box), box.area)

    @staticmethod
    def ratio(first: Sequence[Value], second: Sequence[Value], over_first: Value) -> Value:
        return geometry.overlap(Box(*first), Box(*second), over_first)[0]

    @staticmethod
    def gradients(
        first: Sequence[Value], second: Sequence[Value], over_first: Value, turn: Value, incoming: Value
    ) -> list[list[Value]]:
        one, other = geometry.make_box(first, turn), geometry.make_box(second, turn)
        return geometry.overlap_gradients(one, other, over_first, turn, incoming)


def vectors(task: Value, count: Value) -> Iterator[list[Value]]:
    """Loops over a task's rows, a vector at a time."""
    for first in loop(task * BOXES_PER_TASK, minimum((task + 1) * BOXES_PER_TASK, count), LANES):
        yield lanes_from(first, count)


class Tabulation(NamedTuple):
    boxes: int
    length: int
    turn: float
    table: int
    order: int  # which box goes in each place, if `reordered`
    unbounded: int  # every box is near every other


@cpu_kernel(Tabulation)
def tabulate(shapes: type[Shapes], dtype: str, reordered: bool) -> Body:
    def body(task: Value, _: Value, given: Any) -> None:
        table = Table(given.table, given.length, shapes.fields)
        for indices in vectors(task, given.length):
            sources = [Pointer(given.order, "int64")[i] for i in indices] if reordered else indices
            numbers = gather(Pointer(given.boxes, dtype), sources, shapes.width)
            table.put(indices, *shapes.entry(numbers, given.turn), given.unbounded != 0)

    return body


class Aligned(NamedTuple):
    first: int
    second: int
    length: int
    over_first: int
    turn: float
    ious: int  # or their gradient
    first_gradient: int = 0
    second_gradient: int = 0


@cpu_kernel(Aligned)
def aligned(shapes: type[Shapes], first_dtype: str, second_dtype: str, backward: bool) -> Body:
    def body(task: Value, _: Value, given: Any) -> None:
        ious, over_first = Pointer(given.ious, first_dtype), given.over_first != 0
        for indices in vectors(task, given.length):
            first = gather(Pointer(given.first, first_dtype), indices, shapes.width)
            second = gather(Pointer(given.second, second_dtype), indices, shapes.width)
            if backward:
                incoming = gather(ious, indices, 1)[0]
                gradients = shapes.gradients(first, second, over_first, given.turn, incoming)
                scatter(Pointer(given.first_gradient, first_dtype), indices, gradients[0])
                scatter(Pointer(given.second_gradient, second_dtype), indices, gradients[1])
            else:
                one, other = (shapes.entry(numbers, given.turn).fields for numbers in (first, second))
                scatter(ious, indices, [shapes.ratio(one, other, over_first)])

    return body


class Pairwise(NamedTuple):
    row_table: int
    rows: int
    column_table: int
    columns: int
    over_first: int
    rows_per_task: int
    ious: int


@cpu_kernel(Pairwise)
def pairwise(row_shapes: type[Shapes], column_shapes: type[Shapes], dtype: str) -> Body:
    def body(task: Value, _: Value, given: Any) -> None:
        rows = Table(given.row_table, given.rows, row_shapes.fields)
        columns = Table(given.column_table, given.columns, column_shapes.fields)
        tiles = (given.columns + TILE - 1) // TILE
        top, left = task // tiles * given.rows_per_task, task % tiles * TILE
        bottom, right = minimum(top + given.rows_per_task, given.rows), minimum(left + TILE, given.columns)
        ious = Pointer(given.ious, dtype)
        queued_rows, queued_columns = on_stack(_QUEUE + TILE, "int64"), on_stack(_QUEUE + TILE, "int64")
        queued = Variable(simd.constant(0, "int64"))
        for row in loop(top, bottom):
            (ious + (row * given.columns + left)).clear(right - left)
            for column in columns.near([plane[row] for plane in rows.planes], left, right):
                place = queued.value
                queued_rows[place], queued_columns[place], queued.value = row, column, place + 1
            with when((queued.value >= _QUEUE) | (row + 1 == bottom)):
                for start in loop(0, queued.value, LANES):
                    places = lanes_from(start, queued.value)
                    i, j = [queued_rows[p] for p in places], [queued_columns[p] for p in places]
                    ratios = [row_shapes.ratio(rows.gather(i), columns.gather(j), given.over_first != 0)]
                    scatter(ious, [a * given.columns + b for a, b in zip(i, j, strict=True)], ratios)
                queued.value = simd.constant(0, "int64")

    return body
