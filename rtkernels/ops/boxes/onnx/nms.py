"""`nms_rotated` as standard nodes, or as mmdeploy's node with standard ones around it.

In the standard form each trip of a Loop takes the best boxes that still wait, a block, and compares them with
all that wait. Only pairs whose upright bounds meet get an IoU. An inner Loop settles the block itself.
"""

from __future__ import annotations

import itertools
import math
from typing import TYPE_CHECKING

import numpy as np

from rtkernels.onnx._node import FLOAT_PAIRS, Allocate, CustomNode
from rtkernels.ops.boxes import NMS
from rtkernels.ops.boxes.onnx.iou import bounds_meet, near_overlaps, overlap, read_boxes
from rtkernels.ops.boxes.rules import NmsArgs
from rtkernels.ops.checks import wrong_shape
from rtkernels.ops.sampling.onnx import unpermute
from rtkernels.runtime.arrays import Array, compute_dtype, from_numpy
from rtkernels.runtime.host import NumpyHost

if TYPE_CHECKING:
    from rtkernels.onnx._graph import Value

DOMAIN, OP_TYPE = "mmdeploy", "NMSRotated"
_BLOCK = 256  # boxes at most
_PAIRS = 1 << 19  # of one trip. Should all of them overlap, their geometry takes about 250 MB.
_GONE, _WAITING, _KEPT = 0, 1, 2


def _top(keys: Value, descending: bool = False) -> Value:
    """The indices that sort `keys`."""
    graph = keys.graph
    inputs = keys, graph.vector([keys.size(0)])
    return graph.multi_op("TopK", inputs, [keys.dtype, "int64"], axis=0, largest=int(descending))[1]


def _ranks(keys: Value, descending: bool) -> Value:
    """For each key, how many distinct ones come before it."""
    graph, order = keys.graph, _top(keys, descending)
    ordered, before = keys.take(order), (graph.arange(keys.size(0)) - 1).at_least(0)
    steps = (~ordered.equals(ordered.take(before))).cast("int64")
    return unpermute(graph.op("CumSum", steps, graph.value(0)), order)


def _grouping(labels: Value) -> Value:
    """A stable sort. ONNX promises that of TopK, but OpenVINO's is not, so no two keys may be equal."""
    count = labels.size(0)
    return _top(_ranks(labels, False) * count + labels.graph.arange(count))


def _best_first(scores: Value) -> Value:
    """Stable too. To fit OpenVINO's 32-bit integers, neighbours among over 32,768 scores share a key."""
    count = scores.size(0)
    sharing = count / (2**30 / count.at_least(1)).at_least(1) + 1
    return _top(_ranks(scores, True) * (count / sharing + 1) + scores.graph.arange(count) / sharing)


def _ordered(numbers: Value) -> Value:
    """Finite, so that nothing depends on how a runtime sorts; NaN becomes the largest, as in torch."""
    numbers = numbers.cast(compute_dtype(numbers.dtype))
    limits = np.finfo(numbers.dtype)
    largest = np.nextafter(limits.max, limits.dtype.type(0))
    # Not Min of Max, which the default exporter's optimiser breaks if two calls share their scores.
    finite = numbers.where(numbers > limits.min, limits.min).at_most(largest)
    return finite.where(numbers.equals(numbers), limits.max)


def _exceeds(ious: Value, threshold: float, dtype: str) -> Value:
    """As `rules.cut_for` has it: below float64, both sides are compared as float32."""
    return ious.cast(compute_dtype(dtype)) > threshold


def _settle(beats: Value) -> Value:
    """Which boxes stay, as 1 or 0, where `beats[i, j]` is 1 if box i would suppress the worse box j.

    A box stays if none that stays beats it. Each round makes that final for at least one more box, so the
    rounds end at the greedy answer, however long the chain of suppressions.
    """
    graph, count = beats.graph, beats.size(0)

    def next_round(stay: Value) -> tuple[Value, Value]:
        after = (graph.op("MatMul", stay.unsqueeze(0), beats).squeeze(0) < 0.5).cast("float32")
        return (after - stay).apply("Abs").sum() > 0, after

    return graph.loop_while(count, graph.zeros("float32", count) + 1, next_round)


