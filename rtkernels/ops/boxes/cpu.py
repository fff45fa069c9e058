"""Splits rotated IoU and NMS into tasks for the CPU kernels."""

from __future__ import annotations

import ctypes
from typing import Any

import numpy as np

from rtkernels.ops.boxes import cpu_kernels as kernels
from rtkernels.ops.boxes.cpu_kernels import BOXES_PER_TASK, TILE
from rtkernels.runtime.arrays import Array, from_numpy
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
    table = host.empty((kernels.table_places(count) * kernels.TABLE_BYTES_PER_BOX,), "uint8")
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


def _ranking(host: Host, scores: Array) -> Any:
    """Descending, NaN first, and the lower index first among equals."""
    count = scores.shape[0]
    if scores.dtype == "float64":
        return count - 1 - scores.numpy()[::-1].argsort(kind="stable")[::-1]
    # Sorting integers that end in the index is several times quicker than a stable sort.
    keys = np.empty(count, np.int64)
    arguments = kernels.Scores(scores.address, scores.strides[0], count, keys.ctypes.data)
    kernels.sort_keys(scores.dtype).run(host, 1, 1, arguments)
    keys.sort()
    keys &= 0xFFFFFFFF
    return keys


def nms(host: Host, boxes: Array, scores: Array, labels: Array | None, cut: float, clockwise: bool) -> Array:
    count, order = boxes.shape[0], _ranking(host, scores)
    order_at, kept = order.ctypes.data, (ctypes.c_int64 * (1 + count))()
    table = _table(host, boxes, clockwise, order_at, unbounded=cut < 0)
    if labels is not None and labels.dtype != "int64":
        labels = from_numpy(np.unique(labels.numpy(), return_inverse=True)[1].astype(np.int64))
    shared = table.address, count, order_at, labels.address if labels else 0, cut, ctypes.addressof(kept)
    kernel = kernels.suppress()
    # One worker settles a tile in order; then its survivors meet all later tiles at once.
    for top in range(0, count, TILE):
        bottom = min(top + TILE, count)
        kernel.run(host, 1, 1, kernels.Suppression(*shared, top, bottom, top))
        if bottom < count:
            later = kernels.Suppression(*shared, top, bottom, bottom)
            kernel.run(host, blocks_for(count - bottom, TILE), host.threads, later)
    keep = host.empty((kept[0],), "int64")
    ctypes.memmove(keep.address, ctypes.byref(kept, 8), 8 * kept[0])
    return keep
