"""Traced moves and reductions over rows of channels whose width is known at compile time."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

from rtkernels.runtime.arrays import ITEMSIZE
from rtkernels.runtime.cpu.memory import Pointer
from rtkernels.runtime.cpu.simd import Value, constant, fold, loop, shuffle, vector_of
from rtkernels.runtime.cpu.vectors import VECTORS

Piece = tuple[int, int]  # first channel within a block, lanes


def vector_lanes(real: str) -> int:
    return VECTORS.size // ITEMSIZE[real]


def block_lanes(real: str) -> int:
    """The channels of a row that stay in registers."""
    return VECTORS.block * vector_lanes(real)


def pieces(width: int, real: str) -> list[Piece]:
    """Whole vectors, then the rest in halving sizes."""
    found, first, lanes = [], 0, vector_lanes(real)
    while first < width:
        while first + lanes > width:
            lanes //= 2
        found.append((first, lanes))
        first += lanes
    return found


def blocks(width: int, real: str) -> Iterator[tuple[Any, list[Piece]]]:
    """Splits a row into runs that fit in registers. Yields each run's first channel and pieces."""
    block = block_lanes(real)
    # A short remainder joins the last block, and so saves a second walk over the same pixels.
    looped = max(0, width - vector_lanes(real)) // block * block
    if width % block == 0 and looped:
        looped = width
    if looped:
        for first in loop(0, looped, block):
            yield first, pieces(block, real)
    if width > looped:
        yield looped, pieces(width - looped, real)


def copy_row(destination: Pointer, source: Pointer, width: int, real: str, past_cache: bool = False) -> None:
    for first, run in blocks(width, real):
        for offset, lanes in run:
            (destination + first + offset).store((source + first + offset).load(lanes), past_cache)


def clear_row(row: Pointer, width: int) -> None:
    for first, run in blocks(width, row.dtype):
        for offset, lanes in run:
            row[first + offset] = constant(0, row.dtype, lanes)


def _exchange(a: Value, b: Value, step: int) -> tuple[Value, Value]:
    """One stage of a transpose: swaps a's odd runs of `step` lanes with b's even ones."""
    lanes = range(a.lanes)
    return (
        shuffle(a, b, [a.lanes + i - step if i & step else i for i in lanes]),
        shuffle(a, b, [a.lanes + i if i & step else i + step for i in lanes]),
    )


def sum_each(vectors: Sequence[Value]) -> Value:
    """Lane i of the result is the sum of vectors[i]. Their count and lanes are powers of two."""
    count, lanes = len(vectors), vectors[0].lanes
    if count > lanes:
        return vector_of([fold(vector) for vector in vectors])
    step = 1
    while len(vectors) > 1:
        exchanged = [_exchange(a, b, step) for a, b in zip(vectors[::2], vectors[1::2], strict=True)]
        vectors, step = [a + b for a, b in exchanged], step * 2
    total = vectors[0]
    while total.lanes > count:
        total = total[: total.lanes // 2] + total[total.lanes // 2 :]
    return total


def transpose(
    destination: Pointer,
    destination_stride: Any,
    source: Pointer,
    source_stride: Any,
    rows: Any,
    columns: Any,
    real: str,
    wide: bool,
) -> None:
    """destination[column, row] = source[row, column], in square tiles with scalar edges.

    Tiles of 16 lose on short rows, whose edges grow, so only `wide` allows them.
    """
    side = vector_lanes(real) if wide else min(vector_lanes(real), 8)
    tiled_rows, tiled_columns = rows // side * side, columns // side * side
    for row in loop(0, tiled_rows, side):
        for column in loop(0, tiled_columns, side):
            tile = [(source + (row + i) * source_stride + column).load(side) for i in range(side)]
            for step in (1 << stage for stage in range(side.bit_length() - 1)):
                for i in (i for i in range(side) if not i & step):
                    tile[i], tile[i + step] = _exchange(tile[i], tile[i + step], step)
            for i, vector in enumerate(tile):
                (destination + (column + i) * destination_stride + row).store(vector)
        for column in loop(tiled_columns, columns):
            gathered = vector_of([source[(row + i) * source_stride + column] for i in range(side)])
            (destination + column * destination_stride + row).store(gathered)
    for row in loop(tiled_rows, rows):
        for column in loop(0, columns):
            destination[column * destination_stride + row] = source[row * source_stride + column]
