"""A spatial index over a table's shapes: a packed R-tree whose nodes are searched a vector at a time.

Shapes are sorted by label, then by size class, then along a Hilbert curve, so that a leaf holds neighbours
of one label and like size. The curve runs through the centres' ranks rather than their coordinates, so no
scale, offset or stray shape can crowd the others into one cell.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from rtkernels.ops.boxes.cpu_table import bits_of, meet, set_bits
from rtkernels.runtime.arrays import Array
from rtkernels.runtime.cpu.kernel import Body, cpu_kernel
from rtkernels.runtime.cpu.memory import Pointer
from rtkernels.runtime.cpu.simd import Value, Variable, constant, loop, select
from rtkernels.runtime.host import Host

FAN = 16  # children of a node, and shapes in a leaf
# A leaf is a vector each of left, top, right, bottom, area and int32 place in the table.
# A node is one each of left, top, right, bottom, least and most area, and least and most label hash.
_LEAF, _NODE = 6 * FAN, 8 * FAN
_AREA, _PLACE = 4 * FAN, 5 * FAN
_CURVE_BITS = 16  # of each axis
_HASH_FACTOR, _HASH_SHIFT = 0x1E3779B97F4A7C15, 44  # 20 bits, which a float32 holds exactly

# From bounds and the least and most area of what lies within them, the lanes worth a closer look.
Test = Callable[[Sequence[Value], Value, Value], Value]


def _hash(label: Value) -> Value:
    return label * _HASH_FACTOR >> _HASH_SHIFT


def _hilbert(x: Value, y: Value) -> Value:
    distance = constant(0, "int64", x.lanes)
    for bit in reversed(range(_CURVE_BITS)):
        right, lower = x >> bit & 1, y >> bit & 1
        distance = distance * 4 + select(right == 1, 3 - lower, lower)
        x, y = (
            select(lower == 1, x, select(right == 1, ~y, y)),
            select(lower == 1, y, select(right == 1, ~x, x)),
        )
    return distance


class Keys(NamedTuple):
    columns: int  # int64 ranks of the centres, in 32 bits each
    rows: int
    extents: int  # float32
    labels: int  # int64
    length: int  # a multiple of FAN
    keys: int  # int64: label hash, size class, place on the curve


@cpu_kernel(Keys)
def curve_keys() -> Body:
    def body(_task: Value, _worker: Value, given: Any) -> None:
        for first in loop(0, given.length, FAN):
            x, y, label = (
                (Pointer(at, "int64") + first).load(FAN) for at in (given.columns, given.rows, given.labels)
            )
            extent_bits = (Pointer(given.extents, "int32") + first).load(FAN).to("int64")
            size_class = extent_bits >> 24 & 0x7F  # 4× apart
            place = _hilbert(x >> 32 - _CURVE_BITS, y >> 32 - _CURVE_BITS)
            Pointer(given.keys, "int64")[first] = _hash(label) << 40 | size_class << 32 | place

    return body


def _padded(values: Any, fill: float) -> Any:
    """To whole leaves or nodes, along the last axis."""
    spare = np.full((*values.shape[:-1], -values.shape[-1] % FAN), fill, values.dtype)
    return np.concatenate([values, spare], -1)


def _ranks(centres: Any) -> Any:
    ranks = np.empty(len(centres), np.int64)
    ranks[centres.argsort()] = np.arange(len(centres)) * (2**32 // len(centres))
    return ranks


def _keys(host: Host, planes: Any, labels: Any) -> Any:
    left, top, right, bottom, _ = planes
    with np.errstate(all="ignore"):
        columns = _ranks(left + right), _ranks(top + bottom), np.maximum(right - left, bottom - top), labels
    inputs = [_padded(column, 0) for column in columns]
    keys = np.empty(len(inputs[0]), np.int64)
    curve_keys().run(host, 1, 1, Keys._make((*(x.ctypes.data for x in inputs), len(keys), keys.ctypes.data)))
    return keys[: len(left)]


def _records(host: Host, planes: Sequence[Any]) -> Array:
    """A vector of each plane, then the next of each."""
    records = host.empty((len(planes[0]) // FAN, len(planes), FAN), "float32")
    for position, plane in enumerate(planes):
        records.numpy()[:, position] = plane.reshape(-1, FAN)
    return records


def _enclosing(planes: Sequence[Any]) -> list[Any]:
    """For each FAN entries of a node's planes, the entry above them. NaN fills what is unused."""
    low, high, above = np.fmin, np.fmax, []
    for plane, combine in zip(planes, (low, low, high, high, low, high, low, high), strict=True):
        for _ in range(FAN.bit_length() - 1):
            plane = combine(plane[::2], plane[1::2])
        above.append(_padded(plane, np.nan))
    return above


