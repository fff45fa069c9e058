"""Splits IoU and NMS into tasks for the CPU kernels: of rotated boxes, and for ops/polygons of its shapes."""

from __future__ import annotations

from functools import partial
from typing import Any

from rtkernels.ops.boxes import cpu_kernels as kernels
from rtkernels.ops.boxes import cpu_nms
from rtkernels.ops.boxes.cpu_kernels import BOXES_PER_TASK, RotatedBoxes, Shapes
from rtkernels.ops.boxes.cpu_table import TILE, table_bytes
from rtkernels.ops.boxes.rules import NmsArgs, Pairs, cut_for
from rtkernels.runtime.arrays import Array
from rtkernels.runtime.cpu.threads import tile_for, workers_for
from rtkernels.runtime.cuda.launch import blocks_for
from rtkernels.runtime.host import Host

# Rough costs in multiply-adds, for choosing the number of workers.
_BOX_COST, _PAIR_COST = 100, 8
_TURNS = {True: 1.0, False: -1.0}  # by `clockwise`


def run_per_box(host: Host, kernel: Any, count: int, arguments: tuple[Any, ...]) -> None:
    """Not as a step of `host`: these kernels are given bare addresses, and are never replayed."""
    kernel.start(blocks_for(count, BOXES_PER_TASK), workers_for(count * _BOX_COST, host.threads), *arguments)


def _table(
    host: Host, shapes: type[Shapes], boxes: Array, clockwise: bool, order: int = 0, unbounded: bool = False
) -> Array:
    count = boxes.shape[0]
    table = host.empty((table_bytes(count, shapes.fields),), "uint8")
    arguments = kernels.Tabulation(boxes.address, count, _TURNS[clockwise], table.address, order, unbounded)
    run_per_box(host, kernels.tabulate(shapes, boxes.dtype, bool(order)), count, arguments)
    return table


def aligned(shapes: type[Shapes], host: Host, pairs: Pairs, *arrays: Array) -> None:
    """`arrays`: the ratios; or for the backward pass their gradient, then where the two results go."""
    first, second, count = pairs.first, pairs.second, pairs.first.shape[0]
    inputs = first.address, second.address, count, pairs.over_first, _TURNS[pairs.clockwise]
    kernel = kernels.aligned(shapes, first.dtype, second.dtype, len(arrays) > 1)
    run_per_box(host, kernel, count, kernels.Aligned(*inputs, *[array.address for array in arrays]))


def pairwise(first: type[Shapes], second: type[Shapes], host: Host, pairs: Pairs, ious: Array) -> None:
    rows, columns = ious.shape
    row_table = _table(host, first, pairs.first, pairs.clockwise)
    column_table = _table(host, second, pairs.second, pairs.clockwise)
    workers, tiles = workers_for(rows * columns * _PAIR_COST, host.threads), blocks_for(columns, TILE)
    band = tile_for(rows, tiles, workers)
    arguments = kernels.Pairwise(
        row_table.address, rows, column_table.address, columns, pairs.over_first, band, ious.address
    )
    kernels.pairwise(first, second, ious.dtype).run(host, blocks_for(rows, band) * tiles, workers, arguments)


def iou(host: Host, pairs: Pairs, ious: Array, shapes: type[Shapes] = RotatedBoxes) -> None:
    if len(ious.shape) == 1:
        aligned(shapes, host, pairs, ious)
    else:
        pairwise(shapes, shapes, host, pairs, ious)


iou_backward = partial(aligned, RotatedBoxes)


def nms(host: Host, args: NmsArgs[Array], shapes: type[Shapes] = RotatedBoxes) -> Array:
    ranked, cut = cpu_nms.ranking(args.scores, args.labels), cut_for(args.iou_threshold, args.dets.dtype)
    table = _table(host, shapes, args.dets, args.clockwise, ranked.address, unbounded=cut < 0)
    return cpu_nms.sweep(host, shapes, table, ranked, cut)
