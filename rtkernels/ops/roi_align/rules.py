"""Rotated RoIAlign's arguments: what is valid, and which layout the result has."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, Generic

from typing_extensions import NamedTuple

from rtkernels.ops import checks
from rtkernels.ops.arguments import Sizes, T
from rtkernels.ops.checks import (
    Described,
    Description,
    expect_at_most,
    expect_floats,
    is_channels_last,
    strides_for,
    wrong_shape,
)
from rtkernels.ops.sampling.filters import Filter
from rtkernels.runtime.arrays import Array, Shape

MAX_OUTPUT_SIDE = 4096
MAX_SAMPLING_RATIO = 256
MAX_BOXES = 2**31 - 1
# Per axis, with a filter whose border repeats the map for ever, so that no sample can be skipped.
MAX_UNBOUNDED_SAMPLES = 2**14
_FEW_BOXES, _FEW_READS = 32, 1 << 16


class Pooling(NamedTuple):
    height: int
    width: int
    spatial_scales: tuple[float, ...]  # one per level
    sampling_ratio: int = 0
    aligned: bool = True
    clockwise: bool = False
    finest_scale: float = 56.0

    @property
    def size(self) -> tuple[int, int]:
        return self.height, self.width

    @property
    def sampling(self) -> tuple[int, bool, bool]:
        """In the order in which the kernels and the public functions take them."""
        return self.sampling_ratio, self.aligned, self.clockwise

    @property
    def samples(self) -> int:
        """In one box. With adaptive sampling this is a guess, for planning."""
        return self.height * self.width * (self.sampling_ratio**2 if self.sampling_ratio > 0 else 8)


class PoolArgs(NamedTuple, Generic[T]):
    features: Sequence[T]
    rois: T
    pooling: Pooling
    box_grad: bool = False


class FeatureBackwardArgs(NamedTuple, Generic[T]):
    grad_output: T
    rois: T
    sizes: Sizes  # the features' shapes, one after another
    channels_last: bool
    pooling: Pooling

    @property
    def shapes(self) -> tuple[Shape, ...]:
        return tuple([tuple(self.sizes[i : i + 4]) for i in range(0, len(self.sizes), 4)])


class BoxBackwardArgs(NamedTuple, Generic[T]):
    grad_output: T
    features: Sequence[T]
    rois: T
    pooling: Pooling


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


class Regions(NamedTuple):
    """What all three passes are given: the boxes, and the shapes and layout of the maps that they lie on."""

    form: Form
    rois: Array  # contiguous
    pooling: Pooling
    shapes: tuple[Shape, ...]
    channels_last: bool


def level_ratio(side: Any, finest_scale: Any) -> Any:
    """A box whose area is side² reads level floor(log2(this)), clamped to those there are."""
    return side / finest_scale + 1e-6


def level_of(side: Any, pooling: Pooling, as_integer: Callable[[Any], Any]) -> Any:
    """That level, for a number or for any library's array. A side of NaN gives the finest.

    It counts thresholds, since a logarithm can be wrong at a power of two. roi_lattice.cuh is the CUDA side.
    """
    ratio = level_ratio(side, pooling.finest_scale)
    steps = [as_integer(ratio >= 2.0**level) for level in range(1, len(pooling.spatial_scales))]
    return sum(steps[1:], steps[0]) if steps else as_integer(ratio < 0)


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
    if (count := len(pooling.spatial_scales)) != len(features):
        raise ValueError(f"spatial_scales has {count} entries; expected {len(features)}, one per level")
    for scale in pooling.spatial_scales:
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


def is_small(rois: Described, pooling: Pooling, channels: int, channels_last: bool) -> bool:
    """Whether the CPU takes the boxes as they come, since sorting them would not pay."""
    boxes = rois.shape[0]
    return boxes <= _FEW_BOXES and (channels_last or boxes * pooling.samples * 4 * channels < _FEW_READS)


def bad_roi(row: int, values: Sequence[float], images: int) -> ValueError:
    if all(map(math.isfinite, values)) and not -1 < values[0] < images:
        return ValueError(f"rois[{row}] has batch index {values[0]:g}; expected 0 <= index < {images}")
    if all(map(math.isfinite, values)):
        return ValueError(
            f"rois[{row}] is {list(values)}, too large: it must stay finite once scaled, and with a clamp, "
            f"wrap or reflect border the limit is {MAX_UNBOUNDED_SAMPLES} samples a side"
        )
    return ValueError(f"rois[{row}] is {list(values)}; expected finite numbers")