def is_one_crowd(planes: Any, top: int, bottom: int, labels: Any) -> bool:
    """Whether, by a sample, shapes [top, bottom) meet so many later ones that a scan beats an index."""
    ours, theirs = (
        np.arange(top, bottom, 97)[:, None],
        np.arange(bottom, planes.shape[1], planes.shape[1] // 256 + 1),
    )
    near = meet(planes[:4, ours], planes[:4, theirs])
    return bool((near if labels is None else near & (labels[ours] == labels[theirs])).mean() > 1 / 4)


class Index:
    """Of a table's shapes from `first` on that have bounds and an area. `labels` are in table order."""

    def __init__(self, host: Host, planes: Any, first: int, labels: Any) -> None:
        places = first + np.flatnonzero(~np.isnan(planes[0, first:]) & ~np.isnan(planes[4, first:]))
        self.size = len(places)
        if not self.size:
            return
        planes = [plane[places] for plane in planes]
        keys = _keys(host, planes, np.zeros_like(places) if labels is None else labels[places])
        order = keys.argsort()
        *bounds, areas, hashes = (
            _padded(plane[order], np.nan) for plane in (*planes, (keys >> 40).astype(np.float32))
        )
        places = _padded(places[order].astype(np.int32), -1)
        self._leaves = _records(host, [*bounds, areas, places.view(np.float32)])
        levels = [_enclosing([*bounds, areas, areas, hashes, hashes])]
        while len(levels[0][0]) > FAN:
            levels.insert(0, _enclosing(levels[0]))
        self._nodes = [_records(host, level) for level in levels]
        self._levels = np.array([level.address for level in (*self._nodes, self._leaves)], np.int64)
        self._frontiers = host.empty((host.threads, 2, len(levels[-1][0])), "int32")
        self.arguments = self._levels.ctypes.data, len(levels), self._frontiers.address, len(levels[-1][0])


class Search:
    """Traced: one worker's use of an `Index`, from its `arguments`."""

    def __init__(self, worker: Value, levels: Value, depth: Value, frontiers: Value, width: Value) -> None:
        self._levels, self._depth, self._width = Pointer(levels, "int64"), depth, width
        self._frontiers = Pointer(frontiers, "int32") + worker * 2 * width
        self._leaves = Pointer(self._levels[depth], "float32")

    def _frontier(self, level: Any) -> Pointer:
        return self._frontiers + (level & 1) * self._width

    def find_leaves(self, test: Test, label: Value) -> Value:
        """Gives their number. It goes a level at a time, so that a level's cache misses overlap."""
        hashed, found = _hash(label).to("float32"), Variable(constant(1, "int64"))
        self._frontier(0)[0] = constant(0, "int32")
        for level in loop(0, self._depth):
            parents, found.value = found.value, constant(0, "int64")
            for at in loop(0, parents):
                parent = self._frontier(level)[at].to("int64")
                node = Pointer(self._levels[level], "float32") + parent * _NODE
                *bounds, least, most, low, high = ((node + i).load(FAN) for i in range(0, _NODE, FAN))
                for bit in set_bits(bits_of(test(bounds, least, most) & (low <= hashed) & (high >= hashed))):
                    self._frontier(level + 1)[found.value] = parent * FAN + bit
                    found.value += 1
        return found.value

    def shapes(self, test: Test, start: Value, stop: Value, first: Value) -> Iterator[tuple[Value, Pointer]]:
        """Loops over those in a range of the leaves found that pass, and whose place is `first` or later.

        Gives each one's place in the table, and its area in the index.
        """
        for at in loop(start, stop):
            (self._leaves + self._frontier(self._depth)[at].to("int64") * _LEAF).prefetch(_LEAF)
        for at in loop(start, stop):
            leaf = self._leaves + self._frontier(self._depth)[at].to("int64") * _LEAF
            *bounds, areas = ((leaf + i).load(FAN) for i in range(0, _PLACE, FAN))
            places = Pointer((leaf + _PLACE).address, "int32")
            for bit in set_bits(bits_of(test(bounds, areas, areas) & (places.load(FAN) >= first))):
                yield places[bit].to("int64"), leaf + _AREA + bit
