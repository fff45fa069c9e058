"""Soft-NMS and `nms_match` of upright boxes on the CPU, for mmcv's stand-ins. Both take NumPy arrays.

Each box that stays meets all that still wait, a vector at a time. The arithmetic, and the order of equal
scores, are those of mmcv's loops.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from rtkernels.ops.boxes.cpu_nms import Ranking, ranking
from rtkernels.ops.boxes.cpu_table import bits_of, set_bits
from rtkernels.runtime.arrays import CPU, ITEMSIZE, Array
from rtkernels.runtime.cpu import simd
from rtkernels.runtime.cpu.kernel import Body, cpu_kernel
from rtkernels.runtime.cpu.memory import Pointer
from rtkernels.runtime.cpu.simd import Value, Variable, constant, fma, loop, maximum, minimum, select, when
from rtkernels.runtime.cpu.vectors import VECTORS

_DTYPES = {4: "float32", 8: "float64"}
_SCORE, _ROW = 4, 5  # A row is left, top, right, bottom and score.
_PADDING = 16  # elements: a vector's worth, and enough to align a plane


def _planes_for(count: int) -> np.ndarray:
    """Memory for `_Waiting`: eight planes, in either dtype."""
    return np.empty(8 * (count + 3 * _PADDING), np.int64)


def _read(address: Value, dtype: str, index: Value, width: int) -> list[Value]:
    return [Pointer(address, dtype)[index * width + column] for column in range(width)]


class _Waiting:
    """Traced: the boxes that wait, as planes. Elsewhere the area and score are NaN, which meets no test."""

    def __init__(self, given: Any, dtype: str) -> None:
        self.dtype, self.lanes = dtype, VECTORS.size // ITEMSIZE[dtype]
        start, places = given.planes + 63 & -64, (given.length // _PADDING + 2) * _PADDING
        self.columns = [Pointer(start, dtype) + plane * places for plane in range(_ROW)]
        self.scores, self.areas = self.columns[_SCORE], Pointer(start, dtype) + _ROW * places
        self.indices, self.holes = (Pointer(start, "int64") + plane * places for plane in (6, 7))
        self._planes, self._offset = [*self.columns, self.areas, self.indices], given.offset.to(dtype)

    def fill(self, row_of: Callable[[Value], list[Value]], order: Pointer, count: Value) -> None:
        for place in loop(0, count):
            left, top, right, bottom, _ = row = row_of(index := order[place])
            self.put(place, [*row, (right - left + self._offset) * (bottom - top + self._offset), index])
        for plane in (*self.columns, self.areas):
            (plane + count).store(constant(math.nan, self.dtype, self.lanes))

    def get(self, place: Value) -> list[Value]:
        """A row, its area and its index."""
        return [plane[place] for plane in self._planes]

    def put(self, place: Value, box: list[Value]) -> None:
        for plane, number in zip(self._planes, box, strict=True):
            plane[place] = number

    def vacate(self, place: Value) -> None:
        self.scores[place] = self.areas[place] = constant(math.nan, self.dtype)

    def vectors(self, first: Value, end: Value) -> Iterator[Value]:
        """Loops over the starts of the aligned vectors that cover these places."""
        return loop(first & -self.lanes, end, self.lanes)

    def ious(self, box: list[Value], start: Value) -> Value:
        """Two boxes with no area give NaN."""
        *sides, areas = [(plane + start).load(self.lanes) for plane in (*self.columns[:_SCORE], self.areas)]
        width, height = (
            maximum(minimum(sides[i + 2], box[i + 2]) - maximum(sides[i], box[i]) + self._offset, 0.0)
            for i in (0, 1)
        )
        return width * height / (box[_ROW] + areas - width * height)

    def best(self, first: Value, end: Value) -> Value:
        """The first place with the highest score. NaN beats nothing, and in the first place is not beaten."""
        highest = Variable(constant(-math.inf, self.dtype, self.lanes))
        starts = Variable(first.to("int32").spread(self.lanes))
        lanes = constant([*range(self.lanes)], "int32", self.lanes)
        for start in self.vectors(first, end):
            scores = (self.scores + start).load(self.lanes)
            starts.value = select(scores > highest.value, lanes + start, starts.value)
            highest.value = maximum(scores, highest.value)
        is_best = highest.value == simd.fold(highest.value, maximum)
        best = simd.fold(select(is_best, starts.value, 2**31 - 1), minimum).to("int64")
        return select(self.scores[first] == self.scores[first], best, first)

    def drop(self, first: Value, end: Value, least: Value) -> Value:
        """Fills the place of each box under `least` with the last that stays, and returns the new end."""
        dropped, filled = Variable(constant(0, "int64")), Variable(constant(0, "int64"))
        for start in self.vectors(first, end):
            for lane in set_bits(bits_of((self.scores + start).load(self.lanes) < least)):
                self.holes[dropped.value] = start + lane
                dropped.value = dropped.value + 1
        for back in loop(0, dropped.value):
            last = end - 1 - back
            with when(~(self.scores[last] < least)):
                self.put(self.holes[filled.value], self.get(last))
                filled.value = filled.value + 1
            self.vacate(last)
        return end - dropped.value


def _exp(x: Value) -> Value:
    """The C library's bits. Its float32 result is the nearest, unless two are almost equally near."""
    if x.dtype == "float64":
        return simd.intrinsic("exp", x)
    wide = maximum(x, -110.0).to("float64")  # whose exponential is 0 in float32
    whole = simd.floor(fma(wide, 1 / math.log(2), 0.5))
    rest = fma(whole, -math.log(2), wide)
    series: Any = 1 / math.factorial(9)
    for power in reversed(range(9)):
        series = fma(rest, series, 1 / math.factorial(power))
    exact = series * ((whole + (2.0**52 + 1023)).bits_as("int64") << 52).bits_as("float64")
    below, above = ((exact * (1 + margin)).to("float32") for margin in (-(2.0**-32), 2.0**-32))
    result = Variable(below)
    with when(bits_of((below != above) | ~(x <= 0.0)) != 0):
        result.value = simd.intrinsic("exp", x)
    return result.value


