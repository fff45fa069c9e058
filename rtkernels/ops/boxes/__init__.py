"""IoU and NMS of rotated boxes."""

from __future__ import annotations

from functools import partial
from typing import Any

from rtkernels.ops import checks
from rtkernels.ops.boxes import rules
from rtkernels.ops.declaration import Backward, Operator, in_cuda, kernel_pass
from rtkernels.runtime.arrays import FLOATS, Array
from rtkernels.runtime.host import Host


def _iou(host: Host, out: Array, first: Array, second: Array, mode: str, _: bool, clockwise: bool) -> None:
    compare = kernel_pass(host, __name__, "box_iou")
    compare(host, host.dense(first), host.dense(second), mode == "iof", clockwise, out)


def _gradients(backward: Backward, grad_output: Any, *arguments: Any) -> dict[str, Any]:
    first, second, mode, _, clockwise = arguments
    found = backward.call(IOU_BACKWARD, grad_output, first, second, mode, clockwise)
    return {"bboxes1": found[0], "bboxes2": found[1]}


IOU = Operator(
    "box_iou_rotated",
    "Tensor bboxes1, Tensor bboxes2, str mode, bool aligned, bool clockwise",
    rules.check_iou,
    fill=_iou,
    gradients=_gradients,
    differentiable=("bboxes1", "bboxes2"),
    gradient_if={"bboxes1": "aligned", "bboxes2": "aligned"},
    replays=in_cuda,
)


def _infer_gradients(grad_output: Any, first: Any, second: Any, mode: str, _: bool) -> list[Any]:
    checks.expect_gradient_of(rules.check_iou(first, second, mode, True), grad_output)
    return [checks.like(first), checks.like(second)]


def _iou_backward(
    host: Host, grad_output: Array, first: Array, second: Array, mode: str, clockwise: bool
) -> tuple[Array, Array]:
    gradients = host.empty(first.shape, first.dtype), host.empty(second.shape, second.dtype)
    if first.size:
        inputs = host.dense(first), host.dense(second), mode == "iof", clockwise
        backward = kernel_pass(host, __name__, "box_iou_backward")
        backward(host, *inputs, host.dense(grad_output, first.dtype), *gradients)
    return gradients


IOU_BACKWARD = Operator(
    "box_iou_rotated_backward",
    "Tensor grad_output, Tensor bboxes1, Tensor bboxes2, str mode, bool clockwise",
    _infer_gradients,
    returns="(Tensor, Tensor)",
    compute=_iou_backward,
    replays=in_cuda,
    batched=("grad_output", "bboxes1", "bboxes2"),
)


def suppress(
    package: str,
    name: str,
    host: Host,
    boxes: Array,
    scores: Array,
    threshold: float,
    labels: Array | None,
    *settings: Any,
) -> Array:
    """The indices of the boxes that stay, best first, by that package's pass of that name."""
    if not boxes.shape[0]:
        return host.empty((0,), "int64")
    if labels is not None:
        labels = host.dense(labels, "float64" if labels.dtype in FLOATS else "int64")
    cut = rules.cut_for(threshold, boxes.dtype)
    return kernel_pass(host, package, name)(host, host.dense(boxes), scores, labels, cut, *settings)


NMS = Operator(
    "nms_rotated",
    "Tensor dets, Tensor scores, float iou_threshold, Tensor? labels, bool clockwise",
    rules.check_nms,
    compute=partial(suppress, __name__, "nms"),
    gradients=lambda *_: {},
)
