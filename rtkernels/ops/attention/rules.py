"""Deformable attention's arguments: what is valid, and what the kernels are specialised on."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from functools import lru_cache
from typing import Any, Generic

from typing_extensions import NamedTuple

from rtkernels.ops import checks
from rtkernels.ops.arguments import Sizes, T
from rtkernels.ops.checks import (
    Described,
    Description,
    expect_at_most,
    expect_floats,
    expect_shape,
    wrong_shape,
)
from rtkernels.ops.sampling.filters import BILINEAR, DISCRETE, Filter
from rtkernels.runtime.arrays import CPU, Array

MAX_POINTS = 512  # of one head, over all levels
METHODS = {"bilinear": BILINEAR, "discrete": DISCRETE}
# The arrays that have gradients, in the order in which the backward operators take `needs` and give results.
PLAIN_INPUTS = "value", "sampling_locations", "attention_weights"
FUSED_INPUTS = "value", "sampling_offsets", "attention_logits", "reference_points"


class PlainArgs(NamedTuple, Generic[T]):
    value: T
    spatial_shapes: T | None
    level_sizes: Sizes  # height, width, height, width... if there is no `spatial_shapes`
    sampling_locations: T
    attention_weights: T
    points_per_level: tuple[int, ...] = ()  # empty if it was not given
    method: str = "bilinear"

    @property
    def points(self) -> tuple[int, ...]:
        """Of each level."""
        shape = self.sampling_locations.shape
        return self.points_per_level or (shape[4],) * shape[3]


class FusedArgs(NamedTuple, Generic[T]):
    value: T
    spatial_shapes: T | None
    level_sizes: Sizes
    reference_points: T
    sampling_offsets: T
    attention_logits: T

    def plain(self, locations: Any, weights: Any) -> PlainArgs[T]:
        return PlainArgs(self.value, self.spatial_shapes, self.level_sizes, locations, weights)


class PlainBackwardArgs(NamedTuple, Generic[T]):
    grad_output: T
    needs: tuple[bool, ...]
    forward: PlainArgs[T]


class FusedBackwardArgs(NamedTuple, Generic[T]):
    grad_output: T
    needs: tuple[bool, ...]
    forward: FusedArgs[T]


class Form(NamedTuple):
    """What the kernels are specialised on. When fused, "locations" are offsets and "weights" are logits."""

    channels: int
    points: tuple[int, ...]  # per level
    filter: Filter
    value_dtype: str
    location_dtype: str
    weight_dtype: str
    reference_dtype: str
    reference_size: int  # 0 in the plain form; 2 for points, 4 for boxes
    real: str


class DenseInputs(NamedTuple):
    """Checked and contiguous inputs. Level sizes are in `sizes`, or else on the device in `shapes`."""

    form: Form
    value: Array
    sizes: tuple[int, ...] | None  # height, width, height, width...
    shapes: Array | None
    starts: Array | None  # a caller's own level starts, which the device must find equal to ours
    locations: Array
    weights: Array
    reference: Array | None
    # Where a backward pass may put the first three gradients. The caller's, and not yet cleared.
    destinations: Sequence[Array | None] = (None, None, None)


def make_points(points_per_level: Any) -> tuple[int, ...]:
    """From what users pass."""
    try:
        return () if points_per_level is None else tuple([operator.index(n) for n in points_per_level])
    except TypeError:
        raise TypeError(
            f"points_per_level is {points_per_level!r}; expected a sequence of integers"
        ) from None


@lru_cache(maxsize=256)
def checked_sizes(pixels: int, *sizes: int) -> tuple[int, ...]:
    pairs = list(zip(sizes[::2], sizes[1::2], strict=True))
    if min(sizes) < 0:
        raise ValueError(f"spatial_shapes is {pairs}; expected no negative size")
    expect_at_most("a side in spatial_shapes", max(sizes), checks.MAX_SIDE)
    total = sum(map(operator.mul, sizes[::2], sizes[1::2]))
    if total != pixels:
        raise ValueError(f"spatial_shapes {pairs} add up to {total} pixels; expected value's S = {pixels}")
    return sizes


def check_starts(starts: Sequence[int], sizes: Sequence[int]) -> None:
    areas = [height * width for height, width in zip(sizes[::2], sizes[1::2], strict=True)]
    expected = [sum(areas[:level]) for level in range(len(areas))]
    if list(starts) != expected:
        raise ValueError(
            f"level_start_index is {list(starts)}; expected {expected}, the levels one after another"
        )


def _check_levels(args: PlainArgs[Described] | FusedArgs[Described]) -> Any:
    """Returns L."""
    value, shapes, sizes = args.value, args.spatial_shapes, args.level_sizes
    if len(value.shape) != 4:
        raise wrong_shape("value", value, "[B, S, H, D]")
    expect_floats("value", value, value.device)
    expect_at_most("value's number of pixels S", value.shape[1], checks.MAX_PIXELS)
    expect_at_most("value's H*D", value.shape[2] * value.shape[3], checks.MAX_CHANNELS)
    if shapes is not None:
        if len(shapes.shape) != 2 or shapes.shape[1] != 2:
            raise wrong_shape("spatial_shapes", shapes, "[L, 2]")
        if "int" not in shapes.dtype:
            raise TypeError(f"spatial_shapes has dtype {shapes.dtype}; expected integers")
        if shapes.device not in (CPU, value.device):
            raise ValueError(
                f"spatial_shapes is on {shapes.device}; expected it on {value.device} or the CPU"
            )
    levels = len(sizes) // 2 if shapes is None else shapes.shape[0]
    if levels == 0:
        raise ValueError("spatial_shapes is empty; expected at least one level")
    expect_at_most("the number of levels in spatial_shapes", levels, checks.MAX_LEVELS)
    if shapes is None and all(isinstance(n, int) for n in (*sizes, value.shape[1])):
        checked_sizes(value.shape[1], *sizes)
    return levels


def _check_per_point(name: str, array: Described, value: Described, levels: int) -> Any:
    """Returns P."""
    if len(array.shape) != 6:
        raise wrong_shape(name, array, "[B, Q, H, L, P, 2]")
    _, queries, _, _, points, _ = array.shape
    expect_shape(
        name, array, "[B, Q, H, L, P, 2]", (value.shape[0], queries, value.shape[2], levels, points, 2)
    )
    expect_at_most(f"the number of points L*P in {name}", levels * points, MAX_POINTS)
    return points


def check_plain(args: PlainArgs[Described]) -> Description:
    value, locations, weights = args.value, args.sampling_locations, args.attention_weights
    levels, points_per_level = _check_levels(args), args.points_per_level
    expect_floats("sampling_locations", locations, value.device)
    expect_floats("attention_weights", weights, value.device)
    checks.expect_choice("method", args.method, METHODS)
    if not points_per_level:
        _check_per_point("sampling_locations", locations, value, levels)
        expect_shape("attention_weights", weights, "[B, Q, H, L, P]", locations.shape[:5])
        return _result(value, locations)
    if len(points_per_level) != levels or min(points_per_level) < 0:
        raise ValueError(
            f"points_per_level is {list(points_per_level)}; expected {levels} counts, none negative"
        )
    expect_at_most("the sum of points_per_level", sum(points_per_level), MAX_POINTS)
    if len(locations.shape) != 5:
        raise wrong_shape("sampling_locations", locations, "[B, Q, H, ΣP, 2] with points_per_level")
    shape = (value.shape[0], locations.shape[1], value.shape[2], sum(points_per_level))
    expect_shape("sampling_locations", locations, "[B, Q, H, ΣP, 2]", (*shape, 2))
    expect_shape("attention_weights", weights, "[B, Q, H, ΣP]", shape)
    return _result(value, locations)


def check_fused(args: FusedArgs[Described]) -> Description:
    value, reference, offsets = args.value, args.reference_points, args.sampling_offsets
    levels, logits = _check_levels(args), args.attention_logits
    expect_floats("reference_points", reference, value.device)
    expect_floats("sampling_offsets", offsets, value.device)
    expect_floats("attention_logits", logits, value.device)
    points = _check_per_point("sampling_offsets", offsets, value, levels)
    expect_shape("attention_logits", logits, "[B, Q, H, L*P]", (*offsets.shape[:3], levels * points))
    leading = (*offsets.shape[:2], levels)
    if not checks.same_sizes(reference.shape[:-1], leading) or reference.shape[-1] not in (2, 4):
        raise wrong_shape("reference_points", reference, f"[B, Q, L] = {list(leading)}, then 2 or 4")
    return _result(value, offsets)


def _result(value: Described, locations: Described) -> Description:
    images, _, heads, channels = value.shape
    return Description((images, locations.shape[1], heads * channels), value.dtype, value.device)