class Lowering(NamedTuple):
    boxes: int
    scores: int
    planes: int
    order: int  # the boxes' indices, class by class. Those that stay overwrite them.
    counts: int  # of the boxes that stay; then where each class starts in `order`, and the last ends
    kept_rows: int
    length: int
    threshold: float
    sigma: float
    least: float
    offset: float


def _lower(method: str, scores: Pointer, ious: Value, threshold: Value, sigma: Value) -> None:
    if method == "gaussian":
        with when(bits_of(ious > 0.0) != 0):
            scores.store(scores.load(ious.lanes) * _exp(select(ious > 0.0, -(ious * ious) / sigma, 0.0)))
    else:
        factor = 1.0 - ious if method == "linear" else constant(0, ious.dtype)
        scores.store(scores.load(ious.lanes) * select(ious >= threshold, factor, 1.0))


@cpu_kernel(Lowering)
def lower_scores(dtype: str, method: str) -> Body:
    """A task is a class. One worker takes them in order."""

    def body(task: Value, _worker: Value, given: Any) -> None:
        def row_of(index: Value) -> list[Value]:
            return _read(given.boxes, dtype, index, 4) + _read(given.scores, dtype, index, 1)

        waiting, order = _Waiting(given, dtype), Pointer(given.order, "int64")
        counts = Pointer(given.counts, "int64")
        threshold, sigma, least = (x.to(dtype) for x in (given.threshold, given.sigma, given.least))
        end = Variable(counts[task + 2] - counts[task + 1])
        waiting.fill(row_of, order + counts[task + 1], end.value)
        for first in loop(0, end.value):
            with when(first < end.value):
                place = waiting.best(first, end.value)
                box = waiting.get(place)
                end.value = select(box[_SCORE] < least, first, end.value)
                with when(first < end.value):
                    for column in range(_ROW):
                        Pointer(given.kept_rows, dtype)[counts[0] * _ROW + column] = box[column]
                    order[counts[0]] = box[-1]
                    counts[0] = counts[0] + 1
                    waiting.put(place, waiting.get(first))
                    waiting.vacate(first)
                    any_low = Variable(constant(0, "bool", waiting.lanes))
                    for start in waiting.vectors(first + 1, end.value):
                        scores = waiting.scores + start
                        _lower(method, scores, waiting.ious(box, start), threshold, sigma)
                        any_low.value = any_low.value | (scores.load(waiting.lanes) < least)
                    with when(bits_of(any_low.value) != 0):
                        end.value = waiting.drop(first + 1, end.value, least)

    return body


