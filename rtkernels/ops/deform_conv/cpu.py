"""Deformable convolution's two passes on the CPU."""

from __future__ import annotations

from typing import Any

import numpy as np

from rtkernels.ops.deform_conv import cpu_kernels as kernels
from rtkernels.ops.deform_conv.cpu_kernels import TILE, band_of
from rtkernels.ops.deform_conv.rules import ConvolveArgs, Form, Gradients
from rtkernels.runtime.arrays import Array, from_numpy
from rtkernels.runtime.cpu.kernel import CpuKernel
from rtkernels.runtime.cpu.threads import tile_for, workers_for
from rtkernels.runtime.cuda.launch import blocks_for
from rtkernels.runtime.host import Host


def _strides(maps: Array) -> dict[str, int]:
    """Of a dense [B, C, H, W] in either layout."""
    _, channels, height, width = maps.shape
    pixel, channel = (1, height * width) if maps.contiguous else (channels, 1)
    return {"pixel_stride": pixel, "channel_stride": channel}


def _planes(host: Host, maps: Array, band: int, real: str, spare: int = 0) -> Array:
    """Flat, and followed by `spare` pixels of zeros."""
    if not maps.permute(0, 2, 3, 1).contiguous:
        maps = host.dense(maps)
    images, channels, height, width = maps.shape
    pixels, bands = height * width, channels // band
    size, stretches = images * (pixels + 1) * channels, blocks_for(pixels, kernels.STRETCH) or 1
    planes = host.scratch(size + spare * band, real)
    if spare:
        planes.numpy()[size:] = 0
    pixel_stride, channel_stride = _strides(maps).values()
    arguments = kernels.Repacking(maps, pixel_stride, channel_stride, pixels, bands, band, stretches, planes)
    workers = workers_for(4 * size, host.threads)
    kernels.repack(maps.dtype, real).run(host, images * bands * stretches, workers, arguments)
    return planes


def _convolution(host: Host, call: ConvolveArgs[Array], form: Form) -> kernels.Convolution:
    (images, _, height, width), sides = call.input.shape, call.offset.shape[2:]
    tiles = blocks_for(call.positions, TILE)
    origins = np.full((2, tiles * TILE), -np.inf, form.real)
    for axis, steps in enumerate(np.indices(sides, sparse=True)):
        origins[axis, : call.positions].reshape(sides)[:] = steps * call.stride[axis] - call.padding[axis]
    return kernels.Convolution(
        _planes(host, call.input, band_of(form), form.real),
        host.dense(call.offset, form.real),
        host.dense(call.mask, form.real) if call.mask else 0,
        from_numpy(origins),
        *(images, height, width, call.positions, tiles, call.taps, call.weight.shape[3], *call.dilation),
    )


