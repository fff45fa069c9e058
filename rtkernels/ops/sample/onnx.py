"""`sample`, `splat` and `correlate` as standard nodes, in every form."""

from __future__ import annotations

import math
from functools import reduce
from operator import mul
from typing import TYPE_CHECKING

from rtkernels.ops.sample.rules import CorrelateArgs, GatherArgs, SplatArgs, Where
from rtkernels.ops.sampling.onnx import in_pieces, pixel_table, weighted_rows, working_dtype

if TYPE_CHECKING:
    from rtkernels.onnx._graph import Value

_STEPS = {"nearest": [0], "linear": [0, 1], "cubic": [-1, 0, 1, 2]}  # from the pixel below a point
_ADDING_OPSET = 16  # the first whose scatter can add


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


def _out_axes(name: str, where: Where[Value], *others: Value) -> int:
    """The length of `*out`, for a call that can be exported."""
    if where.parameters is not None or any(where.order) or "skirt" in where.border:
        raise NotImplementedError(
            f"rtkernels::{name} has no ONNX form for a derivative or a filter of your own"
        )
    if not all(x.example_shape for x in (where.points, *others)):
        raise ValueError(f"rtkernels::{name} cannot be exported here: the ranks of its inputs are unknown")
    return len(where.points.example_shape) - 4


class _Samples:
    """The samples on a map of this `shape`, in `count` rows: one for each group of each output."""

    def __init__(self, where: Where[Value], shape: list[Value], out_axes: int, *arrays: Value) -> None:
        points, weights, origin, batch = where.points, where.weights, where.origin, where.batch
        graph, images, self._sides, self._groups = points.graph, shape[0], shape[-3:0:-1], shape[-2]
        self._method, self._borders = where.method, where.borders_of(axes := len(self._sides))
        self.dtype = dtype = working_dtype(*(x for x in (*arrays, points, weights, origin) if x is not None))
        self.points, self.taps = points.size(out_axes + 2), len(_STEPS[where.method]) ** axes
        self.leading = [*(points.size(axis) for axis in range(out_axes + 1)), self._groups]

        points = points.cast(dtype) if origin is None else points.cast(dtype) + origin.cast(dtype)
        weights = 1 / self.points.at_least(1).cast(dtype) if weights is None else weights.cast(dtype)
        self._image = graph.arange(images)
        if batch is not None:  # like the GPU, a graph can't refuse a bad index: that row is NaN
            sound = (batch.cast("int64") > -1) & (batch.cast("int64") < images)
            self._image = batch.cast("int64").where(sound, -1)
            weights = weights.where(sound.unsqueeze(*range(1, out_axes + 3)), math.nan)
        self._positions = points.expand(*self.leading, self.points, axes).flatten(out_axes + 2)
        self._weights = weights.expand(*self.leading, self.points).flatten(out_axes + 2)
        self.count, self._slots = self._weights.size(0), graph.arange(self.points) * axes
        self._per_image = (self.count / self.leading[0].at_least(1)).at_least(1)
        self._strides = [self._groups]
        for side in self._sides:
            self._strides.append(self._strides[-1] * side)

    def terms(self, outputs: Value) -> tuple[Value, Value]:
        """For these n rows, `[taps * points, n]`: the rows of the pixel table, and their weights."""
        image, strides, axes = self._image.take(outputs / self._per_image), self._strides, len(self._sides)
        rows = (image * strides[-1] + outputs.graph.op("Mod", outputs, self._groups) + 1).cast("int32")
        counts, shares = (image > -1).cast("int32"), self._weights.take(outputs).transpose(1, 0)
        positions = self._positions.take(outputs).transpose(1, 0)
        for axis, border in enumerate(self._borders):
            found = _taps(positions.take(self._slots + axis), self._sides[axis], self._method, border)
            # Each space axis has its taps on a leading axis of its own.
            index, valid, share = (x.unsqueeze(*range(1, axis + 1)) if x and axis else x for x in found)
            rows, counts = rows + index * strides[axis].cast("int32"), counts * valid
            shares = shares * share if share else shares.unsqueeze(0)
        return (rows * counts).flatten(axes + 1), shares.flatten(axes + 1)


def sample(args: GatherArgs[Value]) -> Value:
    out_axes = _out_axes("sample", args.where, args.value)
    return gather(args.value, args.where, len(args.value.example_shape) - 3, out_axes)


def gather(value: Value, where: Where[Value], axes: int, out_axes: int) -> Value:
    """`axes` is the length of `*space`, and `out_axes` that of `*out`."""
    shape = [value.size(axis) for axis in range(axes + 3)]
    samples = _Samples(where, shape, out_axes, value)
    table = pixel_table([value.cast(samples.dtype).flatten(axes + 2)])
    each = samples.points * shape[-1] * samples.taps
    sums = in_pieces(samples.count, each, lambda outputs: weighted_rows(table, *samples.terms(outputs)))
    return sums.reshape(*samples.leading, shape[-1]).cast(value.dtype)


def correlate(args: CorrelateArgs[Value]) -> Value:
    query, value, graph = args.query, args.value, args.value.graph
    out_axes = _out_axes("correlate", args.where, value)
    shape = [value.size(axis) for axis in range(len(value.example_shape))]
    where = args.where._replace(weights=graph.value(1, working_dtype(query, value)))
    samples = _Samples(where, shape, out_axes, query, value)
    table = pixel_table([value.cast(samples.dtype).flatten(len(shape) - 1)])
    queries = query.cast(samples.dtype).flatten(out_axes + 2)

    def compute(outputs: Value) -> Value:
        rows, shares = (x.transpose(1, 0) for x in samples.terms(outputs))
        products = graph.op("MatMul", table.take(rows), queries.take(outputs).unsqueeze(2)).squeeze(2)
        terms = products.where(rows > 0, 0) * shares
        return terms.reshape(outputs.size(0), samples.taps, samples.points).sum(axis=1)

    products = in_pieces(samples.count, samples.points * shape[-1] * samples.taps, compute)
    return products.reshape(*samples.leading, samples.points).cast(query.dtype)


def splat(args: SplatArgs[Value]) -> Value:
    """All terms at once: a Loop would copy the whole map on each trip."""
    values, graph, out_axes = args.values, args.values.graph, _out_axes("splat", args.where)
    if graph.opset < _ADDING_OPSET:
        raise ValueError(f"splat needs ONNX opset {_ADDING_OPSET} or later, got {graph.opset}")
    sizes = [graph.value(n).ravel().take(0) for n in (*(args.batch_size or [values.size(0)]), *args.size)]
    groups, channels = values.size(out_axes + 1), values.size(out_axes + 2)
    samples = _Samples(args.where, [*sizes, groups, channels], out_axes, values)
    rows, shares = samples.terms(graph.arange(samples.count))
    terms = (shares.unsqueeze(2) * values.cast(samples.dtype).flatten(out_axes + 2)).flatten(2)
    places = rows.flatten(2).expand(terms.size(0), channels)
    pixels = reduce(mul, sizes, groups)
    # A file that is converted to float16 keeps its float64, and ONNX Runtime cannot scatter sums of halves.
    wide = samples.dtype if graph.form == "tensorrt" else "float64"
    table = pixel_table([graph.zeros(wide, pixels, channels)])
    sums = graph.op("ScatterElements", table, places, terms.cast(wide), reduction="add")
    # The table's first row took what fell outside.
    return sums.take(graph.arange(pixels) + 1).reshape(*sizes, groups, channels).cast(values.dtype)