def _best_first(rows: np.ndarray) -> Ranking:
    address, dtype = rows.ctypes.data + _SCORE * rows.itemsize, _DTYPES[rows.itemsize]
    return ranking(Array(address, (len(rows),), (_ROW,), dtype, CPU, rows))


def _classes(labels: np.ndarray | None, count: int) -> tuple[np.ndarray, np.ndarray]:
    """`Lowering`'s `order` and `counts`."""
    if labels is None:
        return np.arange(count, dtype=np.int64), np.array([0, 0, count], np.int64)
    labels = labels[order := labels.argsort(kind="stable")]
    return order, np.concatenate(
        [(0, 0), (labels[1:] != labels[:-1]).nonzero()[0] + 1, (count,)], dtype=np.int64
    )


def soft_nms(
    boxes: np.ndarray, scores: np.ndarray, labels: np.ndarray | None, method: str, *settings: float
) -> tuple[np.ndarray, np.ndarray]:
    """The rows that stay, with their new scores, and their indices; with `labels`, sorted by those scores.

    `boxes` and `scores` are contiguous and of one dtype. `settings` are the last four of `Lowering`.
    """
    count = len(scores)
    (order, counts), kept_rows = _classes(labels, count), np.empty((count, _ROW), boxes.dtype)
    arrays = boxes, scores, _planes_for(count), order, counts, kept_rows
    kernel = lower_scores(_DTYPES[boxes.itemsize], method)
    kernel.start(len(counts) - 2, 1, *[x.ctypes.data for x in arrays], count, *settings)
    kept_rows, indices = kept_rows[: counts[0]], order[: counts[0]]
    if labels is None:
        return kept_rows, indices
    order = _best_first(kept_rows).order
    return kept_rows.take(order, 0), indices[order]


class Matching(NamedTuple):
    rows: int
    length: int
    planes: int
    offset: float
    order: int  # the rows' indices, best first. They are replaced by those of the groups' members.
    threshold: float
    sizes: int  # a count, then each group's size


@cpu_kernel(Matching)
def find_groups(dtype: str) -> Body:
    def body(_task: Value, _worker: Value, given: Any) -> None:
        waiting, order = _Waiting(given, dtype), Pointer(given.order, "int64")
        sizes, found = Pointer(given.sizes, "int64"), Variable(constant(0, "int64"))
        waiting.fill(lambda index: _read(given.rows, dtype, index, _ROW), order, given.length)

        def take(place: Value) -> None:
            order[found.value], waiting.indices[place] = waiting.indices[place], constant(-1, "int64")
            found.value = found.value + 1
            waiting.vacate(place)

        for first in loop(0, given.length):
            with when(waiting.indices[first] >= 0):
                box, before = waiting.get(first), found.value
                take(first)
                for start in waiting.vectors(first + 1, given.length):
                    for lane in set_bits(bits_of(waiting.ious(box, start) >= given.threshold)):
                        take(start + lane)
                sizes[0] = sizes[0] + 1
                sizes[sizes[0]] = found.value - before

    return body


def nms_match(rows: np.ndarray, threshold: float) -> tuple[np.ndarray, list[int]]:
    """The index of each box that NMS keeps, followed by those that it suppresses; and each group's size."""
    count = len(rows)
    ranked, planes, sizes = _best_first(rows), _planes_for(count), np.zeros(1 + count, np.int64)
    boxes = rows.ctypes.data, count, planes.ctypes.data, 0, ranked.address
    find_groups(_DTYPES[rows.itemsize]).start(1, 1, *Matching(*boxes, threshold, sizes.ctypes.data))
    return ranked.order, sizes[1 : 1 + sizes[0]].tolist()
