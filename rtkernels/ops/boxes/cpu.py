"""Splits rotated IoU and NMS into tasks for the CPU kernels."""

from __future__ import annotations

from typing import Any

from rtkernels.ops.boxes import cpu_kernels as kernels
from rtkernels.ops.boxes import cpu_nms
from rtkernels.ops.boxes.cpu_kernels import BOXES_PER_TASK, RotatedBoxes
from rtkernels.ops.boxes.cpu_table import TILE, table_bytes
from rtkernels.runtime.arrays import Array
from rtkernels.runtime.cpu.threads import tile_for, workers_for
from rtkernels.runtime.host import Host
from rtkernels.runtime.launch import blocks_for

# Rough costs in multiply-adds, for choosing the number of workers.
_BOX_COST, _PAIR_COST = 100, 8


def _turn(clockwise: bool) -> float:
    return 1.0 if clockwise else -1.0


def _run_per_box(host: Host, kernel: Any, count: int, arguments: tuple[Any, ...]) -> None:
    kernel.run(
        host, blocks_for(count, BOXES_PER_TASK), workers_for(count * _BOX_COST, host.threads), arguments
    )


def _table(host: Host, boxes: Array, clockwise: bool, order: int = 0, unbounded: bool = False) -> Array:
    count = boxes.shape[0]
    table = host.empty((table_bytes(count, RotatedBoxes.fields),), "uint8")
    arguments = kernels.Tabulation(boxes.address, count, _turn(clockwise), table.address, order, unbounded)
    _run_per_box(host, kernels.tabulate(boxes.dtype, bool(order)), count, arguments)
    return table


def _aligned(
    host: Host, first: Array, second: Array, over_first: bool, clockwise: bool, ious: Array, *gradients: Array
) -> None:
    """With `gradients`, the backward pass, and `ious` is the incoming gradient."""
    count, addresses = first.shape[0], [array.address for array in (ious, *gradients)]
    arguments = kernels.Aligned(
        first.address, second.address, count, over_first, _turn(clockwise), *addresses
    )
    _run_per_box(host, kernels.aligned(first.dtype, second.dtype, bool(gradients)), count, arguments)


def _pairwise(
    host: Host, first: Array, second: Array, over_first: bool, clockwise: bool, ious: Array
) -> None:
    rows, columns = ious.shape
    row_table, column_table = _table(host, first, clockwise), _table(host, second, clockwise)
    workers, tiles = workers_for(rows * columns * _PAIR_COST, host.threads), blocks_for(columns, TILE)
    band = tile_for(rows, tiles, workers)
    arguments = kernels.Pairwise(
        row_table.address, rows, column_table.address, columns, over_first, band, ious.address
    )
    kernels.pairwise(ious.dtype).run(host, blocks_for(rows, band) * tiles, workers, arguments)


def box_iou(host: Host, first: Array, second: Array, over_first: bool, clockwise: bool, ious: Array) -> None:
    (_aligned if len(ious.shape) == 1 else _pairwise)(host, first, second, over_first, clockwise, ious)


box_iou_backward = _aligned


def nms(host: Host, boxes: Array, scores: Array, labels: Array | None, cut: float, clockwise: bool) -> Array:
    order = cpu_nms.ranking(host, scores)
    table = _table(host, boxes, clockwise, order.ctypes.data, unbounded=cut < 0)
    return cpu_nms.sweep(host, RotatedBoxes, table, order, labels, cut)
