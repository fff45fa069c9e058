"""Splits IoU and NMS into tasks for the CPU kernels: of rotated boxes, and for ops/polygons of its shapes."""

from __future__ import annotations

from typing import Any

from rtkernels.ops.boxes import cpu_kernels as kernels
from rtkernels.ops.boxes import cpu_nms
from rtkernels.ops.boxes.cpu_kernels import BOXES_PER_TASK, RotatedBoxes, Shapes
from rtkernels.ops.boxes.cpu_table import TILE, table_bytes
from rtkernels.runtime.arrays import Array
from rtkernels.runtime.cpu.threads import tile_for, workers_for
from rtkernels.runtime.host import Host
from rtkernels.runtime.launch import blocks_for

# Rough costs in multiply-adds, for choosing the number of workers.
_BOX_COST, _PAIR_COST = 100, 8


def _turn(clockwise: bool) -> float:
    return 1.0 if clockwise else -1.0


def run_per_box(host: Host, kernel: Any, count: int, arguments: tuple[Any, ...]) -> None:
    kernel.run(
        host, blocks_for(count, BOXES_PER_TASK), workers_for(count * _BOX_COST, host.threads), arguments
    )


def _table(
    host: Host, shapes: type[Shapes], boxes: Array, clockwise: bool, order: int = 0, unbounded: bool = False
) -> Array:
    count = boxes.shape[0]
    table = host.empty((table_bytes(count, shapes.fields),), "uint8")
    arguments = kernels.Tabulation(boxes.address, count, _turn(clockwise), table.address, order, unbounded)
    run_per_box(host, kernels.tabulate(shapes, boxes.dtype, bool(order)), count, arguments)
    return table


def aligned(
    shapes: type[Shapes],
    host: Host,
    first: Array,
    second: Array,
    over_first: bool,
    clockwise: bool,
    *arrays: Array,
) -> None:
    """`arrays`: the ratios; or for the backward pass their gradient, then where the two results go."""
    count, addresses = first.shape[0], [array.address for array in arrays]
    arguments = kernels.Aligned(
        first.address, second.address, count, over_first, _turn(clockwise), *addresses
    )
    run_per_box(host, kernels.aligned(shapes, first.dtype, second.dtype, len(arrays) > 1), count, arguments)


def pairwise(
    shapes: tuple[type[Shapes], type[Shapes]],
    host: Host,
    first: Array,
    second: Array,
    over_first: bool,
    clockwise: bool,
    ious: Array,
) -> None:
    rows, columns = ious.shape
    row_table, column_table = (
        _table(host, shapes[0], first, clockwise),
        _table(host, shapes[1], second, clockwise),
    )
    workers, tiles = workers_for(rows * columns * _PAIR_COST, host.threads), blocks_for(columns, TILE)
    band = tile_for(rows, tiles, workers)
    arguments = kernels.Pairwise(
        row_table.address, rows, column_table.address, columns, over_first, band, ious.address
    )
    kernels.pairwise(*shapes, ious.dtype).run(host, blocks_for(rows, band) * tiles, workers, arguments)


def box_iou(host: Host, first: Array, second: Array, over_first: bool, clockwise: bool, ious: Array) -> None:
    if len(ious.shape) == 1:
        aligned(RotatedBoxes, host, first, second, over_first, clockwise, ious)
    else:
        pairwise((RotatedBoxes, RotatedBoxes), host, first, second, over_first, clockwise, ious)


def box_iou_backward(
    host: Host, first: Array, second: Array, over_first: bool, clockwise: bool, *gradients: Array
) -> None:
    aligned(RotatedBoxes, host, first, second, over_first, clockwise, *gradients)


def nms(
    host: Host,
    boxes: Array,
    scores: Array,
    labels: Array | None,
    cut: float,
    clockwise: bool,
    shapes: type[Shapes] = RotatedBoxes,
) -> Array:
    order = cpu_nms.ranking(host, scores)
    table = _table(host, shapes, boxes, clockwise, order.ctypes.data, unbounded=cut < 0)
    return cpu_nms.sweep(host, shapes, table, order, labels, cut)
