"""IoU and NMS of quadrilaterals, and what RepPoints detectors measure on sets of nine points."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from rtkernels.ops import boxes
from rtkernels.ops.arguments import Args
from rtkernels.ops.boxes import SHAPES, IouArgs, IouBackwardArgs, NmsArgs
from rtkernels.ops.declaration import Backward, Operator, constant, in_cuda, kernel_pass
from rtkernels.ops.polygons import rules
from rtkernels.ops.polygons.rules import QUADRILATERAL, QuadriIouArgs, QuadriIouBackwardArgs, QuadriNmsArgs
from rtkernels.runtime.arrays import Array
from rtkernels.runtime.host import Host


def _gradients(backward: Backward, grad_output: Any, args: QuadriIouArgs[Any]) -> dict[str, Any]:
    given = QuadriIouBackwardArgs(grad_output, args.bboxes1, args.bboxes2, args.mode)
    return dict(zip(SHAPES, backward.call(IOU_BACKWARD, given), strict=True))


IOU = Operator[QuadriIouArgs[Any]](
    "box_iou_quadri",
    QuadriIouArgs,
    lambda args: boxes.rules.check_iou(IouArgs(*args), QUADRILATERAL),
    fill=lambda host, args, out: boxes.compare(host, IouArgs(*args), out, __name__),
    gradients=_gradients,
    differentiable=SHAPES,
    gradient_if=dict.fromkeys(SHAPES, "aligned"),
    replays=in_cuda,
)
IOU_BACKWARD = Operator[QuadriIouBackwardArgs[Any]](
    "box_iou_quadri_backward",
    QuadriIouBackwardArgs,
    lambda args: boxes.rules.check_iou_backward(IouBackwardArgs(*args), QUADRILATERAL),
    returns="(Tensor, Tensor)",
    compute=lambda host, args: boxes.differentiate(host, IouBackwardArgs(*args), __name__),
    replays=in_cuda,
    batched=("grad_output", *SHAPES),
)
NMS = Operator[QuadriNmsArgs[Any]](
    "nms_quadri",
    QuadriNmsArgs,
    lambda args: boxes.rules.check_nms(NmsArgs(*args), QUADRILATERAL),
    compute=lambda host, args: boxes.suppress(host, NmsArgs(*args), __name__),
    gradients=constant,
    replays=in_cuda,
)


def _measurement(name: str, arguments: type[Args], infer: Callable[[Any], Any]) -> Operator[Args]:
    """A private operator of arrays alone. Its pass, of this `name`, gets them contiguous."""

    def fill(host: Host, args: Any, out: Array) -> None:
        kernel_pass(host, __name__, name)(host, args._make(map(host.dense, args)), out)

    return Operator(f"_{name}", arguments, infer, fill=fill, gradients=constant, replays=in_cuda)


# [N, M]: the IoU of each set's convex hull with each quadrilateral.
CONVEX_IOU = _measurement("convex_iou", rules.HullArgs, rules.check_convex_iou)
# [N, 19]: for each pair, the gradient of that generalised IoU by the set's numbers, then the value itself.
CONVEX_GIOU = _measurement("convex_giou", rules.HullArgs, rules.check_convex_giou)
# [N, 8]: the smallest rectangle round each set. Turned upright by less than 90 degrees, its corners are
# (most x, least y), (least, least), (least, most) and (most, most).
RECTANGLES = _measurement("min_area_polygons", rules.RectangleArgs, rules.check_rectangles)
# [N, M]: 1 where a point lies strictly inside a quadrilateral, else 0.
POINTS_INSIDE = _measurement("points_in_polygons", rules.InsideArgs, rules.check_points)
