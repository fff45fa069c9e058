"""IoU and NMS for a user's function. Only rotated boxes have a `clockwise` to pass on."""

from __future__ import annotations

from functools import partial

import numpy as np

from rtkernels.ops.boxes.rules import NmsArgs, Pairs
from rtkernels.ops.plain_forms import Function, PlainForm, fill, read
from rtkernels.runtime.arrays import Array, compute_dtype
from rtkernels.runtime.host import Host


def _iou(turns: bool, function: Function, host: Host, pairs: Pairs, out: Array) -> None:
    real, clockwise = compute_dtype(pairs.first.dtype, pairs.second.dtype), [pairs.clockwise] * turns
    shapes = read(host, pairs.first, real), read(host, pairs.second, real)
    fill(host, out, real, lambda result: function(*shapes, pairs.over_first, *clockwise, result))


def _nms(turns: bool, function: Function, host: Host, args: NmsArgs[Array]) -> Array:
    real, count = compute_dtype(args.dets.dtype, args.scores.dtype), args.dets.shape[0]
    inputs = read(host, args.dets, real), read(host, args.scores, real), args.iou_threshold
    labels = (
        np.unique(args.labels.numpy(), return_inverse=True)[1] if args.labels else np.zeros(count, np.int64)
    )
    keep = np.asarray(function(*inputs, labels, *[args.clockwise] * turns))
    if keep.ndim != 1 or (
        keep.size and not (keep.dtype.kind in "iu" and 0 <= keep.min() <= keep.max() < count)
    ):
        raise ValueError(
            f"forward returned {keep!r}; expected the indices of the kept ones among {count} boxes"
        )
    result = host.empty(keep.shape, "int64")
    result.numpy()[:] = keep
    return result


IOU = {"forward": PlainForm("iou", partial(_iou, True), "bboxes1, bboxes2, iof, clockwise, out")}
NMS = {"forward": PlainForm("nms", partial(_nms, True), "dets, scores, iou_threshold, labels, clockwise")}
IOU_WITHOUT_ANGLES = {"forward": PlainForm("iou", partial(_iou, False), "bboxes1, bboxes2, iof, out")}
NMS_WITHOUT_ANGLES = {
    "forward": PlainForm("nms", partial(_nms, False), "dets, scores, iou_threshold, labels")
}
