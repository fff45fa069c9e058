"""The arguments of rotated IoU and NMS: what is valid, and what a threshold means."""

from __future__ import annotations

import math
from functools import lru_cache
from typing import Any, Generic

import numpy as np
from typing_extensions import NamedTuple

from rtkernels.ops.arguments import T
from rtkernels.ops.checks import (
    Described,
    Description,
    expect_at_most,
    expect_choice,
    expect_floats,
    expect_gradient_of,
    expect_shape,
    like,
    wrong_shape,
)
from rtkernels.runtime.arrays import FLOATS, Array

MODES = ("iou", "iof")
MAX_BOXES = 2**31 - 1

# Sine and cosine are our own, because those of CUDA and the C library differ in the last bit.
# A quarter turn in three parts, the first two so short that their multiples are exact up to OWN_ANGLES.
QUARTER_TURN = (1.5707963267341256, 6.077100506303966e-11, 2.0222662487959506e-21)
OWN_ANGLES = 2.0**20
# Widens a box's upright bounds past their rounding error, so that they never decide a result.
BOUNDS_SLACK = 1 + 2.0**-30


class IouArgs(NamedTuple, Generic[T]):
    bboxes1: T
    bboxes2: T
    mode: str
    aligned: bool
    clockwise: bool = True


class IouBackwardArgs(NamedTuple, Generic[T]):
    grad_output: T
    bboxes1: T
    bboxes2: T
    mode: str
    clockwise: bool = True


class NmsArgs(NamedTuple, Generic[T]):
    dets: T
    scores: T
    iou_threshold: float
    labels: T | None
    clockwise: bool = True


class Pairs(NamedTuple):
    """Contiguous shapes to compare, as the passes take them."""

    first: Array
    second: Array
    over_first: bool = False  # the shared area is divided by the first's, and not by the union
    clockwise: bool = True


class Row(NamedTuple):
    """The numbers that make one shape."""

    width: int
    meaning: str

    def check(self, name: str, boxes: Described, device: str) -> None:
        if len(boxes.shape) != 2 or boxes.shape[1] != self.width:
            raise wrong_shape(name, boxes, f"[N, {self.width}]: {self.meaning}")
        expect_floats(name, boxes, device)
        expect_at_most(f"the number of boxes in {name}", boxes.shape[0], MAX_BOXES)


BOX = Row(5, "cx, cy, w, h, radians")


def check_iou(args: IouArgs[Described], row: Row = BOX) -> Description:
    first, second, aligned = args.bboxes1, args.bboxes2, args.aligned
    expect_choice("mode", args.mode, MODES)
    row.check("bboxes1", first, first.device)
    row.check("bboxes2", second, first.device)
    if aligned:
        expect_shape("bboxes2", second, f"with aligned=True that of bboxes1, [N, {row.width}]", first.shape)
    shape = first.shape[:1] if aligned else (first.shape[0], second.shape[0])
    return Description(shape, first.dtype, first.device)


def check_iou_backward(args: IouBackwardArgs[Described], row: Row = BOX) -> list[Description]:
    expect_gradient_of(check_iou(IouArgs(args.bboxes1, args.bboxes2, args.mode, True), row), args.grad_output)
    return [like(args.bboxes1), like(args.bboxes2)]


def mode_of_flag(flag: int) -> str:
    """From what mmcv passes."""
    if flag not in (0, 1):
        raise ValueError(f"mode_flag is {flag!r}; expected 0 (IoU) or 1 (IoF)")
    return MODES[int(flag)]


def make_threshold(threshold: Any) -> float:
    """From what users pass."""
    if isinstance(threshold, (int, float)) or hasattr(threshold, "__float__"):
        return float(threshold)
    raise TypeError(f"iou_threshold is {threshold!r}; expected a number")


def check_nms(args: NmsArgs[Described], row: Row = BOX) -> Description:
    boxes, scores, labels = args.dets, args.scores, args.labels
    row.check("dets", boxes, boxes.device)
    expect_shape("scores", scores, "[N]", boxes.shape[:1])
    expect_floats("scores", scores, boxes.device)
    if args.iou_threshold != args.iou_threshold:
        raise ValueError("iou_threshold is nan; expected a number")
    if labels is not None:
        expect_shape("labels", labels, "[N]", boxes.shape[:1])
        if not labels.dtype.startswith(("int", "uint", "bool", *FLOATS)):
            raise TypeError(f"labels has dtype {labels.dtype}; expected integers or floats")
        if labels.device != boxes.device:
            raise ValueError(f"labels is on {labels.device}; expected it on {boxes.device}, with dets")
    return Description((None,), "int64", boxes.device)  # its length depends on the data


@lru_cache(maxsize=64)
def cut_for(threshold: float, dtype: str) -> float:
    """The float64 IoU above which a box of this dtype is suppressed.

    Below float64, IoU and threshold are compared as float32. So NMS agrees with `box_iou_rotated(...) >
    threshold`, and with an ONNX node, whose threshold is a float32.
    """
    if dtype == "float64" or not 0 <= threshold < 1:
        return threshold
    rounded = np.float32(threshold)
    halfway = (float(rounded) + float(np.nextafter(rounded, np.float32(2)))) / 2
    return halfway if np.float32(halfway) == rounded else math.nextafter(halfway, 0)
