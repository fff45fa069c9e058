"""Deformable attention as ONNX nodes: standard ones, mmdeploy's custom one, or TensorRT's plug-in."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from rtkernels.onnx._form import CUSTOM_FORMS
from rtkernels.onnx._node import FLOAT_PAIRS, Allocate, CustomNode
from rtkernels.ops.attention import PLAIN
from rtkernels.ops.attention.rules import FusedArgs, PlainArgs
from rtkernels.ops.sampling.onnx import corner_grid, in_pieces, pixel_table, weighted_rows, working_dtype
from rtkernels.runtime.arrays import Array
from rtkernels.runtime.host import NumpyHost

if TYPE_CHECKING:
    from rtkernels.onnx._graph import Value

OP_TYPE = "MMCVMultiScaleDeformableAttention"
TENSORRT_DOMAIN, TENSORRT_OP_TYPE = "trt.plugins", "MultiscaleDeformableAttnPlugin_TRT"
_OUTSIDE = -2  # as a pixel coordinate or as a location, neither neighbour is on the level


def _level_shapes(args: PlainArgs[Value] | FusedArgs[Value]) -> Value:
    if args.spatial_shapes is not None:
        return args.spatial_shapes
    graph = args.value.graph
    flat = graph.concat([graph.value(size).cast("int64").ravel() for size in args.level_sizes])
    return graph.op("Reshape", flat, graph.value([-1, 2]))


def ms_deform_attn(args: PlainArgs[Value], starts: Value | None = None) -> Value:
    """Levels follow one another unless `starts` says where each begins."""
    value, locations, weights = args.value, args.sampling_locations, args.attention_weights
    graph, dtype = value.graph, working_dtype(value, locations, weights)
    shapes = _level_shapes(args).cast("int64")
    areas = shapes.take(0, axis=1) * shapes.take(1, axis=1)
    if starts is None:
        starts = areas.sums_before()
        misfit = ~areas.sum().equals(value.size(1))
    else:
        starts = starts.cast("int64")
        misfit = (starts < 0) | (starts + areas > value.size(1))
    starts = starts + graph.zero_unless(misfit, "spatial_shapes_do_not_fit_value")

    operands = value.cast(dtype), shapes, starts, locations.cast(dtype), weights.cast(dtype)
    if graph.form in (*CUSTOM_FORMS, "tensorrt") and args.method == "bilinear":
        return _custom_node(*operands, args.points_per_level).cast(value.dtype)
    if _suits_grid_sample(locations, args.method) and dtype == "float32":
        return _grid_sample(*operands).cast(value.dtype)
    return _standard_nodes(*operands, args.points_per_level, args.method).cast(value.dtype)


def ms_deform_attn_fused(args: FusedArgs[Value]) -> Value:
    reference, offsets, logits = args.reference_points, args.sampling_offsets, args.attention_logits
    graph, dtype = offsets.graph, working_dtype(args.value, reference, offsets, logits)
    shapes, offsets_shape = _level_shapes(args), offsets.example_shape
    reference, offsets = reference.cast(dtype).unsqueeze(2, 4), offsets.cast(dtype)
    # Points or boxes is settled in the graph, because a traced model doesn't always know its last size.
    box_sides = reference.take(graph.value([-2, -1]) + reference.size(5), axis=5)
    per_box = box_sides * 0.5 / offsets.size(4).cast(dtype)
    per_pixel = 1 / shapes.cast(dtype).take([1, 0], axis=1).unsqueeze(1)
    locations = reference.take([0, 1], axis=5) + offsets * per_box.where(reference.size(5) > 2, per_pixel)
    weights = logits.cast(dtype).apply("Softmax", axis=3).reshape(*(offsets.size(i) for i in range(5)))
    locations = replace(locations, example_shape=offsets_shape)
    return ms_deform_attn(PlainArgs(args.value, shapes, (), locations, weights))


def _custom_node(
    value: Value, shapes: Value, starts: Value, locations: Value, weights: Value, counts: Sequence[int]
) -> Value:
    graph = value.graph
    if counts:
        # The node wants as many points on every level: fill up with weightless ones that lie outside.
        slots = [
            [sum(counts[:level]) + min(i, count - 1) for i in range(max(counts))]
            for level, count in enumerate(counts)
        ]
        used = graph.value([[i < count for i in range(max(counts))] for count in counts], "bool")
        locations = locations.take(slots, axis=3).where(used.unsqueeze(2), _OUTSIDE)
        weights = weights.take(slots, axis=3).where(used, 0)
    if graph.form == "tensorrt":
        inputs = [value, shapes.cast("int32"), starts.cast("int32"), locations, weights]
        plugin = {"plugin_version": "2", "plugin_namespace": ""}
        heads = graph.custom_op(TENSORRT_DOMAIN, TENSORRT_OP_TYPE, inputs, [None] * 4, **plugin)
        return heads.reshape(value.size(0), locations.size(1), value.size(2) * value.size(3))
    inputs = [value, shapes, starts, locations, weights]
    return graph.custom_op("mmdeploy", OP_TYPE, inputs, [None] * 3, im2col_step=64)


def _suits_grid_sample(locations: Value, method: str) -> bool:
    """One level and a few points, as in RF-DETR: there the gathers' cost per output outweighs the reads."""
    graph, shape = locations.graph, locations.example_shape
    few = len(shape) == 6 and shape[3] == 1 and shape[4] in (1, 2, 3, 4)
    return few and method == "bilinear" and graph.opset >= 16


