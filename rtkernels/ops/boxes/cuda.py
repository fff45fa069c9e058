"""Launches cuda_src/boxes/box_*.cu and nms_*.cu."""

from __future__ import annotations

from functools import lru_cache
from typing import Any, NamedTuple

from rtkernels.ops.boxes import rules
from rtkernels.ops.boxes.rules import NmsArgs, Pairs
from rtkernels.ops.sampling.cuda import kernel_for
from rtkernels.ops.tuning import launch_table
from rtkernels.runtime.arrays import Array, Shape
from rtkernels.runtime.cuda.launch import CudaKernel, blocks_for
from rtkernels.runtime.host import Host
from rtkernels.runtime.route import Overrides

# NMS settles a chunk of boxes at a time, with a mask of chunk² bits.
LAUNCH = {"box_threads": 128, "nms_chunk": 4096}
_WORD = 64  # boxes in a tile, and bits in a word of the mask
_SWEEP_THREADS = 4 * _WORD
# The sort: scores that one block orders, and runs that one pass merges. Both are powers of two.
_RUN, _FAN = 2048, 8
Constants = tuple[tuple[str, float], ...]


class Plan(NamedTuple):
    kernel: CudaKernel
    threads: int
    chunk_words: int

    def launch(self, host: Host, items: int, *arguments: Any) -> None:
        """One thread for each item."""
        self.kernel.launch(host, blocks_for(items, self.threads), self.threads, *arguments)


@lru_cache(maxsize=256)
def plan(name: str, variant: Overrides, constants: Constants = (), **dtypes: str) -> Plan:
    """`constants` are further macros, and `dtypes` give the kernel's type macros."""
    table = launch_table(variant)
    threads = _SWEEP_THREADS if name == "nms_sweep" else table["box_threads"]
    words = blocks_for(table["nms_chunk"], _WORD)
    macros = {
        **dtypes,
        "THREADS": threads,
        "CHUNK_WORDS": words,
        "QUARTER_TURN": ", ".join(map(repr, rules.QUARTER_TURN)),
        "OWN_ANGLES": rules.OWN_ANGLES,
        "BOUNDS_SLACK": rules.BOUNDS_SLACK,
        **dict(constants),
    }
    return Plan(kernel_for(name, macros, variant), threads, words)


def _compare(host: Host, kind: str, pairs: Pairs, polygon: Constants, sizes: Shape, *arrays: Array) -> None:
    """With the constants of a `polygon`, its kernels take the place of those for boxes, and need no angle."""
    name, turn = (f"polygon_iou_{kind}", ()) if polygon else (f"box_iou_{kind}", (pairs.clockwise,))
    chosen = plan(name, host.variant, polygon, FIRST_T=pairs.first.dtype, SECOND_T=pairs.second.dtype)
    # A thread for each pair; or for each column of a tile of rows.
    blocks = blocks_for(sizes[-1], chosen.threads) * (blocks_for(sizes[0], _WORD) if len(sizes) == 2 else 1)
    inputs = pairs.first, pairs.second, *sizes, pairs.over_first, *turn
    chosen.kernel.launch(host, blocks, chosen.threads, *inputs, *arrays)


def iou(host: Host, pairs: Pairs, ious: Array, polygon: Constants = ()) -> None:
    _compare(host, "aligned" if len(ious.shape) == 1 else "pairwise", pairs, polygon, ious.shape, ious)


def iou_backward(host: Host, pairs: Pairs, *gradients: Array, polygon: Constants = ()) -> None:
    """`gradients`: the incoming one, then where the two results go."""
    _compare(host, "backward", pairs, polygon, pairs.first.shape[:1], *gradients)


def sorting() -> Constants:
    return ("RUN", _RUN), ("FAN", _FAN)


def _sort_runs(host: Host, scores: Array, keys: Array, indices: Array) -> tuple[Array, Array, int]:
    """At most `_FAN` sorted runs, and their length. See nms_order.cuh."""
    count = scores.shape[0]
    run = min(_RUN, max(_WORD, 1 << (count - 1).bit_length()))
    first = plan("nms_runs", host.variant, sorting(), SCORE_T=scores.dtype).kernel
    first.launch(host, blocks_for(count, run), run // 2, host.dense(scores), count, keys, indices)
    while run * _FAN < count:
        merged = host.empty((count,), "int64"), host.empty((count,), "int64")
        plan("nms_merge", host.variant, sorting()).launch(host, count, keys, indices, count, run, *merged)
        (keys, indices), run = merged, run * _FAN
    return keys, indices, run


def nms(host: Host, args: NmsArgs[Array], constants: Constants = (), fields: int = 6) -> Array:
    """Sorts, then takes a chunk at a time, so that the mask of overlaps never outgrows one chunk's.

    `constants` can choose another `Shape` in box_tile.cuh, which is `fields` doubles long.
    """
    boxes, scores, labels = args.dets, args.scores, args.labels
    cut, clockwise = rules.cut_for(args.iou_threshold, boxes.dtype), args.clockwise
    count, label_dtype = boxes.shape[0], "int64" if labels is None else labels.dtype
    sort = plan("nms_sort", host.variant, constants + sorting(), BOX_T=boxes.dtype, LABEL_T=label_dtype)
    compare, suppress = (plan(name, host.variant, constants) for name in ("nms_mask", "nms_suppress"))
    sweep = plan("nms_sweep", host.variant)
    chunk = sweep.chunk_words * _WORD
    chunks = blocks_for(count, chunk)
    ranked = (
        host.empty((count, fields), "float64"),
        host.empty((count, 4), "float32"),
        host.empty((count,), "int64"),
    )
    order, winners, keep = (host.empty((count,), "int64") for _ in range(3))
    suppressed, kept_before = host.empty((count,), "bool"), host.zeros((chunks + 1,), "int64")
    mask = host.empty((min(count, chunk), sweep.chunk_words), "int64")

    *runs, run = _sort_runs(host, scores, winners, keep)  # both are free until the sweep
    sort.launch(host, count, boxes, labels, *runs, count, run, clockwise, cut < 0, *ranked, order, suppressed)
    for index in range(chunks):
        start, stop = index * chunk, min((index + 1) * chunk, count)
        grid = blocks_for(stop - start, compare.threads), blocks_for(stop - start, _WORD)
        compare.kernel.launch(host, grid, compare.threads, *ranked, cut, start, stop, suppressed, mask)
        sweep.launch(host, 1, mask, suppressed, order, start, stop, index, kept_before, winners, keep)
        if stop < count:
            later = stop, count, index, kept_before, winners, suppressed
            suppress.launch(host, count - stop, *ranked, cut, *later)
    return host.shorten(keep, kept_before)
