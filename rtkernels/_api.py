"""The public functions. Each hands an operator and its arguments to the binding for their kind of array."""

from __future__ import annotations

import functools
import inspect
import sys
import threading
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any, Protocol, TypeVar

import numpy as np

import rtkernels.arrays.binding as ndarrays
from rtkernels.arrays.recording import recorded_last
from rtkernels.arrays.untraced import run_while_tracing
from rtkernels.ops import attention, boxes, deform_conv, polygons, roi_align
from rtkernels.ops.arguments import Args
from rtkernels.ops.attention.rules import METHODS, make_points
from rtkernels.ops.boxes.rules import MODES, make_threshold
from rtkernels.ops.checks import expect_choice
from rtkernels.ops.declaration import Operator
from rtkernels.ops.deform_conv.rules import make_steps
from rtkernels.ops.polygons import CONVEX_GIOU, CONVEX_IOU, POINTS_INSIDE, RECTANGLES
from rtkernels.ops.polygons.rules import HullArgs, InsideArgs, RectangleArgs
from rtkernels.ops.roi_align.rules import PoolArgs, make_pooling
from rtkernels.ops.sample import CORRELATE, GATHER, SPLAT, CorrelateArgs, GatherArgs, Where
from rtkernels.ops.sample import rules as sample_rules
from rtkernels.runtime import route, thread_routes

Tensor = TypeVar("Tensor")  # a torch tensor, a NumPy array or a CuPy array


class Binding(Protocol):
    """A module that runs any operator on one framework's arrays."""

    def call(self, operator: Operator[Args], arguments: Args) -> Any: ...

    def array_or_integers(self, name: str, pairs: Any) -> tuple[Any, tuple[int, ...]]: ...

    def kept_rows(self, boxes: Any, scores: Any, keep: Any) -> Any: ...


class _Chosen(threading.local):
    binding: Any = None


_chosen = _Chosen()


def _binding(array: Any) -> Binding:
    if _chosen.binding is not None:
        return _chosen.binding
    # While torch.compile traces, a NumPy array has this attribute too.
    if hasattr(type(array), "__torch_function__") and not isinstance(array, np.ndarray):
        import rtkernels.torch.binding as tensors  # torch.compile can follow this, and not importlib

        return tensors
    return ndarrays


