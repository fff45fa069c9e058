"""IoU and NMS of rotated boxes. ops/polygons runs the same steps, with the passes of its own `package`."""

from __future__ import annotations

from typing import Any

from rtkernels.ops.boxes import rules
from rtkernels.ops.boxes.rules import IouArgs, IouBackwardArgs, NmsArgs, Pairs
from rtkernels.ops.declaration import Backward, Operator, constant, in_cuda, kernel_pass
from rtkernels.runtime.arrays import FLOATS, Array
from rtkernels.runtime.host import Host

SHAPES = "bboxes1", "bboxes2"


def compare(host: Host, args: IouArgs[Array], out: Array, package: str = __name__) -> None:
    pairs = Pairs(host.dense(args.bboxes1), host.dense(args.bboxes2), args.mode == "iof", args.clockwise)
    kernel_pass(host, package, "iou")(host, pairs, out)


def differentiate(host: Host, args: IouBackwardArgs[Array], package: str = __name__) -> list[Array]:
    gradients = [host.empty(x.shape, x.dtype) for x in (args.bboxes1, args.bboxes2)]
    if args.bboxes1.size:
        pairs = Pairs(host.dense(args.bboxes1), host.dense(args.bboxes2), args.mode == "iof", args.clockwise)
        grad_output = host.dense(args.grad_output, args.bboxes1.dtype)
        kernel_pass(host, package, "iou_backward")(host, pairs, grad_output, *gradients)
    return gradients


def suppress(host: Host, args: NmsArgs[Array], package: str = __name__) -> Array:
    """The indices of the boxes that stay, best first. The pass gets contiguous boxes and labels."""
    if not args.dets.shape[0]:
        return host.empty((0,), "int64")
    labels = args.labels and host.dense(args.labels, "float64" if args.labels.dtype in FLOATS else "int64")
    dense = NmsArgs(host.dense(args.dets), args.scores, args.iou_threshold, labels, args.clockwise)
    return kernel_pass(host, package, "nms")(host, dense)


def _gradients(backward: Backward, grad_output: Any, args: IouArgs[Any]) -> dict[str, Any]:
    given = IouBackwardArgs(grad_output, args.bboxes1, args.bboxes2, args.mode, args.clockwise)
    return dict(zip(SHAPES, backward.call(IOU_BACKWARD, given), strict=True))


IOU = Operator[IouArgs[Any]](
    "box_iou_rotated",
    IouArgs,
    rules.check_iou,
    fill=compare,
    gradients=_gradients,
    differentiable=SHAPES,
    gradient_if=dict.fromkeys(SHAPES, "aligned"),
    replays=in_cuda,
)
IOU_BACKWARD = Operator[IouBackwardArgs[Any]](
    "box_iou_rotated_backward",
    IouBackwardArgs,
    rules.check_iou_backward,
    returns="(Tensor, Tensor)",
    compute=differentiate,
    replays=in_cuda,
    batched=("grad_output", *SHAPES),
)
NMS = Operator[NmsArgs[Any]](
    "nms_rotated", NmsArgs, rules.check_nms, compute=suppress, gradients=constant, replays=in_cuda
)
