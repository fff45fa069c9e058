"""`mmcv._ext` for mmcv-lite. The quirks of mmcv that its callers rely on are kept here and in `_mmcv_ops`."""

from __future__ import annotations

import functools
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

import rtkernels
from rtkernels import ext
from rtkernels.arrays.recording import is_recording
from rtkernels.compat import _mmcv_ops
from rtkernels.compat._boundary import extension_function, logged, recordable
from rtkernels.compat._import_hooks import is_stand_in
from rtkernels.compat._mmcv_missing import missing_function, warn_when_built
from rtkernels.compat._patching.sampling import attend


def _load(name: str) -> Callable[..., Any]:
    return getattr(ext.load_ext("_ext", [name]), name)


def _as_mmcv_reads(boxes: Tensor) -> Tensor:
    # mmrotate's mAP passes detections with their scores still attached as a sixth column.
    boxes = boxes[..., :5].detach()
    # RTMDet-R's small models regress sizes with no sign constraint. mmcv asks only that w * h be positive.
    sizes = boxes[..., 2:4]
    return torch.cat([boxes[..., :2], torch.where(sizes[..., :1] < 0, -sizes, sizes), boxes[..., 4:]], -1)


@recordable
def _box_iou_rotated(boxes1: Tensor, boxes2: Tensor, ious: Tensor, mode_flag: int, aligned: bool) -> None:
    # An empty set of boxes may come in any shape.
    if is_recording() or ious.numel():
        ext.box_iou_rotated(_as_mmcv_reads(boxes1), _as_mmcv_reads(boxes2), ious, mode_flag, aligned)


@recordable
def _nms_rotated(dets: Tensor, scores: Tensor, order: Tensor, dets_sorted: Tensor, *rest: Any) -> Tensor:
    *_labels, iou_threshold, _multi_label = rest  # Up to 1.7.1, mmcv passes no labels.
    # mmcv suppresses across labels, and a model must give the detections that it gave there.
    return ext.nms_rotated(_as_mmcv_reads(dets), scores, order, dets_sorted, None, iou_threshold, False)


_OWN_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "box_iou_rotated": _box_iou_rotated,
    "nms_rotated": _nms_rotated,
}


def fill_extension(module: ModuleType) -> None:
    """Answer to any name, since `mmcv.ops` looks up all of its operators at import."""
    ours = {name: _load(name) for name in ext.__all__ if name != "load_ext"}
    ours |= _OWN_FUNCTIONS | _mmcv_ops.functions()

    def look_up(name: str) -> Callable[..., Any]:
        if name.startswith("__"):
            raise AttributeError(f"module {module.__name__!r} has no attribute {name!r}")
        function = extension_function(f"mmcv._ext.{name}", ours.get(name) or missing_function(name, ours))
        setattr(module, name, function)
        return function

    vars(module)["__getattr__"] = look_up


def _attention_function_forward(ctx: Any, *arguments: Any) -> Tensor:
    """mmcv's own, without its rounding of the locations to the dtype of half-precision values."""
    from mmcv import _ext

    *tensors, ctx.im2col_step = arguments
    ctx.save_for_backward(*tensors)
    return _ext.ms_deform_attn_forward(*tensors, im2col_step=ctx.im2col_step)


def adjust_attention(module: ModuleType) -> None:
    if is_stand_in(module.ext_module):
        name = "multi_scale_deformable_attn_pytorch"
        setattr(module, name, logged(name, attend))
        module.MultiScaleDeformableAttnFunction.forward = staticmethod(_attention_function_forward)


def _adjust_nms(module: ModuleType) -> None:
    """mmcv skips its extension if there are no boxes. A trace freezes that; an export cannot decide it."""
    theirs = module.nms_rotated

    @functools.wraps(theirs)
    def nms_rotated(
        dets: Tensor, scores: Tensor, iou_threshold: float, labels: Any = None, clockwise: bool = True
    ) -> Any:
        if not is_recording():
            return theirs(dets, scores, iou_threshold, labels, clockwise)
        _, keep = rtkernels.nms_rotated(_as_mmcv_reads(dets), scores, iou_threshold, clockwise=clockwise)
        return torch.cat([dets[keep], scores[keep].unsqueeze(1)], 1), keep

    if not hasattr(theirs, "stands_in_for"):
        vars(module)["nms_rotated"] = logged("nms_rotated", nms_rotated)


def _drop_symbolics(module: ModuleType) -> None:
    """So that `dynamo=False` exports the stand-ins. mmcv's own nodes are custom, and some are wrong."""
    for member in vars(module).values():
        is_function = isinstance(member, type) and issubclass(member, torch.autograd.Function)
        if is_function and getattr(vars(member).get("symbolic"), "__module__", None) == module.__name__:
            del member.symbolic


def adjust(module: ModuleType) -> None:
    """The step after any module of `mmcv.ops` has loaded."""
    if module.__name__ == "mmcv.ops.multi_scale_deform_attn":
        adjust_attention(module)
    if module.__name__ == "mmcv.ops.nms":
        _adjust_nms(module)
    _drop_symbolics(module)
    for step in _mmcv_ops.adjustments(module.__name__):
        step(module)
    warn_when_built(module)
