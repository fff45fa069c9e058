"""The public functions for torch tensors: a registered operator, or the reference."""

from __future__ import annotations

import operator
from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from rtkernels.ops.attention.rules import flatten_points, flatten_shapes
from rtkernels.ops.boxes.rules import check_mode, make_threshold
from rtkernels.ops.roi_align.rules import make_pooling
from rtkernels.runtime.route import current
from rtkernels.torch import attention, boxes, boxes_reference, reference, roi_align
from rtkernels.torch.shortcut import plain_layout, untracked_layout


def uses_reference(names: Sequence[str], tensors: Sequence[Any]) -> bool:
    """Also refuses what the registered operators would not explain, or would get silently wrong."""
    for name, tensor in zip(names, tensors, strict=True):
        if not isinstance(tensor, Tensor) and not hasattr(tensor, "__torch_function__"):
            raise TypeError(
                f"{name} is a {type(tensor).__name__}; expected a torch tensor, like the other inputs"
            )
    first = tensors[0]
    if current.route.startswith("reference") or not (first.is_cpu or first.is_cuda or first.is_meta):
        return True
    for name, tensor in zip(names, tensors, strict=True):
        if tensor.is_meta and not first.is_meta:
            raise ValueError(f"{name} is on meta; expected it on {first.device}, with the other inputs")
        if forward_ad._current_level >= 0 and forward_ad.unpack_dual(tensor).tangent is not None:
            raise NotImplementedError('forward-mode derivatives need rtkernels.backend("reference")')
    return False


def _levels(shapes: Any) -> tuple[Tensor | None, list[Any]]:
    if isinstance(shapes, Tensor):
        return shapes, []
    sizes = flatten_shapes(shapes)
    if all([type(size) is int for size in sizes]):  # noqa: C419 - a list is quicker
        return None, sizes
    if any(isinstance(size, Tensor) for size in sizes) and torch.jit.is_tracing():
        # TorchScript's tracer hands out sizes as tensors, and only as tensors do they stay dynamic.
        return torch.stack([n if isinstance(n, Tensor) else torch.tensor(n) for n in sizes]).view(-1, 2), []
    try:
        return None, [
            size if isinstance(size, (int, torch.SymInt)) else operator.index(size) for size in sizes
        ]
    except TypeError:
        raise TypeError(f"spatial_shapes is {shapes!r}; expected integers") from None


def _layout(shapes: Tensor | None, *tensors: Tensor) -> Hashable | None:
    return plain_layout(*tensors) if shapes is None else plain_layout(*tensors, shapes)


def ms_deform_attn(
    value: Tensor, shapes: Any, locations: Tensor, weights: Tensor, points: Sequence[int], method: str
) -> Tensor:
    arguments = value, *_levels(shapes), locations, weights, flatten_points(points), method
    if type(method) is str and (layout := _layout(arguments[1], value, locations, weights)):
        return attention.plain_directly(layout, *arguments)
    if uses_reference(("value", "sampling_locations", "attention_weights"), (value, locations, weights)):
        attention.fake_plain(*arguments)
        return reference.ms_deform_attn(*arguments)
    return attention.plain(*arguments, current.route)


def ms_deform_attn_fused(
    value: Tensor, shapes: Any, points: Tensor, offsets: Tensor, logits: Tensor
) -> Tensor:
    arguments = value, *_levels(shapes), points, offsets, logits
    if layout := _layout(arguments[1], value, points, offsets, logits):
        return attention.fused_directly(layout, *arguments)
    names = "value", "reference_points", "sampling_offsets", "attention_logits"
    if uses_reference(names, (value, points, offsets, logits)):
        attention.fake_fused(*arguments)
        return reference.ms_deform_attn_fused(*arguments)
    return attention.fused(*arguments, current.route)


def roi_align_rotated(
    features: list[Tensor], rois: Tensor, settings: tuple[Any, ...], box_grad: bool
) -> Tensor:
    pooling = make_pooling(*settings)
    if layout := plain_layout(*features, rois):
        return roi_align.pool_directly(layout, features, rois, pooling, bool(box_grad))
    by_reference = uses_reference(["input"] * len(features) + ["rois"], [*features, rois])
    rois = rois if box_grad else rois.detach()
    if by_reference:
        out = roi_align.fake_forward(features, rois, *pooling)
        return out.copy_(reference.roi_align_rotated(features, rois, pooling))
    return roi_align.pool(
        features, rois, *pooling[:2], list(pooling.scales), *pooling[3:], bool(box_grad), current.route
    )


def box_iou_rotated(bboxes1: Tensor, bboxes2: Tensor, mode: str, aligned: bool, clockwise: bool) -> Tensor:
    check_mode(mode)
    if untracked_layout(bboxes1, bboxes2):
        return boxes.iou_directly(bboxes1, bboxes2, mode, aligned, clockwise, "auto")
    by_reference = uses_reference(("bboxes1", "bboxes2"), (bboxes1, bboxes2))
    if not aligned:
        bboxes1, bboxes2 = bboxes1.detach(), bboxes2.detach()
    if by_reference:
        boxes.fake_iou(bboxes1, bboxes2, mode, aligned)
        return boxes_reference.box_iou_rotated(bboxes1, bboxes2, mode, aligned, clockwise)
    return boxes.iou(bboxes1, bboxes2, mode, aligned, clockwise, current.route)


def nms_rotated(
    dets: Tensor, scores: Tensor, iou_threshold: float, labels: Tensor | None, clockwise: bool
) -> tuple[Tensor, Tensor]:
    tensors = (dets, scores) if labels is None else (dets, scores, labels)
    arguments = dets, scores, make_threshold(iou_threshold), labels, clockwise
    if untracked_layout(*tensors):
        keep = boxes.nms_directly(*arguments, "auto")
    elif uses_reference(("dets", "scores", "labels")[: len(tensors)], tensors):
        boxes.check_nms(*arguments)
        keep = boxes_reference.nms_rotated(*arguments)
    else:
        keep = boxes.nms(*arguments, current.route)
    columns = dets.index_select(0, keep), scores.index_select(0, keep).unsqueeze(1)
    if 2 in (dets.dtype.itemsize, scores.dtype.itemsize):  # autocast's `cat` refuses the other half type
        dtype = torch.promote_types(dets.dtype, scores.dtype)
        wide = [column.to(torch.promote_types(dtype, torch.float32)) for column in columns]
        return torch.cat(wide, 1).to(dtype), keep
    return torch.cat(columns, 1), keep