def _workers(host: Host, call: ConvolveArgs[Array]) -> int:
    return workers_for(call.input.shape[0] * call.positions * call.weight.size // 4, host.threads)


def _run(
    host: Host, kernel: CpuKernel, call: ConvolveArgs[Array], tasks: int, scratch: int, arguments: Any
) -> None:
    workers, scratch = min(tasks, _workers(host, call)), blocks_for(scratch, 16) * 16
    memory = host.scratch(workers * scratch, call.form.real)
    kernel.run(host, tasks, workers, arguments._replace(scratch=memory, scratch_size=scratch))


def _in_panels(weight: Array, panel: int) -> Array:
    """A view as [kh, kw, O / panel, C / groups, panel]."""
    (filters, channels, *sides), (filter, channel, *steps) = weight.shape, weight.strides
    return weight.view((*sides, filters // panel, channels, panel), (*steps, filter * panel, channel, filter))


def _in_spans(weight: Array, form: Form) -> Array:
    """A view as [groups, C / groups / span, kh, kw, O / groups, span]."""
    span, (filter, channel, *steps) = kernels.span_of(form), weight.strides
    return weight.view(
        (form.groups, form.group_channels // span, *weight.shape[2:], form.group_filters, span),
        (filter * form.group_filters, channel * span, *steps, filter, channel),
    )


def forward(host: Host, call: ConvolveArgs[Array], out: Array) -> None:
    form = call.form
    arguments = _convolution(host, call, form)._replace(
        weights=host.dense(_in_panels(call.weight, kernels.panel_of(form)), form.real),
        bias=host.dense(call.bias, form.real) if call.bias else host.zeros((form.filters,), form.real),
        result=out,
        **_strides(out),
    )
    tasks, scratch = arguments.images * arguments.tiles, TILE * (form.channels + form.filters)
    _run(host, kernels.convolve(form, out.dtype), call, tasks, scratch, arguments)


def _sample_gradients(
    host: Host, call: ConvolveArgs[Array], arguments: kernels.Convolution, out: Gradients
) -> None:
    form, band, images = call.form, band_of(call.form), arguments.images
    arguments = arguments._replace(weights=host.dense(_in_spans(call.weight, form), form.real))
    scratch = TILE * band
    if out.input and out.input.size:
        arguments = arguments._replace(result=out.input, **_strides(out.input))
        scratch += (arguments.height * arguments.width + 1) * band
    if out.offset or out.mask:
        shape = images, form.offset_groups, form.offset_channels // band, call.taps, 3, arguments.tiles * TILE
        arguments = arguments._replace(shares=(shares := host.empty(shape, form.real)))
    kernel = kernels.sample_gradients(form, call.input.dtype)
    _run(host, kernel, call, images * form.channels // band, scratch, arguments)
    for target, fields in ((out.offset, slice(2)), (out.mask, slice(2, 3))):
        if target:
            direct = target.contiguous and target.dtype == form.real
            sums = target if direct else host.empty(target.shape, form.real)
            parts = shares.numpy()[..., fields, : call.positions]
            with np.errstate(all="ignore"):
                np.add.reduce(parts, 2, out=sums.numpy().reshape(parts[:, :, 0].shape))
            if not direct:
                host.copy(target, sums)


def _weight_gradient(
    host: Host, call: ConvolveArgs[Array], arguments: kernels.Convolution, out: Array
) -> None:
    form, target = call.form, _in_spans(out, call.form)
    bands = form.channels // band_of(form)
    sums, taps = host.zeros(target.shape, form.real), tile_for(call.taps, bands, _workers(host, call))
    tasks, arguments = (
        bands * blocks_for(call.taps, taps),
        arguments._replace(weights=sums, taps_per_task=taps),
    )
    _run(host, kernels.weight_gradient(form), call, tasks, TILE * band_of(form), arguments)
    host.copy(target, sums)


def _bias_gradient(host: Host, incoming: Array, out: Array) -> None:
    """Tile by tile, so that a long sum is made of short ones. The spare pixels are zeros."""
    filters, sums = out.size, host.empty(out.shape, "float64")
    tiles = incoming.view((incoming.size // (TILE * filters), TILE * filters)).numpy()
    with np.errstate(all="ignore"):
        rounds = [tiles[first : first + 256].sum(0) for first in range(0, len(tiles), 256)]
        np.reshape(rounds, (-1, filters)).sum(0, np.float64, sums.numpy())
    host.copy(out, host.dense(sums, incoming.dtype))


def backward(host: Host, call: ConvolveArgs[Array], grad_output: Array, out: Gradients) -> None:
    form = call.form
    incoming = _planes(host, grad_output, form.filters, form.real, TILE)
    arguments = _convolution(host, call, form)._replace(grad_output=incoming)
    if out.input or out.offset or out.mask:
        _sample_gradients(host, call, arguments, out)
    if out.weight:
        _weight_gradient(host, call, arguments, out.weight)
    if out.bias:
        _bias_gradient(host, incoming, out.bias)