def _grid_sample(value: Value, shapes: Value, starts: Value, locations: Value, weights: Value) -> Value:
    graph, (batch, heads, channels) = value.graph, (value.size(axis) for axis in (0, 2, 3))
    queries, points, planes = locations.size(1), locations.size(4), batch * heads
    sides = shapes.take(0) + starts.take(0)  # the start is 0, and stops the run if the level does not fit
    maps = value.reshape(batch, value.size(1), heads * channels).transpose(0, 2, 1)
    maps = maps.reshape(planes, channels, sides.take(0), sides.take(1))
    # Queries last, so that the sum over points runs along whole rows.
    grid = locations.transpose(0, 2, 3, 4, 1, 5).reshape(planes, points, queries, 2)
    # After the reshape: ONNX Runtime's arithmetic is ten times slower with the level's axis of 1 inside.
    grid = grid.where(grid.apply("Abs") < -_OUTSIDE, _OUTSIDE) * 2 - 1
    shares = weights.transpose(0, 2, 3, 4, 1).reshape(planes, 1, points, queries)
    sums = (graph.op("GridSample", maps, grid) * shares).sum(axis=2)
    return sums.reshape(batch, heads * channels, queries).transpose(0, 2, 1)


def _standard_nodes(
    value: Value,
    shapes: Value,
    starts: Value,
    locations: Value,
    weights: Value,
    counts: Sequence[int],
    method: str,
) -> Value:
    graph, dtype = value.graph, value.dtype
    pixels, heads, channels = (value.size(axis) for axis in (1, 2, 3))
    batch, queries = locations.size(0), locations.size(1)
    table = pixel_table([value.flatten(3)])
    locations, weights = locations.flatten(3), weights.flatten(3)  # a row for each (image, query, head)
    points = weights.size(1)

    if counts:
        level = graph.value([level for level, count in enumerate(counts) for _ in range(count)])
    else:
        level = graph.arange(points) / (points / shapes.size(0))
    level = level.unsqueeze(1)
    height, width = (shapes.take(axis, axis=1).take(level) for axis in (0, 1))
    level_row = (starts.take(level) * heads + 1).cast("int32")
    y_stride = (width * heads).cast("int32")
    height, width = height.cast(dtype), width.cast(dtype)
    outputs_per_image = (queries * heads).at_least(1)
    x_slots = graph.arange(points) * 2
    y_slots = x_slots + 1

    def compute(outputs: Value) -> Value:
        image, head = outputs / outputs_per_image, graph.op("Mod", outputs, heads)
        origin = level_row + (image * (pixels * heads) + head).cast("int32")
        x_stride = heads.cast("int32")
        xy, weight = locations.take(outputs).transpose(1, 0), weights.take(outputs).transpose(1, 0)
        x, y = xy.take(x_slots), xy.take(y_slots)
        if method == "discrete":
            (column, x_valid), (row, y_valid) = _nearest(x, width), _nearest(y, height)
            rows = (origin + row * y_stride + column * x_stride) * (x_valid * y_valid)
            return weighted_rows(table, rows, weight)
        (column, x_valid, x_share), (row, y_valid, y_share) = _neighbours(x, width), _neighbours(y, height)
        rows = corner_grid(origin + row * y_stride, column * x_stride, "Add")
        rows = rows * corner_grid(y_valid, x_valid, "Mul")
        return weighted_rows(table, rows, corner_grid(y_share * weight, x_share, "Mul"))

    sums = in_pieces(weights.size(0), points * channels * 4, compute)
    return sums.reshape(batch, queries, heads * channels)


