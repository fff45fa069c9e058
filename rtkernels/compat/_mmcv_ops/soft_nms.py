"""Soft-NMS and `nms_match`. As in mmcv, their boxes are brought to the CPU.

We replace mmcv's Python too, which takes longer than the kernels do on hundreds of boxes.
"""

from __future__ import annotations

import functools
from itertools import accumulate
from types import ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rtkernels.compat._boundary import offer
from rtkernels.ops.checks import expect_choice

_METHODS = "naive", "linear", "gaussian"  # in the order of the extension's numbers


@functools.cache
def _kernels() -> Any:
    import rtkernels.ops.boxes.cpu_soft_nms as kernels  # late, since it imports Numba

    return kernels


def _numpy(given: Tensor | np.ndarray) -> np.ndarray:
    if isinstance(given, Tensor):
        return (given.float() if given.dtype == torch.bfloat16 else given).numpy(force=True)
    return given


def _precision(*arrays: np.ndarray) -> type:
    return np.float64 if "d" in [x.dtype.char for x in arrays] else np.float32


def _tensor(array: np.ndarray, like: Tensor) -> Tensor:
    return torch.from_numpy(array) if like.is_cpu else torch.from_numpy(array).to(like.device)


def _dense(given_boxes: Any, given_scores: Any) -> tuple[np.ndarray, np.ndarray]:
    """Of shapes and a dtype that the kernel can trust."""
    boxes, scores = _numpy(given_boxes), _numpy(given_scores)
    if scores.ndim != 1 or boxes.shape != (len(scores), 4):
        shapes = f"{list(boxes.shape)} and {list(scores.shape)}"
        raise ValueError(f"boxes and scores have shapes {shapes}; expected [N, 4] and [N]")
    dtype = _precision(boxes, scores)
    return np.ascontiguousarray(boxes, dtype), np.ascontiguousarray(scores, dtype)


def _soft_nms(
    boxes: Any,
    scores: Any,
    iou_threshold: float = 0.3,
    sigma: float = 0.5,
    min_score: float = 1e-3,
    method: str = "linear",
    offset: int = 0,
    *,
    iou_thr: float | None = None,
    labels: Tensor | None = None,
) -> tuple[Any, Any]:
    """`iou_thr` is mmcv's older name for the threshold. `labels` is ours, for `batched_nms`."""
    arrays, classes = _dense(boxes, scores), None if labels is None else _numpy(labels)
    if classes is not None and classes.shape != arrays[1].shape:
        raise ValueError(f"the labels have shape {list(classes.shape)}; expected [{len(scores)}]")
    if offset not in (0, 1):
        raise ValueError(f"offset is {offset!r}; expected 0 or 1")
    settings = map(float, (iou_threshold if iou_thr is None else iou_thr, sigma, min_score, offset))
    dets, indices = _kernels().soft_nms(
        *arrays, classes, expect_choice("method", method, _METHODS), *settings
    )
    if isinstance(boxes, np.ndarray):
        return dets.astype(boxes.dtype, copy=False), indices
    dtype = boxes.dtype if labels is None else torch.promote_types(boxes.dtype, scores.dtype)
    return _tensor(dets, boxes).to(dtype=dtype), _tensor(indices, boxes)


def _nms_match(dets: Any, iou_threshold: float) -> list[Any]:
    """Each box that NMS keeps, followed by those that it suppresses, all from best to worst."""
    if not len(dets):
        return []
    if dets.shape[1:] != (5,):
        raise ValueError(f"dets has shape {list(dets.shape)}; expected [N, 5]")
    rows = _numpy(dets)
    members, sizes = _kernels().nms_match(np.ascontiguousarray(rows, _precision(rows)), float(iou_threshold))
    if isinstance(dets, np.ndarray):
        return [members[end - size : end] for size, end in zip(sizes, accumulate(sizes), strict=True)]
    # Unlike those of `split`, these parts count as separate tensors when one is changed in place.
    return [*_tensor(members, dets).unsafe_split_with_sizes(sizes)]


def softnms(
    boxes: Tensor,
    scores: Tensor,
    dets: Tensor,
    iou_threshold: float,
    sigma: float,
    min_score: float,
    method: int,
    offset: int,
) -> Tensor:
    settings = _METHODS[method], iou_threshold, sigma, min_score, offset
    kept, indices = _kernels().soft_nms(*_dense(boxes, scores), None, *settings)
    dets[: len(kept)] = torch.from_numpy(kept)
    return torch.from_numpy(indices)


def nms_match(dets: Tensor, iou_threshold: float) -> list[list[int]]:
    return [group.tolist() for group in _nms_match(_numpy(dets), iou_threshold)]


def _adjust(module: ModuleType) -> None:
    offer(module, soft_nms=_soft_nms, nms_match=_nms_match)


FUNCTIONS = (softnms, nms_match)
ADJUSTMENTS = {"mmcv.ops.nms": _adjust}