def _greedy(rows: Value, groups: Value | None, threshold: float, clockwise: bool) -> Value:
    """The places of the boxes that stay. Rows are sorted by group, and best first within each."""
    graph, boxes = rows.graph, read_boxes(rows, clockwise)
    bounds = boxes.bounds()

    def trip(state: Value) -> tuple[Value, Value]:
        waiting = state.equals(_WAITING).nonzero()
        if groups is not None:  # later groups than the block's have nothing to fear from it
            waiting_groups = groups.take(waiting)
            last = waiting_groups.take(waiting.size(0).at_most(_BLOCK) - 1)
            waiting = waiting.take((~(waiting_groups > last)).nonzero())
        width = waiting.size(0)
        height = (_PAIRS / width).at_least(1).at_most(width.at_most(_BLOCK))
        block = waiting.head(height)
        rivals = block.unsqueeze(1) < waiting
        if groups is not None:
            rivals = rivals & groups.take(block).unsqueeze(1).equals(groups.take(waiting))
        if threshold < 0:  # even boxes that lie apart exceed it
            beats = rivals.cast("float32")
        else:
            near = rivals & bounds_meet(*([side.take(at) for side in bounds] for at in (block, waiting)))
            places, ious = near_overlaps(boxes.take(block), boxes.take(waiting), near)
            beats = _exceeds(ious, threshold, rows.dtype).cast("float32").scattered(places, height, width)
        stay = _settle(beats.head(height, height))
        spared = graph.op("MatMul", stay.unsqueeze(0), beats).squeeze(0) < 0.5
        promoted = graph.value(_KEPT, "int32").where(graph.arange(width) < height, _WAITING)
        state = graph.op("ScatterElements", state, waiting, promoted.where(spared, _GONE))
        return state.equals(_WAITING).cast("int32").sum() > 0, state

    count = rows.size(0)
    return graph.loop_while(count, graph.zeros("int32", count) + _WAITING, trip).equals(_KEPT).nonzero()


def _standard_nodes(args: NmsArgs[Value]) -> Value:
    boxes, labels, threshold, clockwise = args.dets, args.labels, args.iou_threshold, args.clockwise
    order = _best_first(args.scores)
    if labels is None:
        return order.take(_greedy(boxes.take(order), None, threshold, clockwise))
    ranks = _grouping(labels.take(order))
    grouped = order.take(ranks)
    kept = ranks.take(_greedy(boxes.take(grouped), labels.take(grouped), threshold, clockwise))
    return order.take(kept.take(_top(kept)))


def _all_pairs(args: NmsArgs[Value]) -> Value:
    """For TensorRT, whose Loop takes no size that depends on data, and whose TopK no more than 3,840."""
    boxes, scores, labels = read_boxes(args.dets, args.clockwise), args.scores, args.labels
    places, by_row = scores.graph.arange(args.dets.size(0)), scores.unsqueeze(1)
    better = (by_row > scores) | (by_row.equals(scores) & (places.unsqueeze(1) < places))
    beats = better & _exceeds(overlap(boxes.unsqueeze(1), boxes.unsqueeze(0)), args.iou_threshold, "float32")
    if labels is not None:
        beats = beats & labels.unsqueeze(1).equals(labels)
    order = unpermute(places, better.cast("int32").sum(axis=0).cast("int64"))
    return order.take((_settle(beats.cast("float32")).take(order) > 0).nonzero())