def _neighbours(location: Value, size: Value) -> tuple[Value, Value, Value]:
    """The two pixels around each location along one axis: index, 1 if it is on the level, and share."""
    graph = location.graph
    position = location * size - 0.5
    position = position.where((position > _OUTSIDE) & (position < size), _OUTSIDE)
    below = position.apply("Floor")
    fraction, index = position - below, graph.stack([below, below + 1])
    valid = (index > -1) & (index < size)
    return index.cast("int32"), valid.cast("int32"), graph.stack([1 - fraction, fraction])


def _nearest(location: Value, size: Value) -> tuple[Value, Value]:
    """The pixel that `method="discrete"` reads along one axis, and 1 if there is one."""
    valid = location.is_finite() & (size > 0)
    pixel = (location.where(valid, 0).clip(0, 1) * size + 0.5).cast("int32")
    return pixel.at_most((size.cast("int32") - 1).at_least(0)), valid.cast("int32")


# mmdeploy::MMCVMultiScaleDeformableAttention, and TensorRT's plug-in, which keeps the heads apart.


def _run(
    allocate: Allocate, value: Array, shapes: Array, starts: Array, locations: Array, weights: Array
) -> None:
    arguments = PlainArgs(value, shapes, (), locations, weights)
    output = allocate(PLAIN.infer(arguments).shape)
    PLAIN.run(NumpyHost(), arguments, out=[output], starts=starts)


def _lower(value: Value, shapes: Value, starts: Value, locations: Value, weights: Value) -> Value:
    return ms_deform_attn(PlainArgs(value, shapes, (), locations, weights), starts)


NODE = CustomNode(
    op_type=OP_TYPE,
    domains=("mmdeploy",),
    signatures=tuple(
        (values, sizes, sizes, coordinates, coordinates, values)
        for values, coordinates in FLOAT_PAIRS
        for sizes in ("int64", "int32")
    ),
    attributes={},  # im2col_step changes no result
    run=_run,
    lower=_lower,
)


def _run_by_head(allocate: Allocate, value: Array, *others: Array) -> None:
    _run(lambda shape: allocate((*shape[:2], *value.shape[2:])).view(shape), value, *others)


def _lower_by_head(value: Value, *others: Value) -> Value:
    merged = _lower(value, *others)
    return merged.reshape(merged.size(0), merged.size(1), value.size(2), value.size(3))


TENSORRT_NODE = CustomNode(
    op_type=TENSORRT_OP_TYPE,
    domains=(TENSORRT_DOMAIN,),
    signatures=tuple((real, "int32", "int32", real, real, real) for real in ("float32", "float16")),
    attributes={},
    run=_run_by_head,
    lower=_lower_by_head,
)
