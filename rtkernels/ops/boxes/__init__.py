"""IoU and NMS of rotated boxes, on `Array`s."""

from __future__ import annotations

from functools import cache
from types import ModuleType
from typing import Any

from rtkernels.ops import checks
from rtkernels.ops.boxes import rules
from rtkernels.runtime.arrays import FLOATS, Array
from rtkernels.runtime.host import Host


@cache
def _kernels(backend: str) -> ModuleType:
    if backend == "cpu":
        from rtkernels.ops.boxes import cpu

        return cpu
    from rtkernels.ops.boxes import cuda

    return cuda


def _pass(host: Host, name: str) -> Any:
    return host.variant.functions.get(name) or getattr(_kernels(host.backend), name)


def iou(
    host: Host,
    first: Array,
    second: Array,
    mode: str,
    aligned: bool,
    clockwise: bool,
    out: Array | None = None,
) -> Array:
    """[N, M], or [N] if `aligned`, in `first`'s dtype."""
    shape = rules.check_iou(first, second, mode, aligned)
    result = checks.destination(host, out, shape, first.dtype)
    if 0 not in shape:
        _pass(host, "box_iou")(host, host.dense(first), host.dense(second), mode == "iof", clockwise, result)
    return checks.deliver(host, result, out)


def aligned_backward(
    host: Host, grad_output: Array, first: Array, second: Array, mode: str, clockwise: bool
) -> tuple[Array, Array]:
    """The gradients of both sets of boxes."""
    shape = rules.check_iou(first, second, mode, True)
    checks.expect_floats("grad_output", grad_output, host.device)
    checks.expect_shape("grad_output", grad_output, "[N]", shape)
    gradients = host.empty(first.shape, first.dtype), host.empty(second.shape, second.dtype)
    if 0 not in shape:
        inputs = host.dense(first), host.dense(second), mode == "iof", clockwise
        _pass(host, "box_iou_backward")(host, *inputs, host.dense(grad_output, first.dtype), *gradients)
    return gradients


def nms(
    host: Host, boxes: Array, scores: Array, threshold: float, labels: Array | None, clockwise: bool
) -> Array:
    """The int64 indices of the boxes that stay, best first."""
    rules.check_nms(boxes, scores, threshold, labels)
    if not boxes.shape[0]:
        return host.empty((0,), "int64")
    if labels is not None:
        labels = host.dense(labels, "float64" if labels.dtype in FLOATS else "int64")
    cut = rules.cut_for(threshold, boxes.dtype)
    return _pass(host, "nms")(host, host.dense(boxes), scores, labels, cut, clockwise)
