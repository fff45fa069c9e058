"""Rotated RoIAlign as ONNX nodes: standard ones, or the custom one of mmcv and mmdeploy."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any, NamedTuple

from rtkernels.onnx._form import CUSTOM_FORMS
from rtkernels.onnx._node import FLOAT_PAIRS, Allocate, CustomNode
from rtkernels.ops.checks import Description
from rtkernels.ops.roi_align import POOL, rules
from rtkernels.ops.roi_align.rules import PoolArgs, Pooling, level_of
from rtkernels.ops.sampling.onnx import (
    GATHER_BUDGET,
    ceil_div,
    corner_grid,
    in_pieces,
    pixel_table,
    unpermute,
    weighted_rows,
    working_dtype,
)
from rtkernels.runtime.arrays import CPU, Array
from rtkernels.runtime.host import NumpyHost

if TYPE_CHECKING:
    from rtkernels.onnx._graph import Value

OP_TYPE = "MMCVRoIAlignRotated"
_TENSORRT_BLOCK = 4  # samples of every bin in one trip
_BLOCKS_PER_GROUP = 32


class _Axis(NamedTuple):
    """Along one side of a box, sample `i` of a bin lies `start + (first + i) * step` from the centre."""

    start: Value
    first: Value
    step: Value
    samples: Value


class _Bins(NamedTuple):
    """All that sampling needs, as vectors with an entry for each bin."""

    u_start: Value
    u_first: Value
    u_step: Value
    u_count: Value
    v_start: Value
    v_first: Value
    v_step: Value
    samples: Value
    x: Value
    y: Value
    cos: Value
    sin: Value
    map_height: Value
    map_width: Value
    table_row: Value
    weight: Value


def roi_align_rotated(args: PoolArgs[Value]) -> Value:
    features, rois, pooling = args.features, args.rois, args.pooling
    dtype = working_dtype(*features, rois)
    write = _custom_nodes if rois.graph.form in CUSTOM_FORMS else _standard_nodes
    return write([level.cast(dtype) for level in features], rois.cast(dtype), pooling).cast(features[0].dtype)


def _level_of(rois: Value, pooling: Pooling) -> Value:
    width, height = (rois.take(column, axis=1) / 64 for column in (3, 4))  # exact, and the area fits float16
    scaled = pooling._replace(finest_scale=pooling.finest_scale / 64)
    return level_of((width * height).apply("Sqrt"), scaled, lambda holds: holds.cast("int64"))


def _custom_nodes(features: list[Value], rois: Value, pooling: Pooling) -> Value:
    graph = rois.graph

    def node(level: int, boxes: Value) -> Value:
        return graph.custom_op(
            graph.form,
            OP_TYPE,
            [features[level], boxes],
            [None, None, pooling.height, pooling.width],
            output_height=pooling.height,
            output_width=pooling.width,
            spatial_scale=float(pooling.spatial_scales[level]),
            sampling_ratio=pooling.sampling_ratio,
            aligned=int(pooling.aligned),
            clockwise=int(pooling.clockwise),
        )

    if len(features) == 1:
        return node(0, rois)
    level = _level_of(rois, pooling)
    chosen = [level.equals(i).nonzero() for i in range(len(features))]
    pooled = [node(i, rois.take(rows)) for i, rows in enumerate(chosen)]
    return unpermute(graph.concat(pooled), graph.concat(chosen))


def _standard_nodes(features: list[Value], rois: Value, pooling: Pooling) -> Value:
    graph, channels = rois.graph, features[0].size(1)
    table = pixel_table([level.transpose(0, 2, 3, 1).flatten(3) for level in features])
    bins = _bins(features, rois, pooling)
    count = bins.samples.size(0)

    def pick(outputs: Value) -> _Bins:
        return _Bins(*(field.take(outputs) for field in bins))

    if pooling.sampling_ratio > 0:
        samples = graph.value(pooling.sampling_ratio**2)
        numbers = graph.arange(samples)
        means = in_pieces(
            count, channels * samples * 4, lambda rows: _sum_samples(table, pick(rows), numbers)
        )
    elif graph.form == "tensorrt":  # whose TopK is too short to sort the bins
        means = in_pieces(count, channels * 16, lambda rows: _sum_all_samples(table, pick(rows)))
    else:
        # A piece takes as many samples as its largest bin has, so bins of a size go together.
        _, order = graph.multi_op("TopK", [bins.samples, count.unsqueeze(0)], ["int64", "int64"])
        means = in_pieces(count, channels * 16, lambda rows: _sum_all_samples(table, pick(order.take(rows))))
        means = unpermute(means, order)
    return means.reshape(rois.size(0), pooling.height, pooling.width, channels).transpose(0, 3, 1, 2)


def _bins(features: list[Value], rois: Value, pooling: Pooling) -> _Bins:
    graph, dtype, batch = rois.graph, rois.dtype, features[0].size(0)

    # Like the GPU, a graph can't refuse a bad RoI: it pools an empty box, with a weight of NaN.
    columns = [rois.take(column, axis=1).unsqueeze(1, 2) for column in range(6)]
    sound = (columns[0] > -1) & (columns[0] < batch.cast(dtype))
    for column in columns[1:]:
        sound = sound & column.is_finite()
    image, x, y, width, height, angle = (column.where(sound, 0) for column in columns)

    level = _level_of(rois, pooling).unsqueeze(1, 2)
    heights, widths = (graph.vector([feature.size(axis) for feature in features]) for axis in (2, 3))
    areas = heights * widths
    level_rows = (areas * batch).sums_before() + 1
    table_row = level_rows.take(level) + image.cast("int64") * areas.take(level)
    map_height, map_width = heights.take(level), widths.take(level)

    scale = graph.value(list(pooling.spatial_scales), dtype).take(level)
    x, y, width, height = x * scale, y * scale, width * scale, height * scale
    if pooling.aligned:
        x, y = x - 0.5, y - 0.5
    else:
        width, height = width.at_least(1), height.at_least(1)
    angle = 0 - angle if pooling.clockwise else angle
    sin = angle.apply("Sin")
    # Older releases of ONNX Runtime have Sin for float64, but not Cos.
    cos = (math.pi / 2 - angle).apply("Sin") if dtype == "float64" else angle.apply("Cos")

    # The map as the box sees it: the middle and the half extent of its shadow on each of the box's axes.
    half_x, half_y = map_width.cast(dtype) * 0.5, map_height.cast(dtype) * 0.5
    to_x, to_y, reach_x, reach_y = half_x - 0.5 - x, half_y - 0.5 - y, half_x + 2, half_y + 2
    abs_cos, abs_sin = cos.apply("Abs"), sin.apply("Abs")
    u_shadow = to_x * cos - to_y * sin, reach_x * abs_cos + reach_y * abs_sin
    v_shadow = to_x * sin + to_y * cos, reach_x * abs_sin + reach_y * abs_cos
    u, u_grid = _axis(width, pooling.width, 2, pooling.sampling_ratio, *u_shadow)
    v, v_grid = _axis(height, pooling.height, 1, pooling.sampling_ratio, *v_shadow)

    u_count = u.samples.cast("int64")
    readable = (sound & (areas.take(level) > 0)).cast("int64")
    per_box = _Bins(
        *(u.start, u.first, u.step, u_count.at_least(1)),
        *(v.start, v.first, v.step),
        u_count * v.samples.cast("int64") * readable,
        *(x, y, cos, sin),
        *(map_height.cast("int32"), map_width.cast("int32"), table_row.cast("int32")),
        (1 / u_grid / v_grid).where(sound, math.nan),
    )
    shape = graph.vector([rois.size(0), pooling.height, pooling.width])
    return _Bins(*(graph.op("Expand", field, shape).ravel() for field in per_box))


def _axis(
    length: Value, bins: int, axis: int, ratio: int, middle: Value, reach: Value
) -> tuple[_Axis, Value]:
    """The samples along one side that may touch the map, and how many a bin has in all (at least 1)."""
    graph, dtype = length.graph, length.dtype
    size = length / bins
    start = graph.value(list(range(bins)), dtype).unsqueeze(0, 3 - axis) * size - length * 0.5
    if ratio > 0:
        grid = graph.value(ratio, dtype)
        return _Axis(start, graph.value(0.5, dtype), size / grid, grid), grid
    # Leaving out what can't touch the map bounds the work by the map's size, however large the box.
    grid = size.apply("Ceil").at_least(0)
    step = size / grid.at_least(1)
    pitch = step.where(grid > 1, 1)
    first = ((middle - reach - start) / pitch - 1).apply("Floor").at_least(0)
    end = ((middle + reach - start) / pitch + 1).apply("Ceil").at_most(grid)
    count = (end - first).at_most(reach * 4 + 4)
    return _Axis(start, first + 0.5, step, count.where(count > 0, 0)), grid.at_least(1)


def _sum_all_samples(table: Value, bins: _Bins) -> Value:
    """Bins with differing numbers of samples. With Loop, they are summed a block of samples at a time."""
    graph = table.graph
    count, channels = bins.samples.size(0), table.size(1)
    most = graph.concat([bins.samples, graph.value([1])]).at_most(2**31 - 1).cast("int32")
    most = most.apply("ReduceMax", keepdims=0).cast("int64")
    if graph.form == "no-loop":
        return _sum_samples(table, bins, graph.arange(most))
    if graph.form == "tensorrt":  # where no size may depend on the boxes
        length = graph.value(_TENSORRT_BLOCK)
        blocks = ceil_div(most, length)
    else:
        blocks = ceil_div(most, (GATHER_BUDGET / (count * channels * 4).at_least(1)).at_least(4))
        length = ceil_div(most, blocks)
    numbers, nothing = graph.arange(length), graph.zeros(table.dtype, count, channels)

    def group(number: Value) -> Value:
        first = number * _BLOCKS_PER_GROUP
        return graph.loop_sum(
            (blocks - first).at_most(_BLOCKS_PER_GROUP),
            nothing,
            lambda block: _sum_samples(table, bins, numbers + (first + block) * length),
        )

    # In groups, because one running sum in float16 stops growing after about a thousand terms.
    return graph.loop_sum(ceil_div(blocks, _BLOCKS_PER_GROUP), nothing, group)


def _sum_samples(table: Value, bins: _Bins, numbers: Value) -> Value:
    """What the samples with these `numbers` add to the mean of each bin."""
    dtype, numbers = table.dtype, numbers.unsqueeze(1)
    along_v = numbers / bins.u_count
    u = bins.u_start + (bins.u_first + (numbers - along_v * bins.u_count).cast(dtype)) * bins.u_step
    v = bins.v_start + (bins.v_first + along_v.cast(dtype)) * bins.v_step
    column, x_share, x_inside = _neighbours(bins.x + u * bins.cos + v * bins.sin, bins.map_width)
    row, y_share, y_inside = _neighbours(bins.y - u * bins.sin + v * bins.cos, bins.map_height)
    counted = (x_inside & y_inside & (numbers < bins.samples)).cast("int32")
    rows = corner_grid((bins.table_row + row * bins.map_width) * counted, column * counted, "Add")
    return weighted_rows(table, rows, corner_grid(y_share * bins.weight, x_share, "Mul"))


def _neighbours(position: Value, size: Value) -> tuple[Value, Value, Value]:
    """The two pixels around each position along one axis, their shares, and whether the sample counts."""
    graph, end = position.graph, size.cast(position.dtype)
    inside = position.is_finite() & ~((position < -1) | (position > end))
    position = position.where(inside & (position > 0), 0).at_most(end - 1)
    below = position.apply("Floor")
    fraction, pixel = position - below, below.cast("int32")
    index = graph.stack([pixel, pixel + 1]).at_most(size - 1)
    return index, graph.stack([1 - fraction, fraction]), inside


# MMCVRoIAlignRotated, in the domains mmcv and mmdeploy.


def _pooling(output_height: int, output_width: int, spatial_scale: float, **others: Any) -> Pooling:
    return rules.make_pooling((output_height, output_width), [spatial_scale], **others)


def _run(allocate: Allocate, features: Array, rois: Array, **attributes: Any) -> None:
    arguments = PoolArgs([features], rois, _pooling(**attributes))
    POOL.run(NumpyHost(), arguments, out=[allocate(POOL.infer(arguments).shape)])


def _lower(features: Value, rois: Value, **attributes: Any) -> Value:
    pooling = _pooling(**attributes)
    # Only the attributes and dtypes are known here.
    one_pixel, one_box = Description((1, 1, 1, 1), features.dtype, CPU), Description((1, 6), rois.dtype, CPU)
    rules.check([one_pixel], one_box, pooling)
    return roi_align_rotated(PoolArgs([features], rois, pooling))


NODE = CustomNode(
    op_type=OP_TYPE,
    domains=("mmcv", "mmdeploy"),
    signatures=tuple((values, coordinates, values) for values, coordinates in FLOAT_PAIRS),
    attributes={
        "output_height": int,
        "output_width": int,
        "spatial_scale": float,
        "sampling_ratio": int,
        "aligned": int,
        "clockwise": int,
    },
    run=_run,
    lower=_lower,
)
