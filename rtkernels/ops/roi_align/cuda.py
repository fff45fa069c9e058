"""Launches cuda_src/roi_align/roi_*.cu."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import cache, lru_cache
from typing import Any

from rtkernels.ops.checks import strides_for
from rtkernels.ops.roi_align import rules
from rtkernels.ops.roi_align.rules import Form, Regions
from rtkernels.ops.sampling import cuda as sampling
from rtkernels.ops.sampling.cuda import Plan, kernel_for, plan_for
from rtkernels.ops.tuning import launch_table
from rtkernels.runtime.arrays import ITEMSIZE, Array, Shape
from rtkernels.runtime.cuda.launch import CudaKernel, blocks_for
from rtkernels.runtime.host import Host
from rtkernels.runtime.route import Overrides

LAUNCH = {
    "roi_forward_threads": 256,
    "roi_backward_threads": 256,
    "roi_lanes": 16,
    "roi_planar_lanes": 4,  # NCHW output: 8 neighbouring bins in a warp fill a 32-byte sector
    "roi_least_blocks": 2048,  # boxes are split by channel until there are this many blocks
    # roi_gather.cu. Boxes are split into slices until there are `least_warps` warps.
    "roi_gather": False,
    "roi_gather_threads": 128,
    "roi_gather_channels": 4,  # of one thread
    "roi_gather_bins": 4,  # whose loads are in flight together
    "roi_gather_least_warps": 4096,
    # roi_window_forward.cu, for NCHW maps.
    "roi_window_forward": False,
    "roi_window_kilobytes": 32,
}
_TRANSPOSE_TILE, _TRANSPOSE_THREADS = 32, (32, 8)
_WARP, _MOST_ROWS = 32, 65535  # threads, and blocks along a grid's y
_MOST_WINDOW_KILOBYTES = 47  # with the lattice, a block's shared memory
_PATCH_SIDE, _MOST_GATHER_THREADS, _MOST_GATHER_CHANNELS = 4, 256, 4
_LATTICE_WORDS = 32  # room for a Lattice of roi_lattice.cuh, in any dtype


def _lattice_macros(form: Form, levels: int) -> dict[str, object]:
    return {
        "ROI_T": form.roi_dtype,
        "REAL_T": form.real,
        "LEVELS": levels,
        "REACH": int(form.reach) if math.isfinite(form.reach) else -1,
        "MAX_UNBOUNDED_SAMPLES": rules.MAX_UNBOUNDED_SAMPLES,
    }


def _macros(form: Form, levels: int, planar_maps: bool, **others: object) -> dict[str, object]:
    own = {"FEATURE_T": form.dtype, "CHANNELS": form.channels, "PLANAR_MAPS": planar_maps}
    return _lattice_macros(form, levels) | own | others


@lru_cache(maxsize=1024)
def plan(
    name: str,
    form: Form,
    levels: int,
    alignment: int,
    planar_maps: bool,
    planar_bins: bool,
    variant: Overrides,
    sink: str = "",
) -> Plan:
    table = launch_table(variant)
    threads = table["roi_forward_threads" if name == "roi_forward" else "roi_backward_threads"]
    # Atomics want a long run of one pixel's channels, whatever the layout of the bins.
    lanes = 1 if planar_maps else table["roi_planar_lanes" if planar_bins and not sink else "roi_lanes"]
    strip = sampling.strip_for(form.channels, form.dtype, alignment, lanes, 4 if sink else 8)
    macros = _macros(form, levels, planar_maps, PLANAR_BINS=planar_bins, SINK=sink)
    return plan_for(name, variant, threads, strip, form.filter, macros)


@lru_cache(maxsize=1024)
def window_plan(form: Form, levels: int, variant: Overrides) -> Plan:
    table = launch_table(variant)
    size = min(table["roi_window_kilobytes"], _MOST_WINDOW_KILOBYTES) << 10
    macros, strip = _macros(form, levels, True, PLANAR_BINS=True, WINDOW_BYTES=size), sampling.Strip(1, 1, 4)
    return plan_for("roi_window_forward", variant, table["roi_forward_threads"], strip, form.filter, macros)


@lru_cache(maxsize=1024)
def gather_plan(
    form: Form, levels: int, alignment: int, planar_maps: bool, dtype: str, variant: Overrides
) -> Plan:
    """A whole warp shares the channels, and each thread sums its own for 16 pixels. `dtype` is the sums'."""
    table = launch_table(variant)
    most = max(1, min(table["roi_gather_channels"], _MOST_GATHER_CHANNELS) * 4 // ITEMSIZE[form.real])
    held = min(most, blocks_for(form.channels, _WARP))
    width = max(1, min(held & -held, alignment // ITEMSIZE[form.dtype], form.channels & -form.channels))
    strip, bins = sampling.Strip(width, _WARP, held // width), min(table["roi_gather_bins"], _WARP)
    macros = _macros(form, levels, planar_maps, OUT_T=dtype, BINS_AT_ONCE=bins, LATTICE_WORDS=_LATTICE_WORDS)
    threads = min(table["roi_gather_threads"], _MOST_GATHER_THREADS * 4 // ITEMSIZE[form.real])
    return plan_for("roi_gather", variant, threads, strip, form.filter, macros)


@lru_cache(maxsize=256)
def lay_out_kernel(form: Form, levels: int, variant: Overrides) -> CudaKernel:
    macros = _lattice_macros(form, levels) | {"LATTICE_WORDS": _LATTICE_WORDS}
    return kernel_for("roi_lay_out", macros, variant)


@cache
def transpose_kernel(destination: str, source: str) -> CudaKernel:
    return kernel_for("transpose", {"TO_T": destination, "FROM_T": source})


def _transposed(host: Host, array: Array, shape: Shape, dtype: str, to_channels_last: bool) -> Array:
    """`shape` is [B, C, H, W], however `array` lies."""
    images, channels, pixels = shape[0], shape[1], shape[2] * shape[3]
    result = host.empty(shape, dtype, strides_for(shape, to_channels_last))
    blocks = images * blocks_for(channels, _TRANSPOSE_TILE) * blocks_for(pixels, _TRANSPOSE_TILE)
    sides = (channels, pixels) if to_channels_last else (pixels, channels)
    transpose_kernel(dtype, array.dtype).launch(host, blocks, _TRANSPOSE_THREADS, result, array, *sides)
    return result


def _sides(shapes: Sequence[Shape]) -> tuple[Shape, Shape]:
    return tuple([shape[2] for shape in shapes]), tuple([shape[3] for shape in shapes])


def _box_arguments(regions: Regions) -> tuple[Any, ...]:
    pooling, images = regions.pooling, regions.shapes[0][0]
    settings = *pooling.size, *pooling.sampling, pooling.finest_scale
    return regions.rois, *_sides(regions.shapes), pooling.spatial_scales, images, *settings


def _launch(host: Host, chosen: Plan, splits: bool, regions: Regions, *arrays: Any) -> None:
    boxes, least_blocks = regions.rois.shape[0], launch_table(host.variant)["roi_least_blocks"]
    grid = boxes, min(chosen.spans, blocks_for(least_blocks, boxes), _MOST_ROWS) if splits else 1
    chosen.kernel.launch(host, grid, chosen.threads, *_box_arguments(regions), *arrays)


def _read(host: Host, name: str, regions: Regions, features: Sequence[Array], *arrays: Array) -> None:
    """Launches a kernel that reads the features. NCHW maps are transposed first unless the boxes are few."""
    form, shapes, channels_last = regions.form, regions.shapes, regions.channels_last
    touches = regions.rois.shape[0] * math.prod(regions.pooling.size) * 16
    planar_maps = not channels_last and 2 * touches < sum(shape[0] * shape[2] * shape[3] for shape in shapes)
    if not channels_last and not planar_maps:
        features = [_transposed(host, feature, feature.shape, form.dtype, True) for feature in features]
    alignment = sampling.alignment(*features, arrays[0])
    chosen = plan(name, form, len(features), alignment, planar_maps, not channels_last, host.variant)
    _launch(host, chosen, name == "roi_forward", regions, features, *arrays)


def forward(host: Host, regions: Regions, features: Sequence[Array], out: Array) -> None:
    if regions.channels_last or not launch_table(host.variant)["roi_window_forward"]:
        _read(host, "roi_forward", regions, features, out)
    else:
        _launch(host, window_plan(regions.form, len(features), host.variant), True, regions, features, out)


def _laid_out(host: Host, regions: Regions) -> list[Array]:
    """The tables of roi_lay_out.cu."""
    boxes, chunks = regions.rois.shape[0], blocks_for(regions.rois.shape[0], _WARP)
    tables = [
        host.empty((boxes, _LATTICE_WORDS), "int64"),
        host.empty((boxes,), "int32"),
        host.empty((boxes, 4), "float32"),
        host.empty((chunks,), "int32"),
    ]
    kernel = lay_out_kernel(regions.form, len(regions.shapes), host.variant)
    kernel.launch(host, chunks, _WARP, *_box_arguments(regions), boxes, *tables)
    return tables


def _gathered(host: Host, regions: Regions, grad_output: Array) -> list[Array]:
    """The features' gradients without atomics, from a `grad_output` with channels last."""
    form, shapes, channels_last = regions.form, regions.shapes, regions.channels_last
    layout = form, len(shapes), sampling.alignment(grad_output), not channels_last
    kernel, threads, _, spans = gather_plan(*layout, form.dtype, host.variant)
    images, boxes, warps = shapes[0][0], regions.rois.shape[0], threads // _WARP
    patches = sum(blocks_for(h, _PATCH_SIDE) * blocks_for(w, _PATCH_SIDE * warps) for *_, h, w in shapes)
    blocks = images * patches * spans
    wanted = launch_table(host.variant)["roi_gather_least_warps"] // max(1, blocks * warps)
    slices = max(1, min(wanted, boxes // _WARP, _MOST_ROWS))
    sums = gradients = [host.empty(s, form.dtype, strides_for(s, channels_last)) for s in shapes]
    if slices > 1:
        kernel = gather_plan(*layout, form.real, host.variant).kernel
        sums = [host.empty((slices, gradient.size), form.real) for gradient in gradients]
    tables = _laid_out(host, regions)
    sizes = *_sides(shapes), images, *regions.pooling.size, boxes
    kernel.launch(host, (blocks, slices), threads, *sizes, *tables, grad_output, sums)
    if slices > 1:
        for parts, gradient in zip(sums, gradients, strict=True):
            sampling.sum_middle_axis(host, parts, slices, gradient.size, gradient)
    return gradients


def backward(host: Host, regions: Regions, grad_output: Array, planar: bool) -> list[Array]:
    form, shapes = regions.form, regions.shapes
    if launch_table(host.variant)["roi_gather"]:
        if planar:
            grad_output = _transposed(host, grad_output, grad_output.shape, form.dtype, True)
        return _gathered(host, regions, grad_output)

    def launch(sink: str, *targets: Any) -> None:
        alignment = sampling.alignment(grad_output)
        chosen = plan("roi_backward", form, len(shapes), alignment, False, planar, host.variant, sink)
        _launch(host, chosen, True, regions, grad_output, *targets)

    most_terms = regions.rois.shape[0] * math.prod(regions.pooling.size) * form.filter.taps**2
    sums = sampling.accumulate(host, [(b, h, w, c) for b, c, h, w in shapes], form.real, most_terms, launch)
    levels = zip(sums, shapes, strict=True)
    if regions.channels_last:
        return [host.dense(x, form.dtype).view(shape, strides_for(shape, True)) for x, shape in levels]
    return [_transposed(host, x, shape, form.dtype, False) for x, shape in levels]


def box_backward(host: Host, regions: Regions, features: Sequence[Array], grad_output: Array) -> Array:
    out = host.empty(regions.rois.shape, regions.rois.dtype)
    _read(host, "roi_box_backward", regions, features, grad_output, out)
    return out
