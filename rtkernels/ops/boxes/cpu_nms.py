"""Greedy NMS on the CPU, for any kind of shape.

The table is sorted best first. One worker settles a tile of it in order; then all workers let its survivors
suppress later shapes, which they find by a scan, or in a spatial index once that pays. A suppressed shape's
area becomes NaN, so that searches pass over it. Only shapes that stay suppress, so their order is immaterial.
"""

from __future__ import annotations

import ctypes
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from rtkernels.ops.boxes.cpu_index import FAN, Index, Search, is_one_crowd
from rtkernels.ops.boxes.cpu_kernels import Shapes
from rtkernels.ops.boxes.cpu_table import LANES, TILE, Table, lanes_from, meet, planes_of
from rtkernels.ops.boxes.rules import BOUNDS_SLACK
from rtkernels.runtime.arrays import Array, from_numpy
from rtkernels.runtime.cpu import simd
from rtkernels.runtime.cpu.kernel import Body, cpu_kernel
from rtkernels.runtime.cpu.memory import Pointer, on_stack
from rtkernels.runtime.cpu.simd import Value, Variable, constant, loop, maximum, minimum, select, when
from rtkernels.runtime.cuda.launch import blocks_for
from rtkernels.runtime.host import Host

# An index costs about as much as this many shapes' scans of the table; and a search, as a scan of that many.
_SCANS_PER_INDEX, _LEAST_INDEXED = 512, 3 * TILE
_ROWS_PER_TASK = 64
_LEAVES_AT_ONCE = 64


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


class Keys(NamedTuple):
    address: int
    length: int
    labels: int  # or 0


@cpu_kernel(Keys)
def read_keys() -> Body:
    """Leaves the index of each sorted key, and writes the labels in that order after them."""

    def body(_task: Value, _worker: Value, given: Any) -> None:
        keys = Pointer(given.address, "int64")
        for place in loop(0, given.length):
            keys[place] = index = keys[place] & 0xFFFFFFFF
            with when(given.labels != 0):
                keys[given.length + place] = Pointer(given.labels, "int64")[index]

    return body


class Ranking(NamedTuple):
    order: np.ndarray
    labels: np.ndarray | None  # as integers, in that order. They follow it in memory.
    address: int


def ranking(scores: Array, labels: Array | None = None) -> Ranking:
    """Descending, NaN first, and the lower index first among equals. `labels` are contiguous."""
    count = scores.shape[0]
    memory = np.empty(2 * count if labels else count, np.int64)
    order, address = memory[:count], memory.ctypes.data
    if scores.dtype == "float64":
        order[:] = count - 1 - scores.numpy()[::-1].argsort(kind="stable")[::-1]
    else:  # Sorting integers that end in the index is several times quicker than a stable sort.
        sort_keys(scores.dtype).start(1, 1, *Scores(scores.address, scores.strides[0], count, address))
        order.sort()
    if labels and labels.dtype != "int64":
        labels = from_numpy(np.unique(labels.numpy(), return_inverse=True)[1].astype(np.int64))
    read_keys().start(1, 1, *Keys(address, count, labels.address if labels else 0))
    return Ranking(order, memory[count:] if labels else None, address)


class Suppression(NamedTuple):
    """The shapes in [top, bottom) that stand suppress those from `left` on."""

    table: int
    length: int
    order: int  # The task that settles a tile moves the indices of those that stand to its front,
    kept: int  # and counts them here.
    labels: int  # in table order, or 0
    cut: float
    top: int
    bottom: int
    left: int
    # `Index.arguments`
    levels: int = 0
    depth: int = 0
    frontiers: int = 0
    width: int = 0


