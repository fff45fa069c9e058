"""IoU and NMS of quadrilaterals, and what RepPoints detectors measure on sets of nine points."""

from __future__ import annotations

from functools import partial
from typing import Any

from rtkernels.ops import boxes, checks
from rtkernels.ops.declaration import Backward, Operator, in_cuda, kernel_pass
from rtkernels.ops.polygons import rules
from rtkernels.runtime.arrays import Array
from rtkernels.runtime.host import Host


def _iou(host: Host, out: Array, first: Array, second: Array, mode: str, _: bool) -> None:
    kernel_pass(host, __name__, "quadri_iou")(host, host.dense(first), host.dense(second), mode == "iof", out)


def _gradients(
    backward: Backward, grad_output: Any, first: Any, second: Any, mode: str, _: bool
) -> dict[str, Any]:
    found = backward.call(IOU_BACKWARD, grad_output, first, second, mode)
    return {"bboxes1": found[0], "bboxes2": found[1]}


IOU = Operator(
    "box_iou_quadri",
    "Tensor bboxes1, Tensor bboxes2, str mode, bool aligned",
    rules.check_iou,
    fill=_iou,
    gradients=_gradients,
    differentiable=("bboxes1", "bboxes2"),
    gradient_if={"bboxes1": "aligned", "bboxes2": "aligned"},
    replays=in_cuda,
)


def _infer_gradients(grad_output: Any, first: Any, second: Any, mode: str) -> list[Any]:
    checks.expect_gradient_of(rules.check_iou(first, second, mode, True), grad_output)
    return [checks.like(first), checks.like(second)]


def _iou_backward(
    host: Host, grad_output: Array, first: Array, second: Array, mode: str
) -> tuple[Array, Array]:
    gradients = host.empty(first.shape, first.dtype), host.empty(second.shape, second.dtype)
    if first.size:
        inputs = host.dense(first), host.dense(second), mode == "iof", host.dense(grad_output, first.dtype)
        kernel_pass(host, __name__, "quadri_iou_backward")(host, *inputs, *gradients)
    return gradients


IOU_BACKWARD = Operator(
    "box_iou_quadri_backward",
    "Tensor grad_output, Tensor bboxes1, Tensor bboxes2, str mode",
    _infer_gradients,
    returns="(Tensor, Tensor)",
    compute=_iou_backward,
    replays=in_cuda,
    batched=("grad_output", "bboxes1", "bboxes2"),
)

NMS = Operator(
    "nms_quadri",
    "Tensor dets, Tensor scores, float iou_threshold, Tensor? labels",
    rules.check_nms,
    compute=partial(boxes.suppress, __name__, "quadri_nms"),
    gradients=lambda *_: {},
)


def _measurement(name: str, parameters: str, infer: Any) -> Operator:
    """A private operator of arrays alone, which autograd takes for a constant. `name` is its pass's."""

    def fill(host: Host, out: Array, *arrays: Array) -> None:
        kernel_pass(host, __name__, name)(host, *map(host.dense, arrays), out)

    return Operator(f"_{name}", parameters, infer, fill=fill, gradients=lambda *_: {}, replays=in_cuda)


# [N, M]: the IoU of each set's convex hull with each quadrilateral.
CONVEX_IOU = _measurement("convex_iou", "Tensor pointsets, Tensor polygons", rules.check_convex_iou)
# [N, 19]: for each pair, the gradient of that generalised IoU by the set's numbers, then the value itself.
CONVEX_GIOU = _measurement("convex_giou", "Tensor pointsets, Tensor polygons", rules.check_convex_giou)
# [N, 8]: the smallest rectangle round each set. Turned upright by less than 90 degrees, its corners are
# (most x, least y), (least, least), (least, most) and (most, most).
RECTANGLES = _measurement("min_area_polygons", "Tensor pointsets", rules.check_rectangles)
# [N, M]: 1 where a point lies strictly inside a quadrilateral, else 0.
POINTS_INSIDE = _measurement("points_in_polygons", "Tensor points, Tensor polygons", rules.check_points)
