"""Greedy NMS of upright boxes, rotated boxes and quadrilaterals, and `batched_nms`.

We replace mmcv's Python here too, since it does not keep classes apart as its docstrings say.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Mapping
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

import rtkernels
from rtkernels.arrays.recording import cannot_record, is_recording, recorded_last
from rtkernels.compat._boundary import recordable, replacing
from rtkernels.compat._composing import torchvision_ops, widened
from rtkernels.compat._mmcv_ops.overlaps import corners, rotated_boxes

Kept = tuple[Tensor, Tensor]  # The rows that stay, with their scores as a last column, and their indices.

_MOST_FOR_TORCHVISION = 1 << 15  # On a GPU it holds a bit for each pair, which here comes to 128 MB.


def _as_float32(number: float) -> float:
    """With `math`, which dynamo folds into a constant."""
    fraction, exponent = math.frexp(number)
    return math.ldexp(round(fraction * 2**24), exponent - 24) if math.isfinite(number) else number


@recordable
def nms(boxes: Tensor, scores: Tensor, iou_threshold: float, offset: int) -> Tensor:
    boxes = widened(boxes.detach())
    if offset:
        boxes = torch.cat([boxes[:, :2], boxes[:, 2:] + offset], dim=1)
    if not is_recording() and len(boxes) > _MOST_FOR_TORCHVISION:
        low, high = boxes[:, :2], boxes[:, 2:]
        unturned = torch.cat([(low + high) / 2, high - low, torch.zeros_like(low[:, :1])], dim=1)
        return rtkernels.nms_rotated(unturned, scores, iou_threshold)[1]
    if boxes.dtype == torch.float32:  # torchvision would find an IoU of float32's 0.6 above float64's.
        iou_threshold = _as_float32(iou_threshold)
    return torchvision_ops().nms(boxes, scores.to(boxes.dtype), iou_threshold)


@recordable
def nms_rotated(dets: Tensor, scores: Tensor, order: Tensor, dets_sorted: Tensor, *rest: Any) -> Tensor:
    *given, iou_threshold, multi_label = rest  # Up to 1.7.1, mmcv passes the labels only as a sixth column.
    labels = (given[0] if given else dets[:, 5]) if multi_label else None
    return _nms_rotated(dets, scores, iou_threshold, labels)[1]


@recordable
def nms_quadri(
    dets: Tensor, scores: Tensor, order: Tensor, dets_sorted: Tensor, iou_threshold: float, multi_label: bool
) -> Tensor:
    return _nms_quadri(dets, scores, iou_threshold, dets[:, 8] if multi_label else None)[1]


def _kept(boxes: Tensor, kept_scores: Tensor, keep: Tensor) -> Kept:
    return torch.cat([boxes[keep], kept_scores[:, None]], 1), recorded_last(keep)


def _nms_rotated(
    dets: Tensor, scores: Tensor, iou_threshold: float, labels: Tensor | None = None, clockwise: bool = True
) -> Kept:
    boxes = rotated_boxes(dets)
    _, keep = rtkernels.nms_rotated(boxes, scores, iou_threshold, labels, clockwise)
    return _kept(dets if dets.dim() == 2 else boxes, scores[keep], keep)


def _nms_quadri(dets: Tensor, scores: Tensor, iou_threshold: float, labels: Tensor | None = None) -> Kept:
    boxes = corners(dets)
    _, keep = rtkernels.nms_quadri(boxes, scores, iou_threshold, labels)
    return _kept(dets if dets.dim() == 2 else boxes, scores[keep], keep)


def _can_move(boxes: Tensor) -> bool:
    """MPS has no float64, and one box that is far away would set the step for all."""
    return not boxes.is_mps and bool((boxes.abs() < 2**20).all())


def _moved_apart(boxes: Tensor, classes: Tensor) -> Tensor:
    """Each class gets a square of its own. In float64, which ONNX's NMS lacks, that rounds no box."""
    boxes = widened(boxes.detach()) if is_recording() else boxes.detach().double()
    finite = torch.where(boxes.abs() < math.inf, boxes, 0)
    span = torch.cat([finite.flatten(), finite.new_zeros(1)])  # There may be no boxes.
    return boxes + (classes.to(boxes.dtype) * (span.max() - span.min() + 2))[:, None]


def _class_by_class(suppress: Callable[..., Kept], boxes: Tensor, scores: Tensor, classes: Tensor) -> Kept:
    """The scores that stay, as one column, and their indices."""
    if is_recording():
        raise cannot_record("batched_nms with this type of NMS")
    by_class = classes.argsort(stable=True)
    kept_scores, keep = [scores[:0]], [by_class[:0]]
    for members in by_class.split(classes.unique(return_counts=True)[1].tolist()) if len(classes) else ():
        dets, kept = suppress(widened(boxes[members]), widened(scores[members]))
        kept_scores.append(dets[:, -1])
        keep.append(members[kept])
    best, order = torch.cat(kept_scores).sort(descending=True, stable=True)
    return best[:, None], torch.cat(keep)[order]


def _adjust(module: ModuleType) -> None:
    mmcv_nms = module.nms

    @functools.wraps(mmcv_nms)
    def upright_nms(*args: Any, **kwargs: Any) -> Kept:
        dets, keep = mmcv_nms(*args, **kwargs)
        return dets, recorded_last(keep)

    def batched_nms(
        boxes: Tensor,
        scores: Tensor,
        idxs: Tensor,
        nms_cfg: Mapping[str, Any] | None,
        class_agnostic: bool = False,
    ) -> Kept:
        if nms_cfg is None:
            return _kept(boxes, *scores.sort(descending=True))
        settings = dict(nms_cfg)
        kind, most = settings.pop("type", "nms"), settings.pop("max_num", -1)
        split_from = settings.pop("split_thr", 10000)
        class_agnostic = settings.pop("class_agnostic", class_agnostic)
        suppress = functools.partial(getattr(module, kind) if isinstance(kind, str) else kind, **settings)
        if class_agnostic:
            dets, keep = suppress(boxes, scores)
        elif kind in ("nms_rotated", "nms_quadri", "soft_nms"):
            dets, keep = suppress(boxes, scores, labels=idxs)
        elif kind == "nms" and (is_recording() or (len(boxes) < split_from and _can_move(boxes))):
            dets, keep = suppress(_moved_apart(boxes, idxs), scores)
        else:
            dets, keep = _class_by_class(suppress, boxes, scores, idxs)
        if most > 0:
            dets, keep = dets[:most], keep[:most]
        if kind == "soft_nms" and boxes.dtype == scores.dtype and not boxes.requires_grad:
            return dets, keep  # Gathering the rows again would take a third of a small call.
        return _kept(boxes, dets[:, -1].to(scores.dtype), keep)

    vars(module)["nms"] = upright_nms
    replacing(nms_rotated=_nms_rotated, nms_quadri=_nms_quadri, batched_nms=batched_nms)(module)


FUNCTIONS = (nms, nms_rotated, nms_quadri)
ADJUSTMENTS = {"mmcv.ops.nms": _adjust}
