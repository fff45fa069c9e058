"""Rotated IoU and NMS as `mmcv._ext` has them. Angles are clockwise."""

from typing import Any

from rtkernels.ext._routing import exchange, routed
from rtkernels.ops import boxes
from rtkernels.ops.boxes import rules


@routed
def box_iou_rotated(boxes1: Any, boxes2: Any, ious: Any, mode_flag: int, aligned: bool) -> None:
    """Overwrites `ious` with `rtkernels.box_iou_rotated`: IoU for `mode_flag` 0, IoF for 1.

    `ious` is flat, [N * M], or else [N, M]; if `aligned`, [N].
    """
    mode = rules.mode_of_flag(mode_flag)
    arrays = exchange(boxes1=boxes1, boxes2=boxes2, ious=ious)
    arrays.write(["ious"], boxes.IOU, boxes.IouArgs(arrays["boxes1"], arrays["boxes2"], mode, bool(aligned)))


@routed
def nms_rotated(
    dets: Any, scores: Any, order: Any, dets_sorted: Any, labels: Any, iou_threshold: float, multi_label: bool
) -> Any:
    """The int64 indices that `rtkernels.nms_rotated` keeps.

    With `multi_label`, boxes suppress only those with the same entry in `labels`, and `dets` may have the
    sixth column that mmcv appends. `order` and `dets_sorted` are not read: the caller's sort may be unstable.
    """
    threshold = rules.make_threshold(iou_threshold)
    arrays = exchange(dets=dets, scores=scores, **({"labels": labels} if multi_label else {}))
    given, classes = arrays["dets"], arrays["labels"] if multi_label else None
    if multi_label and given.shape[1:] == (6,):
        given = arrays.first_columns("dets", 5)
    return arrays.compute(boxes.NMS, boxes.NmsArgs(given, arrays["scores"], threshold, classes))
