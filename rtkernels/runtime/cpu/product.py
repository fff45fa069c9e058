"""A traced matrix product, for operands that a kernel has just put in its cache."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

from rtkernels.runtime.cpu import rows
from rtkernels.runtime.cpu.memory import Pointer
from rtkernels.runtime.cpu.simd import Variable, constant, fma, loop
from rtkernels.runtime.cpu.vectors import VECTORS


class Matrix(NamedTuple):
    first: Pointer
    row_stride: Any
    column_stride: Any = 1

    def at(self, row: Any, column: Any) -> Pointer:
        return self.first + row * self.row_stride + column * self.column_stride


def _blocks(size: Any, block: int) -> Iterator[tuple[Any, int]]:
    """The start and length of each: a run-time loop over the whole ones, then the rest."""
    whole = size // block * block if isinstance(size, int) else size
    if not isinstance(whole, int) or whole:
        for first in loop(0, whole, block):
            yield first, block
    if isinstance(size, int) and size > whole:
        yield whole, size - whole


def multiply(
    out: Matrix, left: Matrix, right: Matrix, height: Any, depth: Any, width: int, accumulate: bool = True
) -> None:
    """out[height, width] += left[height, depth] @ right[depth, width]. Only `left` may have a column stride.

    Sums for two vectors' worth of columns stay in registers, for as many rows as there is room. Each is taken
    in order of depth, so a result's bits do not depend on how a larger product was cut into rows and columns.
    A `height` known only at run time is rounded up, at most to a multiple of 12.
    """
    real = out.first.dtype
    lanes = rows.vector_lanes(real)
    most_rows = VECTORS.block * 3 // 4  # three quarters of the registers
    for column, columns in _blocks(width, 2 * lanes):
        pieces = rows.pieces(columns, real)
        for row, count in _blocks(height, most_rows):
            sums = [[Variable(constant(0, real, n)) for _, n in pieces] for _ in range(count)]
            for step in loop(0, depth):
                vectors = [(right.at(step, column) + offset).load(n) for offset, n in pieces]
                for i, totals in enumerate(sums):
                    factor = (left.at(row, step) + i * left.row_stride).load()
                    for total, vector in zip(totals, vectors, strict=True):
                        total.value = fma(vector, factor, total.value)
            for i, totals in enumerate(sums):
                for total, (offset, n) in zip(totals, pieces, strict=True):
                    target = out.at(row + i, column) + offset
                    target.store(total.value + target.load(n) if accumulate else total.value)
