"""Launches cuda_src/roi_*.cu."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import cache, lru_cache
from typing import Any, NamedTuple

from rtkernels.ops.roi_align import rules
from rtkernels.ops.roi_align.rules import Form, Pooling
from rtkernels.ops.sampling import cuda as sampling
from rtkernels.ops.tuning import launch_table
from rtkernels.runtime.arrays import ITEMSIZE, Array, Shape
from rtkernels.runtime.host import Host
from rtkernels.runtime.launch import Kernel, blocks_for
from rtkernels.runtime.route import Variant
from rtkernels.runtime.source import C_TYPES

_WARP, _MOST_ROWS = 32, 65535  # threads, and blocks along a grid's y
_PATCH_SIDE = 4
_LATTICE_WORDS = 32  # room for a Lattice of roi_lattice.cuh, in any dtype
_TRANSPOSE_TILE, _TRANSPOSE_THREADS = 32, (32, 8)


class Plan(NamedTuple):
    kernel: Kernel
    threads: int
    spans: int


def _lattice_macros(form: Form, levels: int) -> dict[str, object]:
    return {
        "ROI_T": C_TYPES[form.roi_dtype],
        "REAL_T": C_TYPES[form.real],
        "LEVELS": levels,
        "REACH": int(form.reach) if math.isfinite(form.reach) else -1,
        "MAX_UNBOUNDED_SAMPLES": rules.MAX_UNBOUNDED_SAMPLES,
        "LATTICE_WORDS": _LATTICE_WORDS,
    }


def _plan(
    name: str, form: Form, levels: int, variant: Variant, strip: sampling.Strip, shape: str, **others: object
) -> Plan:
    """`shape` names the kernel whose block shape this one has."""
    table = launch_table(variant)
    threads = table[f"{shape}_threads"]
    macros = {
        **_lattice_macros(form, levels),
        "FEATURE_T": C_TYPES[form.dtype],
        "CHANNELS": form.channels,
        **sampling.block_macros(threads, table[f"{shape}_resident"], form.real),
        **strip.macros(),
        **form.filter.macros(),
        **others,
    }
    return Plan(
        Kernel(f"{name}.cu", name, macros, variant), threads, blocks_for(form.channels, strip.channels)
    )


@lru_cache(maxsize=1024)
def read_plan(
    name: str, form: Form, levels: int, alignment: int, planar_maps: bool, planar_bins: bool, variant: Variant
) -> Plan:
    """For roi_forward and roi_box_backward."""
    lanes = 1 if planar_maps else launch_table(variant)["roi_planar_lanes" if planar_bins else "roi_lanes"]
    strip = sampling.strip_for(form.channels, form.dtype, alignment, lanes)
    return _plan(
        name, form, levels, variant, strip, "roi_forward", PLANAR_MAPS=planar_maps, PLANAR_BINS=planar_bins
    )


@lru_cache(maxsize=1024)
def backward_plan(
    form: Form, levels: int, alignment: int, planar_maps: bool, dtype: str, variant: Variant
) -> Plan:
    """A whole warp shares the channels, and each thread sums its own for 16 pixels."""
    table = launch_table(variant)
    most = max(1, table["roi_backward_channels"] * 4 // ITEMSIZE[form.real])
    held = min(most, blocks_for(form.channels, _WARP))
    width = max(1, min(held & -held, alignment // ITEMSIZE[form.dtype], form.channels & -form.channels, 4))
    others = {"PLANAR_MAPS": planar_maps, "OUT_T": C_TYPES[dtype], "BINS_AT_ONCE": table["roi_backward_bins"]}
    strip = sampling.Strip(width, _WARP, held // width)
    return _plan("roi_backward", form, levels, variant, strip, "roi_backward", **others)


@lru_cache(maxsize=256)
def lay_out_kernel(form: Form, levels: int, variant: Variant) -> Kernel:
    return Kernel("roi_lay_out.cu", "roi_lay_out", _lattice_macros(form, levels), variant)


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


def _sides(shapes: Sequence[Shape]) -> tuple[list[int], list[int]]:
    return [shape[2] for shape in shapes], [shape[3] for shape in shapes]


def _box_arguments(rois: Array, pooling: Pooling, shapes: Sequence[Shape]) -> tuple[Any, ...]:
    return rois, *_sides(shapes), pooling.scales, shapes[0][0], *pooling[:2], *pooling[3:]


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
    kernel, threads, spans = read_plan(
        name, form, len(features), alignment, planar_maps, not channels_last, host.variant
    )
    wanted = blocks_for(launch_table(host.variant)["roi_least_blocks"], rois.shape[0])
    grid = rois.shape[0], min(spans, wanted, _MOST_ROWS) if name == "roi_forward" else 1
    kernel.launch(host, grid, threads, *_box_arguments(rois, pooling, shapes), features, *arrays)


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


def _laid_out(host: Host, form: Form, rois: Array, pooling: Pooling, shapes: Sequence[Shape]) -> list[Array]:
    """The tables of roi_lay_out.cu."""
    boxes = rois.shape[0]
    tables = [
        host.empty((boxes, _LATTICE_WORDS), "int64"),
        host.empty((boxes,), "int32"),
        host.empty((boxes, 4), "float32"),
        host.empty((blocks_for(boxes, _WARP),), "uint32"),
    ]
    kernel = lay_out_kernel(form, len(shapes), host.variant)
    kernel.launch(
        host, blocks_for(boxes, _WARP), _WARP, *_box_arguments(rois, pooling, shapes), boxes, *tables
    )
    return tables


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
    if planar:
        grad_output = _transposed(host, grad_output, grad_output.shape, form.dtype, True)
    layout = form, len(shapes), sampling.alignment(grad_output), not channels_last
    kernel, threads, spans = backward_plan(*layout, form.dtype, host.variant)
    images, boxes, warps = shapes[0][0], rois.shape[0], threads // _WARP
    blocks = images * sum(
        blocks_for(h, _PATCH_SIDE) * blocks_for(w, _PATCH_SIDE * warps) for *_, h, w in shapes
    )
    wanted = launch_table(host.variant)["roi_least_warps"] // max(1, blocks * warps * spans)
    slices = max(1, min(wanted, boxes // _WARP, _MOST_ROWS))
    sums = gradients = [host.empty(s, form.dtype, rules.strides_for(s, channels_last)) for s in shapes]
    if slices > 1:
        kernel = backward_plan(*layout, form.real, host.variant).kernel
        sums = [host.empty((slices, gradient.size), form.real) for gradient in gradients]
    tables = _laid_out(host, form, rois, pooling, shapes)
    grid = blocks * spans, slices
    kernel.launch(
        host, grid, threads, *_sides(shapes), images, *pooling[:2], boxes, *tables, grad_output, sums
    )
    if slices > 1:
        for parts, gradient in zip(sums, gradients, strict=True):
            sampling.sum_middle_axis(host, parts, slices, gradient.size, gradient)
    return gradients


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
