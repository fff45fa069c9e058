"""A table of shapes with their upright bounds and areas, which rule out most pairs cheaply."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Any

from llvmlite import ir

from rtkernels.runtime.arrays import Array
from rtkernels.runtime.cpu import simd
from rtkernels.runtime.cpu.memory import Pointer
from rtkernels.runtime.cpu.simd import Value, Variable, loop, minimum, select
from rtkernels.runtime.cpu.vectors import VECTORS

LANES = 8 if VECTORS.size == 64 else 4  # pairs clipped at once
WORD = 64  # bounds compared at once
TILE = 2048  # most columns in a task: their bounds fill a first-level cache


def table_places(count: Any) -> Any:
    """With room for reading a word that starts at the last shape."""
    return (count // WORD + 2) * WORD


def table_bytes(count: int, fields: int) -> int:
    return table_places(count) * (5 * 4 + fields * 8)


def planes_of(table: Array, count: int) -> Any:
    """For the host: left, top, right, bottom and area, as a NumPy array [5, count]."""
    return table.numpy()[: 20 * table_places(count)].view("float32").reshape(5, -1)[:, :count]


def lanes_from(first: Value, stop: Value) -> list[Value]:
    """Past the end the last item repeats, which makes a short vector safe to read and to write."""
    return [minimum(first + lane, stop - 1) for lane in range(LANES)]


def gather(rows: Pointer, indices: Sequence[Value], width: int) -> list[Value]:
    return [simd.vector_of([rows[index * width + column] for index in indices]) for column in range(width)]


def scatter(rows: Pointer, indices: Sequence[Value], columns: Sequence[Value]) -> None:
    for lane, index in enumerate(indices):
        for position, column in enumerate(columns):
            rows[index * len(columns) + position] = column[lane]


def bits_of(mask: Value) -> Value:
    """An int64 with a bit for each lane."""
    return Value(simd.builder.bitcast(mask.padded(WORD).ir, ir.IntType(WORD)))


def set_bits(bits: Value) -> Iterator[Value]:
    """Loops over their positions, lowest first."""
    word = Variable(bits)
    for _ in loop(0, Value(simd.builder.ctpop(bits.ir))):
        yield Value(simd.builder.cttz(word.value.ir, ir.IntType(1)(1)))
        word.value = word.value & (word.value - 1)


def meet(ours: Sequence[Any], theirs: Sequence[Any]) -> Any:
    """Bounds are left, top, right and bottom."""
    return (theirs[0] <= ours[2]) & (theirs[1] <= ours[3]) & (theirs[2] >= ours[0]) & (theirs[3] >= ours[1])


class Table:
    """Four float32 planes of bounds and one of areas, then `fields` float64 numbers for each shape."""

    def __init__(self, address: Value, count: Value, fields: int) -> None:
        places, self.fields = table_places(count), fields
        self.planes = [Pointer(address, "float32") + side * places for side in range(4)]
        self.areas = Pointer(address, "float32") + 4 * places
        self.shapes = Pointer(address + 20 * places, "float64")

    def put(
        self,
        indices: Sequence[Value],
        fields: Sequence[Value],
        bounds: Sequence[Value],
        area: Value,
        unbounded: Value,
    ) -> None:
        """`indices` are from `lanes_from`. If `unbounded`, every shape is near every other."""
        scatter(self.shapes, indices, fields)
        (self.areas + indices[0]).store(area)
        limits = -math.inf, -math.inf, math.inf, math.inf
        for plane, side, limit in zip(self.planes, bounds, limits, strict=True):
            (plane + indices[0]).store(select(unbounded, limit, side))

    def gather(self, indices: Sequence[Value]) -> list[Value]:
        return gather(self.shapes, indices, self.fields)

    def near(
        self, bounds: Sequence[Value], start: Value, stop: Value, areas: Sequence[Value] = ()
    ) -> Iterator[Value]:
        """Loops over the shapes in a range whose bounds meet these, and whose area is between `areas`."""
        for first in loop(start, stop, WORD):
            meets = meet(bounds, [(plane + first).load(WORD) for plane in self.planes])
            if areas:
                area = (self.areas + first).load(WORD)
                meets = meets & (area >= areas[0]) & (area <= areas[1])
            in_range = simd.constant(-1, "int64") >> (WORD - minimum(stop - first, WORD))
            for bit in set_bits(bits_of(meets) & in_range):
                yield first + bit
