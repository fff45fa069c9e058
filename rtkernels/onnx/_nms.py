"""`nms_rotated` in an exported model: mmdeploy's node, with standard nodes around it."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

import numpy as np

from rtkernels.runtime.arrays import compute_dtype

if TYPE_CHECKING:
    from rtkernels.onnx._graph import Value

DOMAIN, OP_TYPE = "mmdeploy", "NMSRotated"


def _sorting(keys: Value, descending: bool) -> Value:
    """The indices that sort `keys`. TopK is stable."""
    graph = keys.graph
    inputs = keys, graph.vector([keys.size(0)])
    return graph.multi_op("TopK", inputs, [keys.dtype, "int64"], axis=0, largest=int(descending))[1]


def nms(boxes: Value, scores: Value, threshold: float, labels: Value | None, clockwise: bool) -> Value:
    """The indices that stay, best first. ONNX has no standard form of this, so every form gets the node."""
    graph = boxes.graph
    boxes, scores = boxes.cast(compute_dtype(boxes.dtype)), scores.cast(compute_dtype(scores.dtype))
    if not clockwise:
        boxes = boxes * [1, 1, 1, 1, -1]
    # The node drops scores of NaN and -inf, which `nms_rotated` ranks first and last.
    scores = scores.where(scores.equals(scores), math.inf).at_least(np.finfo(scores.dtype).min)
    by_class = scores.unsqueeze(0)
    if labels is not None:
        labels = labels.cast("float32" if "float" in labels.dtype else "int64")
        by_class = by_class.where(labels.apply("Unique").unsqueeze(1).equals(labels), -math.inf)
    inputs = boxes.unsqueeze(0), by_class.unsqueeze(0)
    attributes = {"iou_threshold": float(threshold), "score_threshold": -math.inf}
    keep = graph.custom_op(DOMAIN, OP_TYPE, inputs, [None, 3], "int64", **attributes).take(2, axis=1)
    if labels is None:
        return keep
    keep = keep.take(_sorting(keep, descending=False))  # the node lists one class after another
    return keep.take(_sorting(scores.take(keep), descending=True))
