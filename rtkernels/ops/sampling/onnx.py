"""What the standard forms of the samplers share: weighted sums of rows gathered from a table.

The table holds one pixel a row, after a row of zeros. A sample outside the map reads that row, because
multiplying a real pixel by zero would let its NaN through. Sample geometry is laid out `[samples, outputs]`,
so that broadcasts run along the long axis.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from rtkernels.runtime.arrays import FLOATS, compute_dtype

if TYPE_CHECKING:
    from rtkernels.onnx._graph import Value

# Elements that one trip of a Loop gathers: enough to hide the cost of its nodes, few enough to stay in cache.
GATHER_BUDGET = 1 << 20
# Without Loop the outputs are cut into this many pieces, each with its own copy of the nodes.
_UNROLLED_PIECES = 8
_MOST_PIXELS = 2**31 - 2  # rows are numbered in 32 bits


def working_dtype(*values: Value) -> str:
    """The dtype of coordinates and sums."""
    for value in values:
        if value.dtype not in FLOATS:
            raise TypeError(
                f"input {value.name!r} has dtype {value.dtype}; expected one of {', '.join(FLOATS)}"
            )
    return compute_dtype(*(value.dtype for value in values))


def ceil_div(count: Value, step: Value | int) -> Value:
    return (count + step - 1) / step


def pixel_table(pixels: Sequence[Value]) -> Value:
    """Matrices `[pixels, channels]` one after another, from row 1 on."""
    first, graph = pixels[0], pixels[0].graph
    too_many = graph.vector([matrix.size(0) for matrix in pixels]).sum() > _MOST_PIXELS
    one = graph.zero_unless(too_many, "too_many_pixels_for_32_bit_indices") + 1
    return graph.concat([graph.zeros(first.dtype, one, first.size(1)), *pixels])


def weighted_rows(table: Value, rows: Value, weights: Value) -> Value:
    """`[n, channels]` from `rows` and `weights`, both `[terms, n]`."""
    gathered = table.take(rows.transpose(1, 0))
    return table.graph.op("MatMul", weights.transpose(1, 0).unsqueeze(1), gathered).squeeze(1)


def corner_grid(along_y: Value, along_x: Value, combine: str) -> Value:
    """`[4 * samples, n]` from the two neighbours along each axis, both `[2, samples, n]`."""
    return along_y.graph.op(combine, along_y.unsqueeze(1), along_x.unsqueeze(0)).flatten(3)


def in_pieces(count: Value, elements_each: Value, compute: Callable[[Value], Value]) -> Value:
    """`compute(arange(count))`, a matrix with a row for each index, a piece at a time to bound memory."""
    graph = count.graph
    unrolled = graph.form in ("no-loop", "tensorrt")  # the latter's Loop stacks no results of varying count
    if unrolled:
        pieces = graph.value(_UNROLLED_PIECES)
    else:
        pieces = ceil_div(count, (GATHER_BUDGET / elements_each.at_least(1)).at_least(1)).at_least(1)
    length = ceil_div(count, pieces)
    offsets, last = graph.arange(length), count - 1

    def piece(number: Value | int) -> Value:
        # Pieces are equally long: the final ones repeat the last index.
        return compute((offsets + length * number).at_most(last))

    if unrolled:
        padded = graph.concat([piece(number) for number in range(_UNROLLED_PIECES)])
    else:
        padded = graph.loop_stack(pieces, piece).flatten(2)
    # Both axes, because onnxscript 0.5's optimiser crashes on a slice of one when the rank is unknown.
    return padded.head(count, padded.size(1))


def unpermute(rows: Value, order: Value) -> Value:
    """`rows`, whose row `i` belongs at `order[i]`, put in place."""
    graph, count = rows.graph, order.size(0)
    # Into zeros, not into `order` itself, which OpenVINO would overwrite as it reads it.
    return rows.take(graph.op("ScatterElements", graph.zeros("int64", count), order, graph.arange(count)))
