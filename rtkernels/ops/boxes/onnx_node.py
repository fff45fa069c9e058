"""mmdeploy::NMSRotated: NMS for each image and class, giving rows of (image, class, box)."""

from __future__ import annotations

import itertools

import numpy as np

from rtkernels.onnx._node import FLOAT_PAIRS, Allocate, CustomNode
from rtkernels.ops import boxes as box_ops
from rtkernels.ops.boxes.onnx_form import nms
from rtkernels.ops.checks import wrong_shape
from rtkernels.runtime.arrays import Array, from_numpy
from rtkernels.runtime.host import NumpyHost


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
        keep = chosen[box_ops.NMS.run(host, box_ops.NmsArgs(*candidates, iou_threshold, None))[0].numpy()]
        rows.append(np.stack(np.broadcast_arrays(image, label, keep), 1))
    selected = np.concatenate(rows)
    allocate(selected.shape).numpy()[:] = selected


_DTYPE_PAIRS = (*FLOAT_PAIRS, ("float32", "float64"), ("float64", "float32"))

NODE = CustomNode(
    op_type=nms.OP_TYPE,
    domains=(nms.DOMAIN,),
    signatures=tuple((boxes, scores, "int64") for scores, boxes in _DTYPE_PAIRS),
    attributes={"iou_threshold": float, "score_threshold": float},
    run=_run,
    lower=nms.nms_by_class,
    needs_loop=True,
)
