"""`torch.ops.detectron2`: its four rotated operators, whose angles are degrees, counter-clockwise.

They are registered as torch loads, so the kernels are imported only when one is called.
"""

from __future__ import annotations

import functools
import math
import mmap
import warnings
from contextlib import suppress
from inspect import signature
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import rtkernels
from rtkernels.compat._boundary import logged


def _in_radians(boxes: Tensor) -> Tensor:
    boxes = boxes.detach().to(torch.promote_types(boxes.dtype, torch.float32))
    # Not `deg2rad`, which the older ONNX exporter lacks.
    return torch.cat([boxes[..., :-1], boxes[..., -1:] * (math.pi / 180)], dim=-1)


def roi_align_rotated_forward(
    input: Tensor,
    rois: Tensor,
    spatial_scale: float,
    pooled_height: int,
    pooled_width: int,
    sampling_ratio: int,
) -> Tensor:
    size = (pooled_height, pooled_width)
    # detectron2's heads may `view` the result, whatever the layout of the features.
    return rtkernels.roi_align_rotated(
        input, _in_radians(rois), size, spatial_scale, max(sampling_ratio, 0), aligned=True, clockwise=False
    ).contiguous()


def roi_align_rotated_backward(
    grad: Tensor,
    rois: Tensor,
    spatial_scale: float,
    pooled_height: int,
    pooled_width: int,
    batch_size: int,
    channels: int,
    height: int,
    width: int,
    sampling_ratio: int,
) -> Tensor:
    grad_input = grad.new_empty(batch_size, channels, height, width)
    settings = pooled_height, pooled_width, spatial_scale, max(sampling_ratio, 0)
    from rtkernels.ext import roi_align_rotated_backward as backward

    backward(grad, _in_radians(rois), grad_input, *settings, aligned=True, clockwise=False)
    return grad_input


def nms_rotated(dets: Tensor, scores: Tensor, iou_threshold: float) -> Tensor:
    return rtkernels.nms_rotated(_in_radians(dets), scores, iou_threshold, clockwise=False)[1]


def box_iou_rotated(boxes1: Tensor, boxes2: Tensor) -> Tensor:
    return rtkernels.box_iou_rotated(_in_radians(boxes1), _in_radians(boxes2), clockwise=False)


_OPERATORS = (roi_align_rotated_forward, roi_align_rotated_backward, nms_rotated, box_iou_rotated)
_TYPES = {"Tensor": "Tensor", "float": "float", "int": "SymInt"}


@functools.cache
def _library() -> torch.library.Library:
    library = torch.library.Library("detectron2", "FRAGMENT")
    for operator in _OPERATORS:
        name = operator.__name__
        if not hasattr(torch.ops.detectron2, name):
            # By hand, since torch 2.4 has no `infer_schema`.
            typed = [f"{_TYPES[p.annotation]} {p.name}" for p in signature(operator).parameters.values()]
            library.define(f"{name}({', '.join(typed)}) -> Tensor")
        with warnings.catch_warnings():
            # torch remarks on it when a real kernel is overridden, which is what `force` asks for.
            warnings.simplefilter("ignore")
            # Under "Tracer" too, or TorchScript would record detectron2's name, which no exporter knows.
            for key in ("CompositeImplicitAutograd", "Tracer"):
                library.impl(name, logged(f"detectron2.{name}", operator), key)
    return library


def register(*, force: bool) -> None:
    if force or not hasattr(torch.ops.detectron2, "nms_rotated"):
        _library()
        vars(torch.ops)["load_library"] = _load_library


def withdraw() -> None:
    """Make way for the real extension: it would abort the process on finding its operators defined."""
    _library.cache_clear()  # a library unregisters its operators when it is freed


def _defines_them(library: Path) -> bool:
    with (
        suppress(OSError, ValueError),  # torch reports a file that will not open
        library.open("rb") as file,
        mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content,
    ):
        return content.find(b"detectron2") >= 0 and content.find(b"nms_rotated") >= 0
    return False


def _load_library(path: Any) -> None:
    """`torch.ops.load_library`, which is the other way for the real operators to arrive."""
    if _defines_them(Path(path)):
        withdraw()
    try:
        type(torch.ops).load_library(torch.ops, path)
    finally:
        register(force=False)
