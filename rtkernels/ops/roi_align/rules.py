"""Rotated RoIAlign's arguments: what is valid, and which layout the result has."""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

from rtkernels.ops import checks
from rtkernels.ops.checks import Described, Description, expect_at_most, expect_floats, wrong_shape
from rtkernels.ops.sampling.filters import Filter

MAX_OUTPUT_SIDE = 4096
MAX_SAMPLING_RATIO = 256
MAX_BOXES = 2**31 - 1
# Per axis, with a filter whose border repeats the map for ever, so that no sample can be skipped.
MAX_UNBOUNDED_SAMPLES = 2**14
_FEW_BOXES, _FEW_READS = 32, 1 << 16


class Pooling(NamedTuple):
    height: int
    width: int
    scales: tuple[float, ...]  # one per level
    sampling_ratio: int = 0
    aligned: bool = True
    clockwise: bool = False
    finest_scale: float = 56.0

    @property
    def samples(self) -> int:
        """In one box. With adaptive sampling this is a guess, for planning."""
        return self.height * self.width * (self.sampling_ratio**2 if self.sampling_ratio > 0 else 8)


class Form(NamedTuple):
    """What the kernels are specialised on, besides layout."""

    channels: int
    dtype: str
    roi_dtype: str
    real: str
    filter: Filter

    @property
    def reach(self) -> float:
        return max(self.filter.reach(self.filter.border_x), self.filter.reach(self.filter.border_y))


def make_pooling(
    output_size: Any, scales: Any, sampling_ratio: Any, aligned: Any, clockwise: Any, finest_scale: Any = 56.0
) -> Pooling:
    """From what users pass."""
    try:
        height, width = output_size if _is_pair(output_size) else (output_size, output_size)
        height, width = operator.index(height), operator.index(width)
    except (TypeError, ValueError):
        raise TypeError(f"output_size is {output_size!r}; expected an integer or (height, width)") from None
    if not isinstance(sampling_ratio, int) and not hasattr(sampling_ratio, "__index__"):
        raise TypeError(f"sampling_ratio is {sampling_ratio!r}; expected an integer")
    try:
        scales, finest_scale = tuple([float(scale) for scale in scales]), float(finest_scale)
    except (TypeError, ValueError):
        raise TypeError(
            f"spatial scales are {scales!r} and finest_scale {finest_scale!r}; expected numbers"
        ) from None
    return Pooling(
        height, width, scales, operator.index(sampling_ratio), bool(aligned), bool(clockwise), finest_scale
    )


def _is_pair(size: Any) -> bool:
    # torch.compile cannot trace `hasattr` on an integer that varies.
    return not isinstance(size, int) and (isinstance(size, (tuple, list)) or hasattr(size, "__iter__"))


def _check_pooling(pooling: Pooling, rois: Described, features: Sequence[Described]) -> None:
    if len(rois.shape) != 2 or rois.shape[1] != 6:
        raise wrong_shape("rois", rois, "[K, 6]: batch index, cx, cy, w, h, radians")
    expect_floats("rois", rois, features[0].device)
    expect_at_most("the number of rois", rois.shape[0], MAX_BOXES)
    if pooling.height < 1 or pooling.width < 1:
        raise ValueError(f"output_size is {(pooling.height, pooling.width)}; expected positive sizes")
    expect_at_most("a side of output_size", max(pooling.height, pooling.width), MAX_OUTPUT_SIDE)
    expect_at_most("sampling_ratio", pooling.sampling_ratio, MAX_SAMPLING_RATIO)
    if len(pooling.scales) != len(features):
        raise ValueError(
            f"spatial_scales has {len(pooling.scales)} entries; expected {len(features)}, one per level"
        )
    for scale in pooling.scales:
        if not -math.inf < scale < math.inf:
            raise ValueError(f"spatial_scale is {scale}; expected a finite number")
    if not 0 < pooling.finest_scale < math.inf:
        raise ValueError(f"finest_scale is {pooling.finest_scale}; expected a positive number")
    expect_at_most("the number of levels in features", len(features), checks.MAX_LEVELS)
    for _, channels, height, width in (feature.shape for feature in features):
        expect_at_most("a feature map's number of channels", channels, checks.MAX_CHANNELS)
        expect_at_most("a feature map's height", height, checks.MAX_SIDE)
        expect_at_most("a feature map's width", width, checks.MAX_SIDE)
        expect_at_most("a feature map's number of pixels", height * width, checks.MAX_PIXELS)


def check(features: Sequence[Described], rois: Described, pooling: Pooling) -> Description:
    if not features:
        raise ValueError("features is empty; expected at least one level")
    first = features[0]
    for level, feature in enumerate(features):
        name = f"features[{level}]" if len(features) > 1 else "input"
        if len(feature.shape) != 4:
            raise wrong_shape(name, feature, "[B, C, H, W]")
        expect_floats(name, feature, first.device)
        if level and not checks.same_sizes(feature.shape[:2], first.shape[:2]):
            raise wrong_shape(
                name, feature, f"[B, C] = {list(first.shape[:2])} as in features[0], then [H, W]"
            )
        if feature.dtype != first.dtype:
            raise TypeError(f"{name} has dtype {feature.dtype}; expected {first.dtype}, as features[0] has")
    _check_pooling(pooling, rois, features)
    shape = rois.shape[0], first.shape[1], pooling.height, pooling.width
    return Description(shape, first.dtype, first.device, strides_for(shape, is_channels_last(first)))


def is_small(features: Described, rois: Described, pooling: Pooling) -> bool:
    """Whether the CPU takes the boxes as they come, since sorting them would not pay."""
    reads = rois.shape[0] * pooling.samples * 4 * features.shape[1]
    return rois.shape[0] <= _FEW_BOXES and (is_channels_last(features) or reads < _FEW_READS)


def bad_roi(row: int, values: Sequence[float], images: int) -> ValueError:
    if all(map(math.isfinite, values)) and not -1 < values[0] < images:
        return ValueError(f"rois[{row}] has batch index {values[0]:g}; expected 0 <= index < {images}")
    if all(map(math.isfinite, values)):
        return ValueError(
            f"rois[{row}] is {list(values)}, too large: it must stay finite once scaled, and with a clamp, "
            f"wrap or reflect border the limit is {MAX_UNBOUNDED_SAMPLES} samples a side"
        )
    return ValueError(f"rois[{row}] is {list(values)}; expected finite numbers")


def is_channels_last(array: Described) -> bool:
    """Strides of axes of size 1 are ignored, since frameworks do not agree on them."""
    shape, strides = array.shape, array.strides
    return bool(strides and shape[1] != 1 and strides[1] == 1 and (shape[2] != 1 or shape[3] != 1))


def strides_for(shape: Sequence[Any], channels_last: bool) -> tuple[Any, ...]:
    _, channels, height, width = shape
    if channels_last:
        return height * width * channels, 1, width * channels, channels
    return channels * height * width, height * width, width, 1
