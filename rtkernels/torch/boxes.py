"""`rtkernels::box_iou_rotated` with its backward operator, and `rtkernels::nms_rotated`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from rtkernels.ops import boxes
from rtkernels.ops.boxes import rules
from rtkernels.runtime.arrays import Array
from rtkernels.runtime.host import Host
from rtkernels.torch import replay
from rtkernels.torch.bridge import TorchHost, describe, register, view


def _iou_pass(host: Host, arrays: list[Array], *settings: Any) -> list[Array]:
    return [boxes.iou(host, arrays[0], arrays[1], *settings)]


def _backward_pass(host: Host, arrays: list[Array], *settings: Any) -> Sequence[Array]:
    return boxes.aligned_backward(host, arrays[0], arrays[1], arrays[2], *settings)


def iou_directly(
    bboxes1: Tensor, bboxes2: Tensor, mode: str, aligned: bool, clockwise: bool, route: str
) -> Tensor:
    return replay.run(_iou_pass, route, (bboxes1, bboxes2), mode, aligned, clockwise)[0]


def fake_iou(bboxes1: Tensor, bboxes2: Tensor, mode: str, aligned: bool, *_: Any) -> Tensor:
    return bboxes1.new_empty(rules.check_iou(describe(bboxes1), describe(bboxes2), mode, aligned))


def _gradients(
    grad_output: Tensor, bboxes1: Tensor, bboxes2: Tensor, mode: str, clockwise: bool, route: str
) -> tuple[Tensor, Tensor]:
    first, second = replay.run(_backward_pass, route, (grad_output, bboxes1, bboxes2), mode, clockwise)
    return first, second


_backward_operator = register(
    "box_iou_rotated_backward(Tensor grad_output, Tensor bboxes1, Tensor bboxes2, str mode, bool clockwise, "
    "str route) -> (Tensor, Tensor)",
    _gradients,
    lambda _, first, second, *settings: (first.new_empty(first.shape), second.new_empty(second.shape)),
)


def _setup_context(ctx: Any, inputs: Sequence[Any], output: Tensor) -> None:
    bboxes1, bboxes2, mode, aligned, clockwise, route = inputs
    if aligned:
        ctx.save_for_backward(bboxes1, bboxes2)
        ctx.settings = mode, clockwise, route
    else:
        ctx.mark_non_differentiable(output)


def _backward(ctx: Any, grad_output: Tensor) -> tuple[Any, ...]:
    return (*_backward_operator(grad_output, *ctx.saved_tensors, *ctx.settings), *[None] * 4)


iou = register(
    "box_iou_rotated(Tensor bboxes1, Tensor bboxes2, str mode, bool aligned, bool clockwise, "
    "str route) -> Tensor",
    iou_directly,
    fake_iou,
    _backward,
    _setup_context,
)


def nms_directly(
    dets: Tensor, scores: Tensor, threshold: float, labels: Tensor | None, clockwise: bool, route: str
) -> Tensor:
    given, classes = view(dets), None if labels is None else view(labels)
    return boxes.nms(TorchHost(given.device, route), given, view(scores), threshold, classes, clockwise).owner


def check_nms(dets: Tensor, scores: Tensor, threshold: float, labels: Tensor | None, *_: Any) -> None:
    rules.check_nms(describe(dets), describe(scores), threshold, None if labels is None else describe(labels))


def _fake_nms(dets: Tensor, *arguments: Any) -> Tensor:
    check_nms(dets, *arguments)
    return dets.new_empty(torch.library.get_ctx().new_dynamic_size(), dtype=torch.int64)


nms = register(
    "nms_rotated(Tensor dets, Tensor scores, float iou_threshold, Tensor? labels, bool clockwise, "
    "str route) -> Tensor",
    nms_directly,
    _fake_nms,
    backward=None,
)
