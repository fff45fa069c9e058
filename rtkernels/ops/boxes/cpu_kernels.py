"""The CPU kernels of rotated IoU and NMS.

Pairwise IoU and NMS work on a `Table` of boxes. One box's upright bounds are compared with 64 others' at
a time; the few pairs that pass are queued, and clipped a vector at a time.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from llvmlite import ir

from rtkernels.ops.boxes import cpu_geometry as geometry
from rtkernels.ops.boxes.cpu_geometry import Box
from rtkernels.ops.boxes.rules import BOUNDS_SLACK
from rtkernels.runtime.cpu import simd
from rtkernels.runtime.cpu.kernel import Body, cpu_kernel
from rtkernels.runtime.cpu.memory import Pointer, on_stack
from rtkernels.runtime.cpu.simd import Value, Variable, loop, minimum, select, when

LANES = 4
WORD = 64  # bounds compared at once
TILE = 2048  # most columns in a task: their bounds fill a first-level cache
BOXES_PER_TASK = 4096
TABLE_BYTES_PER_BOX = 6 * 8 + 5 * 4
_QUEUE = 256  # pairs that pairwise IoU collects before it clips them


def table_places(count: Any) -> Any:
    """With room for reading a word that starts at the last box."""
    return (count // WORD + 2) * WORD


class Table:
    """Four float32 planes of bounds and one of areas, then one `Box` after another."""

    def __init__(self, address: Value, count: Value) -> None:
        places = table_places(count)
        self.planes = [Pointer(address, "float32") + side * places for side in range(4)]
        self.areas = Pointer(address, "float32") + 4 * places
        self.boxes = Pointer(address + 20 * places, "float64")

    def gather(self, indices: Sequence[Value]) -> Box:
        return Box(*_gather(self.boxes, indices, 6))

    def near(self, bounds: Sequence[Value], start: Value, stop: Value, *areas: Value) -> Iterator[Value]:
        """Loops over the boxes in a range whose bounds meet these, and whose area is within `areas`."""
        for first in loop(start, stop, WORD):
            left, top, right, bottom = ((plane + first).load(WORD) for plane in self.planes)
            meets = (left <= bounds[2]) & (top <= bounds[3]) & (right >= bounds[0]) & (bottom >= bounds[1])
            if areas:
                area = (self.areas + first).load(WORD)
                meets = meets & (area >= areas[0]) & (area <= areas[1])
            in_range = simd.constant(-1, "int64") >> (WORD - minimum(stop - first, WORD))
            word = Variable(Value(simd.builder.bitcast(meets.ir, ir.IntType(WORD))) & in_range)
            for _ in loop(0, Value(simd.builder.ctpop(word.value.ir))):
                yield first + Value(simd.builder.cttz(word.value.ir, ir.IntType(1)(1)))
                word.value = word.value & (word.value - 1)


def _lanes(first: Value, stop: Value) -> list[Value]:
    """Past the end the last item repeats, which makes a short vector safe to read and to write."""
    return [minimum(first + lane, stop - 1) for lane in range(LANES)]


def _gather(rows: Pointer, indices: Sequence[Value], width: int) -> list[Value]:
    return [simd.vector_of([rows[index * width + column] for index in indices]) for column in range(width)]


def _scatter(rows: Pointer, indices: Sequence[Value], columns: Sequence[Value]) -> None:
    for lane, index in enumerate(indices):
        for position, column in enumerate(columns):
            rows[index * len(columns) + position] = column[lane]


def _vectors(task: Value, count: Value) -> Iterator[list[Value]]:
    for first in loop(task * BOXES_PER_TASK, minimum((task + 1) * BOXES_PER_TASK, count), LANES):
        yield _lanes(first, count)


def _read(address: Value, dtype: str, indices: Sequence[Value], turn: Value) -> Box:
    return geometry.make_box(_gather(Pointer(address, dtype), indices, 5), turn)


class Tabulation(NamedTuple):
    boxes: int
    length: int
    turn: float
    table: int
    order: int  # which box goes in each place, if `reordered`
    unbounded: int  # every box is near every other


@cpu_kernel(Tabulation)
def tabulate(dtype: str, reordered: bool) -> Body:
    def body(task: Value, _: Value, given: Any) -> None:
        table = Table(given.table, given.length)
        for indices in _vectors(task, given.length):
            sources = [Pointer(given.order, "int64")[i] for i in indices] if reordered else indices
            box = _read(given.boxes, dtype, sources, given.turn)
            _scatter(table.boxes, indices, box)
            (table.areas + indices[0]).store(box.area)
            limits = -math.inf, -math.inf, math.inf, math.inf
            for plane, side, limit in zip(table.planes, geometry.bounds(box), limits, strict=True):
                (plane + indices[0]).store(select(given.unbounded != 0, limit, side))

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
def aligned(first_dtype: str, second_dtype: str, backward: bool) -> Body:
    def body(task: Value, _: Value, given: Any) -> None:
        ious, over_first = Pointer(given.ious, first_dtype), given.over_first != 0
        for indices in _vectors(task, given.length):
            first = _read(given.first, first_dtype, indices, given.turn)
            second = _read(given.second, second_dtype, indices, given.turn)
            if backward:
                incoming = _gather(ious, indices, 1)[0]
                gradients = geometry.overlap_gradients(first, second, over_first, given.turn, incoming)
                _scatter(Pointer(given.first_gradient, first_dtype), indices, gradients[0])
                _scatter(Pointer(given.second_gradient, second_dtype), indices, gradients[1])
            else:
                _scatter(ious, indices, geometry.overlap(first, second, over_first)[:1])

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
def pairwise(dtype: str) -> Body:
    def body(task: Value, _: Value, given: Any) -> None:
        rows, columns = Table(given.row_table, given.rows), Table(given.column_table, given.columns)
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
                    places = _lanes(start, queued.value)
                    i, j = [queued_rows[p] for p in places], [queued_columns[p] for p in places]
                    ratios = geometry.overlap(rows.gather(i), columns.gather(j), given.over_first != 0)[:1]
                    _scatter(ious, [a * given.columns + b for a, b in zip(i, j, strict=True)], ratios)
                queued.value = simd.constant(0, "int64")

    return body


class Scores(NamedTuple):
    address: int
    stride: int
    length: int
    keys: int


@cpu_kernel(Scores)
def sort_keys(dtype: str) -> Body:
    """Integers that ascend as the scores descend, with the index in their low half. Not for float64."""

    def body(_task: Value, _worker: Value, given: Any) -> None:
        for index in loop(0, given.length):
            score = Pointer(given.address, dtype)[index * given.stride]
            size = select(score == score, abs(score).bits_as("int32"), 0x7FFFFFFF).to("int64")
            Pointer(given.keys, "int64")[index] = select(score < 0.0, size, -size) << 32 | index

    return body


class Suppression(NamedTuple):
    """The boxes in [top, bottom) that stand suppress later ones. Task t has the tile at left + t * TILE."""

    table: int  # best first; a suppressed box's area becomes NaN, so that scans pass over it
    length: int
    order: int
    labels: int  # in the boxes' first order, or 0
    cut: float
    keep: int  # a count, then indices. The task whose tile starts at `top` appends those that stand.
    top: int
    bottom: int
    left: int


@cpu_kernel(Suppression)
def suppress() -> Body:
    def body(task: Value, _: Value, given: Any) -> None:
        table, queue = Table(given.table, given.length), on_stack(TILE + 1, "int64")
        order, labels, keep = (Pointer(at, "int64") for at in (given.order, given.labels, given.keep))
        left = given.left + task * TILE
        right = minimum(left + TILE, given.length)
        for row in loop(given.top, given.bottom):
            with when(table.areas[row] >= 0.0):
                with when(left == given.top):
                    keep[0] = keep[0] + 1
                    keep[keep[0]] = order[row]
                winner, bounds = table.gather([row] * LANES), [plane[row] for plane in table.planes]
                # An IoU is at most the smaller area over the larger.
                least, area = given.cut / BOUNDS_SLACK, winner.area[0]
                areas = area * least, select(least > 0.0, area / least, math.inf)
                queued = Variable(simd.constant(0, "int64"))
                for column in table.near(bounds, simd.maximum(left, row + 1), right, *areas):
                    queue[queued.value], queued.value = column, queued.value + 1
                    with when(given.labels != 0):
                        queued.value = queued.value - (labels[order[column]] != labels[order[row]])
                for start in loop(0, queued.value, LANES):
                    columns = [queue[place] for place in _lanes(start, queued.value)]
                    ratios, _ = geometry.overlap(winner, table.gather(columns), simd.constant(0, "bool"))
                    for lane, column in enumerate(columns):
                        table.areas[column] = select(ratios[lane] > given.cut, math.nan, table.areas[column])

    return body