def _custom_node(args: NmsArgs[Value]) -> Value:
    scores, labels = args.scores, args.labels
    graph, boxes = scores.graph, args.dets.cast(compute_dtype(args.dets.dtype))
    if not args.clockwise:
        boxes = boxes * [1, 1, 1, 1, -1]
    by_class = scores.unsqueeze(0)
    if labels is not None:
        labels = labels.cast("float32" if "float" in labels.dtype else "int64")
        by_class = by_class.where(labels.apply("Unique").unsqueeze(1).equals(labels), -math.inf)
    inputs = boxes.unsqueeze(0), by_class.unsqueeze(0)
    attributes = {"iou_threshold": float(args.iou_threshold), "score_threshold": -math.inf}
    keep = graph.custom_op(DOMAIN, OP_TYPE, inputs, [None, 3], "int64", **attributes).take(2, axis=1)
    if labels is None:
        return keep
    keep = keep.take(_top(keep))  # the node lists one class after another
    return keep.take(_best_first(scores.take(keep)))


def nms_rotated(args: NmsArgs[Value]) -> Value:
    """The indices that stay, best first. It takes a Loop, so the form without one gets the custom node."""
    if (labels := args.labels) is not None:
        labels = _ordered(labels) if "float" in labels.dtype else labels.cast("int64")
    write = {"standard": _standard_nodes, "tensorrt": _all_pairs}.get(args.dets.graph.form, _custom_node)
    return write(args._replace(scores=_ordered(args.scores), labels=labels))


def nms_by_class(boxes: Value, scores: Value, iou_threshold: float, score_threshold: float) -> Value:
    """mmdeploy's node as standard ones: rows of (image, class, box), each class's best first."""
    graph, flat = boxes.graph, scores.cast(compute_dtype(scores.dtype)).ravel()
    classes, count = scores.size(1).at_least(1), scores.size(2).at_least(1)
    chosen = (flat > score_threshold).nonzero()
    chosen = chosen.take(_best_first(flat.take(chosen)))
    chosen = chosen.take(_grouping(chosen / count))
    group = chosen / count
    image, box = group / classes, chosen - group * count
    kept = _greedy(boxes.flatten(2).take(image * count + box), group, iou_threshold, True)
    return graph.stack([image, group - image * classes, box], axis=1).take(kept)


# mmdeploy::NMSRotated: NMS for each image and class, giving rows of (image, class, box).


def _run(
    allocate: Allocate, boxes: Array, scores: Array, iou_threshold: float, score_threshold: float
) -> None:
    if len(boxes.shape) != 3 or boxes.shape[2] != 5:
        raise wrong_shape("boxes", boxes, "[B, N, 5]")
    if len(scores.shape) != 3 or scores.shape[::2] != boxes.shape[:2]:
        raise wrong_shape("scores", scores, f"[B, C, N] with B = {boxes.shape[0]} and N = {boxes.shape[1]}")
    host, all_boxes, all_scores = NumpyHost(), boxes.numpy(), scores.numpy()
    rows = [np.empty((0, 3), np.int64)]
    for image, label in itertools.product(*map(range, scores.shape[:2])):
        ranks = all_scores[image, label].astype(np.float64)
        chosen = np.flatnonzero(ranks > score_threshold)
        candidates = from_numpy(all_boxes[image, chosen]), from_numpy(ranks[chosen])
        keep = chosen[NMS.run(host, NmsArgs(*candidates, iou_threshold, None))[0].numpy()]
        rows.append(np.stack(np.broadcast_arrays(image, label, keep), 1))
    selected = np.concatenate(rows)
    allocate(selected.shape).numpy()[:] = selected


_DTYPE_PAIRS = (*FLOAT_PAIRS, ("float32", "float64"), ("float64", "float32"))

NODE = CustomNode(
    op_type=OP_TYPE,
    domains=(DOMAIN,),
    signatures=tuple((boxes, scores, "int64") for scores, boxes in _DTYPE_PAIRS),
    attributes={"iou_threshold": float, "score_threshold": float},
    run=_run,
    lower=nms_by_class,
    needs_loop=True,
)
