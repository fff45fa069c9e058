"""`sample` as standard nodes, in every form."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

from rtkernels.ops.sample.rules import GatherArgs, Where
from rtkernels.ops.sampling.onnx import in_pieces, pixel_table, weighted_rows, working_dtype

if TYPE_CHECKING:
    from rtkernels.onnx._graph import Value

_STEPS = {"nearest": [0], "linear": [0, 1], "cubic": [-1, 0, 1, 2]}  # from the pixel below a point


def _shares(fraction: Value, method: str) -> Value:
    if method == "linear":
        return fraction.graph.stack([1 - fraction, fraction])
    near = [(d * 1.25 - 2.25) * d * d + 1 for d in (fraction, 1 - fraction)]
    far = [(((d - 5) * d + 8) * d - 4) * -0.75 for d in (fraction + 1, 2 - fraction)]
    return fraction.graph.stack([far[0], *near, far[1]])


def _taps(position: Value, size: Value, method: str, border: str) -> tuple[Value, Value, Value | None]:
    """The pixels along one axis, `[taps, points, n]`: index, 1 if it counts, and share (None is all)."""
    graph, finite = position.graph, position.is_finite() & (size > 0)
    position, size = position.where(finite, 0), size.at_least(1).cast("int32")
    below = (position + 0.5 if method == "nearest" else position).apply("Floor")
    shares = None if method == "nearest" else _shares(position - below, method)
    steps, period = graph.value(_STEPS[method], "int32").unsqueeze(1, 2), size * 2
    if border in ("wrap", "reflect"):
        index = graph.op("Mod", below, period.cast(below.dtype), fmod=1).cast("int32") + (steps + period * 2)
        index = graph.op("Mod", index, size if border == "wrap" else period)
        index = index if border == "wrap" else index.at_most(period - 1 - index)
    else:
        index = below.clip(-4, (size + 4).cast(below.dtype)).cast("int32") + steps
    inside = index.at_least(0).at_most(size - 1)
    counts = index.equals(inside if border == "zeros" else index) & finite
    return inside, counts.cast("int32"), shares


def sample(args: GatherArgs[Value]) -> Value:
    where, ranks = args.where, (len(args.value.example_shape), len(args.where.points.example_shape))
    if where.parameters is not None or any(where.order) or "skirt" in where.border:
        raise NotImplementedError(
            "rtkernels::sample has no ONNX form for a derivative or a filter of your own"
        )
    if 0 in ranks:
        raise ValueError("rtkernels::sample cannot be exported here: the ranks of its inputs are unknown")
    return gather(args.value, where, ranks[0] - 3, ranks[1] - 4)


def gather(value: Value, where: Where[Value], axes: int, out_axes: int) -> Value:
    """`axes` is the length of `*space`, and `out_axes` that of `*out`."""
    points, weights, origin, batch, method = (
        where.points,
        where.weights,
        where.origin,
        where.batch,
        where.method,
    )
    graph, borders = value.graph, where.borders_of(axes)
    dtype = working_dtype(*(x for x in (value, points, weights, origin) if x is not None))
    images, sides = value.size(0), [value.size(axes - axis) for axis in range(axes)]
    groups, channels, per_output = value.size(axes + 1), value.size(axes + 2), points.size(out_axes + 2)
    leading = [*(points.size(axis) for axis in range(out_axes + 1)), groups]
    table = pixel_table([value.cast(dtype).flatten(axes + 2)])

    points = points.cast(dtype) if origin is None else points.cast(dtype) + origin.cast(dtype)
    weights = 1 / per_output.at_least(1).cast(dtype) if weights is None else weights.cast(dtype)
    image = graph.arange(images)
    if batch is not None:  # like the GPU, a graph can't refuse a bad index: that row is NaN
        sound = (batch.cast("int64") > -1) & (batch.cast("int64") < images)
        image = batch.cast("int64").where(sound, -1)
        weights = weights.where(sound.unsqueeze(*range(1, out_axes + 3)), math.nan)
    # From here on, a row for each output's group.
    points = points.expand(*leading, per_output, axes).flatten(out_axes + 2)
    weights = weights.expand(*leading, per_output).flatten(out_axes + 2)
    count, slots = weights.size(0), graph.arange(per_output) * axes
    per_row, strides = (count / leading[0].at_least(1)).at_least(1), [groups]
    for side in sides:
        strides.append(strides[-1] * side)

    def compute(outputs: Value) -> Value:
        own_image = image.take(outputs / per_row)
        rows = (own_image * strides[-1] + graph.op("Mod", outputs, groups) + 1).cast("int32")
        counts, shares = (own_image > -1).cast("int32"), weights.take(outputs).transpose(1, 0)
        positions = points.take(outputs).transpose(1, 0)
        for axis, border in enumerate(borders):
            found = _taps(positions.take(slots + axis), sides[axis], method, border)
            # Each space axis has its taps on a leading axis of its own.
            index, valid, share = (x.unsqueeze(*range(1, axis + 1)) if x and axis else x for x in found)
            rows, counts = rows + index * strides[axis].cast("int32"), counts * valid
            shares = shares * share if share else shares.unsqueeze(0)
        return weighted_rows(table, (rows * counts).flatten(axes + 1), shares.flatten(axes + 1))

    sums = in_pieces(count, per_output * channels * len(_STEPS[method]) ** axes, compute)
    return sums.reshape(*leading, channels).cast(value.dtype)
