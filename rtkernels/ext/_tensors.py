"""The extension's functions on torch's binding: what a tracer can see, and what reaches the reference."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from rtkernels.arrays.recording import overwrite
from rtkernels.ops import attention, boxes, checks, roi_align
from rtkernels.ops.boxes.rules import make_threshold, mode_of_flag
from rtkernels.ops.roi_align.rules import is_channels_last, make_pooling
from rtkernels.runtime.route import current
from rtkernels.torch.binding import call
from rtkernels.torch.bridge import describe, has_kernels


def takes_reference(tensor: Tensor) -> bool:
    return not has_kernels(tensor) or current.route.startswith("reference")


def without_autograd(name: str, *args: Any, **kwargs: Any) -> Any:
    with torch.no_grad():
        return globals()[name](*args, **kwargs)


def _write(name: str, destination: Tensor, result: Tensor) -> None:
    checks.expect_shape(name, describe(destination), "the result's", result.shape)
    overwrite(destination, result)


def _refuse_torchscript(name: str) -> None:
    """Its tracer cannot take the backward operators' lists."""
    if torch.jit.is_tracing():
        raise RuntimeError(f"rtkernels' {name} cannot be traced by TorchScript; torch.export records it")


def _reference_gradients(
    forward: Callable[..., Tensor], inputs: Sequence[Tensor], grad_output: Tensor
) -> Sequence[Tensor]:
    """The backward operators have no reference of their own."""
    with torch.enable_grad():
        leaves = [x.detach().requires_grad_() for x in inputs]
        output = forward(*leaves)
        return torch.autograd.grad(output, leaves, grad_output.to(output.dtype))


def _checked_levels(shapes: Tensor, starts: Tensor) -> Tensor:
    """The operator takes no starts. A level with a wrong one is emptied, so that the sizes no longer fit."""
    areas = shapes[:, 0] * shapes[:, 1]
    return shapes * (areas.cumsum(0) - areas == starts.to(shapes.device))[:, None].to(shapes.dtype)


def ms_deform_attn_forward(
    value: Tensor,
    value_spatial_shapes: Tensor,
    value_level_start_index: Tensor,
    sampling_locations: Tensor,
    attention_weights: Tensor,
    im2col_step: int = 64,
) -> Tensor:
    shapes = _checked_levels(value_spatial_shapes, value_level_start_index)
    return call(attention.PLAIN, value, shapes, (), sampling_locations, attention_weights, (), "bilinear")


def ms_deform_attn_backward(
    value: Tensor,
    value_spatial_shapes: Tensor,
    value_level_start_index: Tensor,
    sampling_locations: Tensor,
    attention_weights: Tensor,
    grad_output: Tensor,
    grad_value: Tensor,
    grad_sampling_loc: Tensor,
    grad_attn_weight: Tensor,
    im2col_step: int = 64,
) -> None:
    _refuse_torchscript("ms_deform_attn_backward")
    levels, samples = (value_spatial_shapes, value_level_start_index), (sampling_locations, attention_weights)
    if takes_reference(value):
        found = _reference_gradients(
            lambda x, *rest: ms_deform_attn_forward(x, *levels, *rest), (value, *samples), grad_output
        )
    else:
        inputs = value, _checked_levels(*levels), (), *samples, (), "bilinear"
        found = call(attention.PLAIN_BACKWARD, grad_output, (True, True, True), *inputs)
    _write("grad_value", grad_value, found[0])
    _write("grad_sampling_loc", grad_sampling_loc, found[1])
    _write("grad_attn_weight", grad_attn_weight, found[2])


def _pooling(
    pooled_height: int,
    pooled_width: int,
    spatial_scale: float,
    sampling_ratio: int,
    aligned: bool,
    clockwise: bool,
) -> tuple[Any, ...]:
    return make_pooling((pooled_height, pooled_width), [spatial_scale], sampling_ratio, aligned, clockwise)


def roi_align_rotated_forward(input: Tensor, rois: Tensor, output: Tensor, *args: Any, **kwargs: Any) -> None:
    _write("output", output, call(roi_align.POOL, [input], rois, *_pooling(*args, **kwargs), False))


def roi_align_rotated_backward(
    grad_output: Tensor, rois: Tensor, grad_input: Tensor, *args: Any, **kwargs: Any
) -> None:
    _refuse_torchscript("roi_align_rotated_backward")
    pooling = _pooling(*args, **kwargs)
    if takes_reference(grad_output):
        found = _reference_gradients(
            lambda x: call(roi_align.POOL, [x], rois, *pooling, False),
            [torch.zeros_like(grad_input)],
            grad_output,
        )
    else:
        layout = tuple(grad_input.shape), is_channels_last(describe(grad_input))
        grad_output = grad_output.to(torch.promote_types(grad_output.dtype, grad_input.dtype))
        found = call(roi_align.FEATURE_BACKWARD, grad_output, rois, *layout, *pooling)
    _write("grad_input", grad_input, found[0])


def box_iou_rotated(boxes1: Tensor, boxes2: Tensor, ious: Tensor, mode_flag: int, aligned: bool) -> None:
    found = call(boxes.IOU, boxes1, boxes2, mode_of_flag(mode_flag), bool(aligned), True)
    _write("ious", ious, found.flatten() if ious.dim() == 1 else found)


def nms_rotated(
    dets: Tensor,
    scores: Tensor,
    order: Any,
    dets_sorted: Any,
    labels: Any,
    iou_threshold: float,
    multi_label: bool,
) -> Tensor:
    if multi_label and dets.dim() == 2 and dets.shape[1] == 6:
        dets = dets[:, :5]
    return call(boxes.NMS, dets, scores, make_threshold(iou_threshold), labels if multi_label else None, True)