def _functions_with(binding: Any, module: str) -> dict[str, Callable[..., Any]]:
    """The functions whose results' shapes are known in advance, as members of `module` on this binding."""

    def bound(function: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(function)
        def call(*args: Any, **kwargs: Any) -> Any:
            outer, _chosen.binding = _chosen.binding, binding
            try:
                return function(*args, **kwargs)
            finally:
                _chosen.binding = outer

        call.__module__ = module
        return call

    return {x.__name__: bound(x) for x in _public_functions() if x not in (backend, *_SELECTING)}


def _public_functions() -> list[Callable[..., Any]]:
    ours = [x for x in globals().values() if inspect.isfunction(x) and x.__globals__ is globals()]
    return [x for x in ours if not x.__name__.startswith("_")]


@run_while_tracing
def _prepare_for_blocks() -> None:
    """Lets a block reach the threads and the checkpoints that are started inside it."""
    thread_routes.install()
    if "torch" in sys.modules:
        from rtkernels.torch import checkpointing

        checkpointing.install()


def backend(name: str) -> AbstractContextManager[None]:
    """Within `with backend(name):`, calls and their backward passes use that backend.

    Args:
        name: "auto" follows the tensors' device. "emulator" runs the CUDA kernels on CPU arrays, slowly and
            with every access checked. "reference" is plain PyTorch.
    """
    _prepare_for_blocks()
    return route.choose(str(name))


def ms_deform_attn(
    value: Tensor,
    spatial_shapes: Any,
    sampling_locations: Tensor,
    attention_weights: Tensor,
    *,
    points_per_level: Sequence[int] | None = None,
    method: str = "bilinear",
) -> Tensor:
    """Multi-scale deformable attention: a weighted sum of samples from a feature pyramid.

    There are B images with S pixels on all their L levels, H heads of D channels, Q queries, and P points
    on each level.

    Args:
        value: [B, S, H, D], the levels flattened one after another.
        spatial_shapes: L pairs (height, width), as an integer array or a Python sequence.
        sampling_locations: [B, Q, H, L, P, 2], (x, y) from 0 to 1 across a level. Outside reads zero.
        attention_weights: [B, Q, H, L, P].
        points_per_level: L counts. Locations are then [B, Q, H, ΣP, 2] and weights [B, Q, H, ΣP].
        method: "bilinear", or "discrete" to read pixel trunc(location * size + 0.5), clamped.

    Returns:
        [B, Q, H * D], in value's dtype.
    """
    binding, points = _binding(value), make_points(points_per_level)
    method = expect_choice("method", method, METHODS)
    shapes, sizes = binding.array_or_integers("spatial_shapes", spatial_shapes)
    args = attention.PlainArgs(value, shapes, sizes, sampling_locations, attention_weights, points, method)
    return binding.call(attention.PLAIN, args)


def ms_deform_attn_fused(
    value: Tensor,
    spatial_shapes: Any,
    reference_points: Tensor,
    sampling_offsets: Tensor,
    attention_logits: Tensor,
) -> Tensor:
    """`ms_deform_attn` with the softmax and the offsets inside the kernel.

    Args:
        value: [B, S, H, D].
        spatial_shapes: L pairs (height, width).
        reference_points: [B, Q, L, 2], where location = point + offset / (width, height); or boxes
            [B, Q, L, 4], where location = centre + offset / P * size / 2.
        sampling_offsets: [B, Q, H, L, P, 2].
        attention_logits: [B, Q, H, L * P].

    Returns:
        [B, Q, H * D], in value's dtype.
    """
    binding = _binding(value)
    shapes, sizes = binding.array_or_integers("spatial_shapes", spatial_shapes)
    args = attention.FusedArgs(value, shapes, sizes, reference_points, sampling_offsets, attention_logits)
    return binding.call(attention.FUSED, args)


def deform_conv2d(
    input: Tensor,
    offset: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: int | Sequence[int] = 1,
    padding: int | Sequence[int] = 0,
    dilation: int | Sequence[int] = 1,
    mask: Tensor | None = None,
) -> Tensor:
    """A convolution whose taps are moved by `offset` and read bilinearly, as torchvision's.

    Args:
        input: [B, C, H, W]. Channels-last input gives channels-last output. Outside reads zero.
        offset: [B, G * kh * kw * 2, Ho, Wo], for G offset groups: (dy, dx) in pixels, taps row by row.
        weight: [O, C / groups, kh, kw].
        bias: [O].
        stride: an integer, or (height, width).
        padding: the zeros on each side; an integer, or (height, width).
        dilation: the distance between taps; an integer, or (height, width).
        mask: [B, G * kh * kw, Ho, Wo], a factor for each read. With it this is v2, without it v1.

    Returns:
        [B, O, Ho, Wo], in input's dtype.
    """
    args = deform_conv.ConvolveArgs(input, offset, weight, bias, mask, *make_steps(stride, padding, dilation))
    return _binding(input).call(deform_conv.CONVOLVE, args)


def roi_align_rotated(
    input: Tensor,
    rois: Tensor,
    output_size: int | Sequence[int],
    spatial_scale: float = 1.0,
    sampling_ratio: int = 0,
    aligned: bool = True,
    clockwise: bool = False,
    *,
    box_grad: bool = False,
) -> Tensor:
    """Cuts rotated boxes out of a feature map, averaging bilinear samples in each bin.

    Args:
        input: [B, C, H, W]. Channels-last input gives channels-last output, and is the fastest.
        rois: [K, 6]: batch index, cx, cy, w, h, radians.
        output_size: an integer, or (height, width).
        spatial_scale: takes the boxes' coordinates to the map's.
        sampling_ratio: samples per bin and axis; 0 takes ceil(bin size).
        aligned: pixel centres lie at half-integers. Otherwise at integers, and w and h are at least 1.
        clockwise: a positive angle turns the box clockwise, with y pointing down.
        box_grad: also give the boxes' centres, sizes and angles a gradient.

    Returns:
        [K, C, height, width], in input's dtype.
    """
    pooling = make_pooling(output_size, [spatial_scale], sampling_ratio, aligned, clockwise)
    return _binding(input).call(roi_align.POOL, PoolArgs([input], rois, pooling, bool(box_grad)))


def multi_level_roi_align_rotated(
    features: Sequence[Tensor],
    rois: Tensor,
    output_size: int | Sequence[int],
    spatial_scales: Sequence[float],
    sampling_ratio: int = 0,
    aligned: bool = True,
    clockwise: bool = False,
    *,
    finest_scale: float = 56,
    box_grad: bool = False,
) -> Tensor:
    """`roi_align_rotated` over a feature pyramid, finest level first, with one scale per level.

    The arguments that are not listed here are those of `roi_align_rotated`.

    Args:
        features: one [B, C, H, W] for each level, all with the same B, C and dtype.
        rois: [K, 6]: batch index, cx, cy, w, h, radians.
        spatial_scales: for each level, the factor that takes the boxes' coordinates to its own.
        finest_scale: a box reads level `floor(log2(sqrt(w * h) / finest_scale + 1e-6))`, clamped to those
            that there are.

    Returns:
        [K, C, height, width], in the dtype and layout of the first level.
    """
    if not isinstance(features, (list, tuple)):
        raise TypeError(f"features is a {type(features).__name__}; expected a list or tuple of feature maps")
    pooling = make_pooling(output_size, spatial_scales, sampling_ratio, aligned, clockwise, finest_scale)
    binding = _binding(features[0] if features else rois)
    return binding.call(roi_align.POOL, PoolArgs(list(features), rois, pooling, bool(box_grad)))


def sample(
    value: Tensor,
    points: Tensor,
    weights: Tensor | None = None,
    *,
    origin: Tensor | None = None,
    batch: Tensor | None = None,
    method: str = "linear",
    border: str | Sequence[str] = "zeros",
) -> Tensor:
    """A weighted sum of interpolated reads, in one, two or three dimensions.

    Args:
        value: [B, *space, G, D]: N space axes, and G groups of D channels.
        points: [B, *out, G, P, N], in pixels, x first. Whole numbers lie on pixel centres, and a point
            that is not finite reads nothing. G may be 1 for all groups.
        weights: broadcasts to [B, *out, G, P]. None is the mean over P.
        origin: broadcasts to `points`, and is added to them in float32 or wider.
        batch: [K] integers. Row k of `points` and of the result then belongs to image batch[k].
        method: "linear", "nearest" (floor(x + 0.5)) or "cubic" (Keys, a = -3/4).
        border: what a pixel outside the map reads: "zeros", "clamp", "wrap" or "reflect" (about the
            map's outer edge); or one per axis, x first.

    Returns:
        [B, *out, G, D], in value's dtype.
    """
    where = Where(points, weights, origin, batch, None, *sample_rules.make_reading(method, border))
    return _binding(value).call(GATHER, GatherArgs(value, where))


def splat(
    values: Tensor,
    points: Tensor,
    size: int | Sequence[int],
    weights: Tensor | None = None,
    *,
    origin: Tensor | None = None,
    batch: Tensor | None = None,
    batch_size: int | None = None,
    method: str = "linear",
    border: str | Sequence[str] = "zeros",
) -> Tensor:
    """Adds each row to a map of zeros, at its points. It is the transpose of `sample` in its value.

    Args:
        values: [B, *out, G, D].
        points: [B, *out, G, P, N], in pixels, x first. A point that is not finite adds nothing.
        size: the map's N sides in the order of its axes, such as (height, width).
        weights: broadcasts to [B, *out, G, P]. None gives each point 1 / P.
        origin: broadcasts to `points`, and is added to them in float32 or wider.
        batch: [K] integers. Row k of `values` and `points` then goes to image batch[k].
        batch_size: the number of images in the result. `batch` needs it.
        method: "linear", "nearest" or "cubic", as in `sample`.
        border: "zeros" drops what falls outside the map. "clamp", "wrap" and "reflect" add it to the
            pixel that `sample` would read there. Or one per axis, x first.

    Returns:
        [B, *size, G, D], in values' dtype.
    """
    where = Where(points, weights, origin, batch, None, *sample_rules.make_reading(method, border))
    return _binding(values).call(SPLAT, sample_rules.make_splat(values, size, batch_size, where))


def correlate(
    query: Tensor,
    value: Tensor,
    points: Tensor,
    *,
    origin: Tensor | None = None,
    batch: Tensor | None = None,
    method: str = "linear",
    border: str | Sequence[str] = "zeros",
) -> Tensor:
    """Each row's dot product with what each of its points reads. It is `sample`'s transpose in its weights.

    Args:
        query: [B, *out, G, D].
        value: [B, *space, G, D].
        points: [B, *out, G, P, N], in pixels, x first. G may be 1 for all groups.
        origin: broadcasts to `points`, and is added to them in float32 or wider.
        batch: [K] integers. Row k of `query`, `points` and the result then belongs to image batch[k].
        method: "linear", "nearest" or "cubic", as in `sample`.
        border: "zeros", "clamp", "wrap" or "reflect", as in `sample`.

    Returns:
        [B, *out, G, P], in query's dtype. The products are summed over D, and not scaled.
    """
    where = Where(points, None, origin, batch, None, *sample_rules.make_reading(method, border))
    return _binding(query).call(CORRELATE, CorrelateArgs(query, value, where))


def box_iou_rotated(
    bboxes1: Tensor, bboxes2: Tensor, mode: str = "iou", aligned: bool = False, clockwise: bool = True
) -> Tensor:
    """The overlap of rotated boxes, from 0 to 1.

    A box whose width or height is not positive, or that holds a NaN or an infinity, overlaps nothing.

    Args:
        bboxes1: [N, 5]: cx, cy, w, h, radians.
        bboxes2: [M, 5].
        mode: "iou" divides the intersection by the union, "iof" by the area of the box from `bboxes1`.
        aligned: compare each box only with the one in the same row. Only this form has gradients.
        clockwise: a positive angle turns the box clockwise, with y pointing down.

    Returns:
        [N, M], or [N] if `aligned`, in bboxes1's dtype.
    """
    args = boxes.IouArgs(bboxes1, bboxes2, expect_choice("mode", mode, MODES), bool(aligned), bool(clockwise))
    return _binding(bboxes1).call(boxes.IOU, args)


def nms_rotated(
    dets: Tensor, scores: Tensor, iou_threshold: float, labels: Tensor | None = None, clockwise: bool = True
) -> tuple[Tensor, Tensor]:
    """Greedy non-maximum suppression of rotated boxes. On equal scores the lower index wins.

    Args:
        dets: [N, 5]: cx, cy, w, h, radians.
        scores: [N].
        iou_threshold: a box goes if its IoU with a better one that stays is strictly above this.
        labels: [N]. Boxes suppress only those with the same label.
        clockwise: a positive angle turns the box clockwise, with y pointing down.

    Returns:
        The boxes that stay with their scores, [n, 6], and their int64 indices, [n]; best first.
    """
    binding, threshold = _binding(dets), make_threshold(iou_threshold)
    keep = binding.call(boxes.NMS, boxes.NmsArgs(dets, scores, threshold, labels, bool(clockwise)))
    return binding.kept_rows(dets, scores, keep), recorded_last(keep)


def box_iou_quadri(bboxes1: Tensor, bboxes2: Tensor, mode: str = "iou", aligned: bool = False) -> Tensor:
    """The overlap of quadrilaterals, in either winding, convex or not; from 0 to 1.

    One whose sides cross is taken as the convex one with the same corners. One that has no area, or that
    holds a NaN or an infinity, overlaps nothing.

    Args:
        bboxes1: [N, 8]: x1, y1, ..., x4, y4.
        bboxes2: [M, 8].
        mode: "iou" divides the intersection by the union, "iof" by the area of the one from `bboxes1`.
        aligned: compare each only with the one in the same row. Only this form has gradients.

    Returns:
        [N, M], or [N] if `aligned`, in bboxes1's dtype.
    """
    args = polygons.QuadriIouArgs(bboxes1, bboxes2, expect_choice("mode", mode, MODES), bool(aligned))
    return _binding(bboxes1).call(polygons.IOU, args)


def nms_quadri(
    dets: Tensor, scores: Tensor, iou_threshold: float, labels: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """Greedy non-maximum suppression of quadrilaterals. On equal scores the lower index wins.

    Args:
        dets: [N, 8], as for `box_iou_quadri`.
        scores: [N].
        iou_threshold: one goes if its IoU with a better one that stays is strictly above this.
        labels: [N]. They suppress only those with the same label.

    Returns:
        Those that stay with their scores, [n, 9], and their int64 indices, [n]; best first.
    """
    binding, threshold = _binding(dets), make_threshold(iou_threshold)
    keep = binding.call(polygons.NMS, polygons.QuadriNmsArgs(dets, scores, threshold, labels))
    return binding.kept_rows(dets, scores, keep), recorded_last(keep)


# These four serve the stand-ins for mmcv, and are not public. ops/polygons says what they compute.


def _convex_iou(pointsets: Tensor, polygons: Tensor) -> Tensor:
    return _binding(pointsets).call(CONVEX_IOU, HullArgs(pointsets, polygons))


def _convex_giou(pointsets: Tensor, polygons: Tensor) -> Tensor:
    return _binding(pointsets).call(CONVEX_GIOU, HullArgs(pointsets, polygons))


def _min_area_polygons(pointsets: Tensor) -> Tensor:
    return _binding(pointsets).call(RECTANGLES, RectangleArgs(pointsets))


def _points_in_polygons(points: Tensor, polygons: Tensor) -> Tensor:
    return _binding(points).call(POINTS_INSIDE, InsideArgs(points, polygons))


_SELECTING = nms_rotated, nms_quadri  # the length of their results depends on the data

for _function in _public_functions():
    _function.__module__ = "rtkernels"  # the name that pickles store
