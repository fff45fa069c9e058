"""Traced: the positions and weights of attention's samples, for every CPU pass.

One vector holds a query's samples for a group of heads, usually of one. A plane is an (image, group).
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from rtkernels.ops.attention.rules import Form
from rtkernels.ops.sampling.footprint import Footprint
from rtkernels.ops.sampling.taps import Pixels, Taps
from rtkernels.runtime.cpu import simd
from rtkernels.runtime.cpu.memory import Pointer
from rtkernels.runtime.cpu.simd import Value, Variable, constant, fma, loop, select, when

_PREFETCH_QUERIES = 16
_GROUPED_RUN, _PACKED_RUN = 16, 4  # queries whose positions are found before any is read, at 4 taps


def sample_lanes(count: int) -> int:
    return 1 << (count - 1).bit_length() if count < 8 else -(-count // 8) * 8


class Samples:
    """Positions and weights of one query and `group` heads at a time."""

    def __init__(self, form: Form, args: Any, group: int, in_runs: bool = False) -> None:
        self.form, self.args, self.group, self.per_head = form, args, group, sum(form.points)
        self.count = group * self.per_head
        self.lanes = sample_lanes(self.count)
        # A query's reads would wait for its positions, the more so with few samples a head.
        queries = _GROUPED_RUN if group > 1 else _PACKED_RUN if in_runs else 1
        self.run_length = max(1, queries * 4 // max(4, form.filter.taps**2))
        table = Pointer(args.levels, "int32")
        self.width, self.height, self.start = ((table + i * self.lanes).load(self.lanes) for i in range(3))
        self.sizes = self.width.to(form.real), self.height.to(form.real)

    def _lanes_from(self, loaded: Value, picks: list[int]) -> Value:
        return loaded[picks + picks[-1:] * (self.lanes - self.count)].to(self.form.real)

    def over_each_head(self, vector: Value, combine: Any = operator.add) -> Value:
        """In a group, a head's samples are a power of two."""
        if self.group == 1:
            return simd.fold(vector, combine)
        for bit in range(self.per_head.bit_length() - 1):
            vector = combine(vector, vector[[lane ^ 1 << bit for lane in range(self.lanes)]])
        return vector

    def pixels(self, footprint: Footprint, spacing: Any, first: Any = 0) -> list[Value]:
        """In a group, taps index rows of one head's channels, of which a pixel has `spacing`."""
        pixels = footprint.pixels(self.start - first)
        if self.group == 1:
            return pixels
        heads = constant([lane // self.per_head for lane in range(self.lanes)], "int32", self.lanes)
        return [select(pixel < 0, -1, pixel * spacing + heads) for pixel in pixels]

    def taps(self, width: int, pixels: Pixels) -> Taps:
        return Taps(
            self.form.filter.taps**2, self.run_length * self.lanes, width, self.form.real, pixels.entry
        )

    def runs(self, first: Any, end: Value) -> Iterator[Callable[[], Iterable[tuple[Value, Any]]]]:
        """Splits the turns into runs. Calling a run walks its turns, each with its first slot in `taps`."""
        for start in loop(first, end, self.run_length):

            def run(start: Value = start) -> Iterable[tuple[Value, Any]]:
                if self.run_length == 1:
                    return [(start, 0)]
                turns = loop(start, simd.minimum(start + self.run_length, end))
                return ((turn, (turn - start) * self.lanes) for turn in turns)

            yield run

    def each_head(self, slot: Any) -> Iterator[tuple[int, Any]]:
        """Its first channel, and its first sample's slot."""
        return ((head * self.form.channels, slot + head * self.per_head) for head in range(self.group))

    def _query_at(self, turn: Value) -> Value:
        query = Variable(turn)
        with when(self.args.order != 0):
            query.value = Pointer(self.args.order, "int32")[turn].to("int64")
        return query.value

    def own_row(
        self, address: Value, dtype: str, width: int, first: Any = 0, used: int | None = None
    ) -> Pointer:
        """Into this row of a [B, Q, H, width] array, whose rows the hardware would not prefetch."""
        array = Pointer(address, dtype) + first
        (array + self._later_row * width).prefetch(min(used or width * self.group, 128))
        return array + self.row * width

    def move_to(self, image: Value, head: Value, turn: Value) -> Value:
        """Sets `row`, and gives the query's index among those of all images."""
        args = self.args
        turns = turn, simd.minimum(turn + _PREFETCH_QUERIES, args.queries - 1)
        query, later = (image * args.queries + self._query_at(turn) for turn in turns)
        self.row, self._later_row = query * args.heads + head, later * args.heads + head
        return query

    def locate(self, image: Value, head: Value, turn: Value) -> Footprint:
        """Moves to a query. Also sets `weights`, `offsets` and `per_offset`."""
        form, count, args = self.form, self.count, self.args
        query = self.move_to(image, head, turn)
        weights = self.own_row(args.weights, form.weight_dtype, self.per_head)
        pairs = self.own_row(args.locations, form.location_dtype, 2 * self.per_head).load(2 * count)
        self.offsets = [self._lanes_from(pairs, list(range(axis, 2 * count, 2))) for axis in (0, 1)]
        self.weights = self._lanes_from(weights.load(count), list(range(count)))
        x, y = self._fused_positions(query) if form.reference_size else self._plain_positions()
        return Footprint(form.filter, x, y, self.width, self.height)

    def _plain_positions(self) -> list[Value]:
        self.per_offset: Any = self.sizes  # the position's derivative by the location
        both = zip(self.offsets, self.sizes, strict=True)
        if self.form.filter.taps > 1:
            return [fma(location, size, -0.5) for location, size in both]
        # Rounded twice, as torch would. The difference is NaN for a location that is not finite.
        return [
            simd.clamp(location, 0.0, 1.0) * size + 0.5 + (location - location) for location, size in both
        ]

    def _fused_positions(self, query: Value) -> list[Value]:
        form = self.form
        powers = simd.exp_of_nonpositive(self.weights - self.over_each_head(self.weights, simd.maximum))
        powers = powers[: self.count].padded(self.lanes)
        self.weights = powers * (1.0 / self.over_each_head(powers))
        per_query, size = len(form.points) * form.reference_size, form.reference_size
        reference = (Pointer(self.args.reference, form.reference_dtype) + query * per_query).load(per_query)
        levels = [level for level, points in enumerate(form.points) for _ in range(points)] * self.group
        fields = [self._lanes_from(reference, [level * size + i for level in levels]) for i in range(size)]
        centres = [fma(fields[axis], self.sizes[axis], -0.5) for axis in (0, 1)]
        if size == 2:
            self.per_offset = 1.0, 1.0
        else:
            self.per_offset = [
                fields[2 + axis] * (self.sizes[axis] * (0.5 / form.points[0])) for axis in (0, 1)
            ]
        return [fma(self.offsets[axis], self.per_offset[axis], centres[axis]) for axis in (0, 1)]

    def channels(self, first: Any = 0, count: int | None = None) -> Pointer:
        """This row of the output or its gradient."""
        return self.own_row(self.args.rows, self.form.value_dtype, self.form.channels, first, count)