class _Winner:
    """Traced: a shape that stays, and a queue of those that it may suppress."""

    def __init__(self, geometry: type[Shapes], given: Any, table: Table, row: Value, capacity: int) -> None:
        self.geometry, self.given, self.table, self.row = geometry, given, table, row
        self.bounds, area = [plane[row] for plane in table.planes], table.areas[row]
        self.label = self._label_of(row)
        self._queue, self._marks = on_stack(capacity, "int64"), on_stack(capacity, "int64")
        self._queued = Variable(constant(0, "int64"))
        # An IoU is at most the smaller area over the larger; and what is shared is at least `_share` of their
        # sum. Every margin here covers float32's rounding and range, so that no test decides a result.
        least = select(given.cut > 0.0, given.cut / BOUNDS_SLACK * (1 - 2.0**-16), 0.0)
        self._area = minimum(area, 1e30)
        self.areas = self._area * least - 1e-30, select(least > 0.0, (area + 1e-30) / least, math.inf)
        self._share = (least / (1.0 + least)).to("float32")
        self._margins = [(abs(self.bounds[i]) + abs(self.bounds[i + 2])) * 2.0**-22 + 1e-30 for i in (0, 1)]

    def _label_of(self, place: Value) -> Value:
        label = Variable(constant(0, "int64"))
        with when(self.given.labels != 0):
            label.value = Pointer(self.given.labels, "int64")[place]
        return label.value

    def could_suppress(self, bounds: Sequence[Value], least_area: Value, most_area: Value) -> Value:
        width, height = (
            minimum(bounds[i + 2], self.bounds[i + 2]) - maximum(bounds[i], self.bounds[i]) + self._margins[i]
            for i in (0, 1)
        )
        needed = simd.fma(minimum(least_area, 1e30) + self._area, self._share, -1e-30)
        alike = (most_area >= self.areas[0]) & (least_area <= self.areas[1])
        return meet(self.bounds, bounds) & alike & ~(width * height < needed)

    def enqueue(self, place: Value, indexed_area: Pointer | None = None) -> None:
        queued = self._queued.value
        self._queue[queued] = place
        if indexed_area:
            self._marks[queued] = indexed_area.address
            (self.table.shapes + place * self.table.fields).prefetch(self.table.fields + 7)
        self._queued.value = queued + (self._label_of(place) == self.label)

    def suppress_queued(self, indexed: bool) -> None:
        table, queued, gone = self.table, self._queued.value, constant(math.nan, "float32")
        winner, spare = table.gather([self.row] * LANES), on_stack(1, "float32")
        for start in loop(0, queued, LANES):
            ats = lanes_from(start, queued)
            places = [self._queue[at] for at in ats]
            beaten = self.geometry.ratio(winner, table.gather(places), constant(0, "bool")) > self.given.cut
            # The others' NaN goes to a spare word: a branch would be mispredicted, and writing their area
            # back could undo another worker's suppression.
            for lane, (at, place) in enumerate(zip(ats, places, strict=True)):
                for address in [(table.areas + place).address, *([self._marks[at]] if indexed else [])]:
                    Pointer(select(beaten[lane], address, spare.address), "float32").store(gone)
        self._queued.value = constant(0, "int64")


@cpu_kernel(Suppression)
def scan(geometry: type[Shapes]) -> Body:
    """Task t has the tile at left + t * TILE."""

    def body(task: Value, _: Value, given: Any) -> None:
        table = Table(given.table, given.length, geometry.fields)
        order, kept = Pointer(given.order, "int64"), Pointer(given.kept, "int64")
        left = given.left + task * TILE
        right = minimum(left + TILE, given.length)
        for row in loop(given.top, given.bottom):
            with when(table.areas[row] >= 0.0):
                with when(left == given.top):
                    order[kept[0]] = order[row]
                    kept[0] = kept[0] + 1
                winner = _Winner(geometry, given, table, row, TILE)
                for place in table.near(winner.bounds, maximum(left, row + 1), right, winner.areas):
                    winner.enqueue(place)
                winner.suppress_queued(indexed=False)

    return body


@cpu_kernel(Suppression)
def search(geometry: type[Shapes]) -> Body:
    """A task has some of the rows. Two may suppress one shape at once, and then write the same NaN."""

    def body(task: Value, worker: Value, given: Any) -> None:
        table = Table(given.table, given.length, geometry.fields)
        index = Search(worker, given.levels, given.depth, given.frontiers, given.width)
        top = given.top + task * _ROWS_PER_TASK
        for row in loop(top, minimum(top + _ROWS_PER_TASK, given.bottom)):
            with when(table.areas[row] >= 0.0):
                winner = _Winner(geometry, given, table, row, _LEAVES_AT_ONCE * FAN)
                leaves = index.find_leaves(winner.could_suppress, winner.label)
                for start in loop(0, leaves, _LEAVES_AT_ONCE):
                    stop = minimum(start + _LEAVES_AT_ONCE, leaves)
                    for place, area in index.shapes(winner.could_suppress, start, stop, given.left):
                        winner.enqueue(place, area)
                    winner.suppress_queued(indexed=True)

    return body


def sweep(host: Host, geometry: Any, table: Array, ranked: Ranking, cut: float) -> Array:
    """The indices of the shapes that stay. `table` has them as they are `ranked`. Both are used up."""
    count, labels, kept, index = len(ranked.order), ranked.labels, ctypes.c_int64(), None
    labels_at = 0 if labels is None else ranked.address + 8 * count
    shared = table.address, count, ranked.address, ctypes.addressof(kept), labels_at, cut
    for top in range(0, count, TILE):
        bottom = min(top + TILE, count)
        scan(geometry).start(1, 1, *Suppression(*shared, top, bottom, top))
        if index is None and kept.value > _SCANS_PER_INDEX and count - bottom >= _LEAST_INDEXED:
            planes = planes_of(table, count)
            if not is_one_crowd(planes, top, bottom, labels):
                index = Index(host, planes, bottom, labels)
        if index is None and bottom < count:
            later = Suppression(*shared, top, bottom, bottom)
            scan(geometry).run(host, blocks_for(count - bottom, TILE), host.threads, later)
        elif index and index.size and bottom < count:
            later = Suppression(*shared, top, bottom, bottom, *index.arguments)
            search(geometry).run(host, TILE // _ROWS_PER_TASK, host.threads, later)
    keep = host.empty((kept.value,), "int64")
    ctypes.memmove(keep.address, ranked.address, 8 * kept.value)
    return keep
