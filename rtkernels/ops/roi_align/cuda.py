"""Launches cuda_src/roi_forward.cu, roi_backward.cu and roi_box_backward.cu."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import cache, lru_cache
from typing import Any, NamedTuple

from rtkernels.ops.roi_align import rules
from rtkernels.ops.roi_align.rules import Form, Pooling
from rtkernels.ops.sampling import cuda as sampling
from rtkernels.ops.tuning import launch_table
from rtkernels.runtime.arrays import Array, Shape
from rtkernels.runtime.host import Host
from rtkernels.runtime.launch import Kernel, blocks_for
from rtkernels.runtime.route import Variant
from rtkernels.runtime.source import C_TYPES

_TRANSPOSE_TILE, _TRANSPOSE_THREADS = 32, (32, 8)


class Plan(NamedTuple):
    kernel: Kernel
    threads: int
    spans: int
    least_blocks: int


@lru_cache(maxsize=1024)
def plan(
    name: str,
    form: Form,
    levels: int,
    alignment: int,
    planar_maps: bool,
    planar_bins: bool,
    variant: Variant,
    sink: str = "",
) -> Plan:
    table = launch_table(variant)
    threads = table["roi_forward_threads" if name == "roi_forward" else "roi_backward_threads"]
    # Atomics want a long run of one pixel's channels, whatever the layout of the bins.
    lanes = 1 if planar_maps else table["roi_planar_lanes" if planar_bins and not sink else "roi_lanes"]
    strip = sampling.strip_for(form.channels, form.dtype, alignment, lanes, 4 if sink else 8)
    macros = {
        "FEATURE_T": C_TYPES[form.dtype],
        "ROI_T": C_TYPES[form.roi_dtype],
        "REAL_T": C_TYPES[form.real],
        "CHANNELS": form.channels,
        "LEVELS": levels,
        "PLANAR_MAPS": planar_maps,
        "PLANAR_BINS": planar_bins,
        "REACH": int(form.reach) if math.isfinite(form.reach) else -1,
        "MAX_UNBOUNDED_SAMPLES": rules.MAX_UNBOUNDED_SAMPLES,
        "THREADS": threads,
        **strip.macros(),
        **form.filter.macros(),
        **({"SINK": sink} if sink else {}),
    }
    spans = blocks_for(form.channels, strip.channels)
    return Plan(Kernel(f"{name}.cu", name, macros, variant), threads, spans, table["roi_least_blocks"])


@cache
def transpose_kernel(destination: str, source: str) -> Kernel:
    return Kernel("transpose.cu", "transpose", {"TO_T": C_TYPES[destination], "FROM_T": C_TYPES[source]})


def _transposed(host: Host, array: Array, shape: Shape, dtype: str, to_channels_last: bool) -> Array:
    """`shape` is [B, C, H, W], however `array` lies."""
    images, channels, pixels = shape[0], shape[1], shape[2] * shape[3]
    result = host.empty(shape, dtype, rules.strides_for(shape, to_channels_last))
    blocks = images * blocks_for(channels, _TRANSPOSE_TILE) * blocks_for(pixels, _TRANSPOSE_TILE)
    sides = (channels, pixels) if to_channels_last else (pixels, channels)
    transpose_kernel(dtype, array.dtype).launch(host, blocks, _TRANSPOSE_THREADS, result, array, *sides)
    return result


def _launch(
    host: Host,
    chosen: Plan,
    splits: bool,
    rois: Array,
    pooling: Pooling,
    shapes: Sequence[Shape],
    *arrays: Any,
) -> None:
    boxes = rois.shape[0]
    grid = boxes, min(chosen.spans, blocks_for(chosen.least_blocks, boxes), 65535) if splits else 1
    sides = tuple([shape[2] for shape in shapes]), tuple([shape[3] for shape in shapes])
    settings = pooling.scales, shapes[0][0], *pooling[:2], *pooling[3:]
    chosen.kernel.launch(host, grid, chosen.threads, rois, *sides, *settings, *arrays)


def _read(
    host: Host,
    name: str,
    form: Form,
    features: Sequence[Array],
    rois: Array,
    pooling: Pooling,
    channels_last: bool,
    *arrays: Array,
) -> None:
    """Launches a kernel that reads the features. NCHW maps are transposed first unless the boxes are few."""
    shapes = [feature.shape for feature in features]
    touches = rois.shape[0] * pooling.height * pooling.width * 16
    planar_maps = not channels_last and 2 * touches < sum(shape[0] * shape[2] * shape[3] for shape in shapes)
    if not channels_last and not planar_maps:
        features = [_transposed(host, feature, feature.shape, form.dtype, True) for feature in features]
    alignment = sampling.alignment(*features, arrays[0])
    chosen = plan(name, form, len(features), alignment, planar_maps, not channels_last, host.variant)
    _launch(host, chosen, name == "roi_forward", rois, pooling, shapes, features, *arrays)


def forward(
    host: Host,
    form: Form,
    features: Sequence[Array],
    rois: Array,
    pooling: Pooling,
    channels_last: bool,
    out: Array,
) -> None:
    _read(host, "roi_forward", form, features, rois, pooling, channels_last, out)


def backward(
    host: Host,
    form: Form,
    grad_output: Array,
    planar: bool,
    rois: Array,
    pooling: Pooling,
    shapes: Sequence[Shape],
    channels_last: bool,
) -> list[Array]:
    def launch(sink: str, *targets: Any) -> None:
        alignment = sampling.alignment(grad_output)
        chosen = plan("roi_backward", form, len(shapes), alignment, False, planar, host.variant, sink)
        _launch(host, chosen, True, rois, pooling, shapes, grad_output, *targets)

    most_terms = rois.shape[0] * pooling.height * pooling.width * form.filter.taps**2
    sums = sampling.accumulate(host, [(b, h, w, c) for b, c, h, w in shapes], form.real, most_terms, launch)
    if channels_last:
        dense = [host.dense(total, form.dtype) for total in sums]
        return [
            total.view(shape, rules.strides_for(shape, True))
            for total, shape in zip(dense, shapes, strict=True)
        ]
    return [
        _transposed(host, total, shape, form.dtype, False) for total, shape in zip(sums, shapes, strict=True)
    ]


def box_backward(
    host: Host,
    form: Form,
    grad_output: Array,
    features: Sequence[Array],
    rois: Array,
    pooling: Pooling,
    channels_last: bool,
) -> Array:
    out = host.empty(rois.shape, rois.dtype)
    _read(host, "roi_box_backward", form, features, rois, pooling, channels_last, grad_output, out)
    return out
