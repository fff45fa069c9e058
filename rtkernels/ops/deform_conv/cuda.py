"""Launches cuda_src/deform_conv/deform_conv_*.cu a tile at a time, between the host's matrix products."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from functools import lru_cache
from typing import Any

from rtkernels.ops.deform_conv.rules import ConvolveArgs, Form, Gradients
from rtkernels.ops.sampling import cuda as sampling
from rtkernels.ops.sampling.cuda import Plan, plan_for
from rtkernels.ops.sampling.filters import BILINEAR
from rtkernels.ops.tuning import launch_table
from rtkernels.runtime.arrays import ITEMSIZE, Array, Shape
from rtkernels.runtime.cuda.launch import blocks_for
from rtkernels.runtime.host import Host
from rtkernels.runtime.route import Overrides

LAUNCH = {
    "deform_conv_forward_threads": 256,
    "deform_conv_backward_threads": 128,
    "deform_conv_lanes": 16,
    "deform_conv_tile_kib": 32768,  # columns should give the matrix product enough rows, and fit in L2
}
_TO_LAST, _TO_FIRST = (0, 2, 3, 1), (0, 3, 1, 2)  # where the channels go


@lru_cache(maxsize=1024)
def plan(form: Form, dtypes: tuple[str, ...], alignment: int, variant: Overrides, sink: str = "") -> Plan:
    """The forward kernel, or with a `sink` the backward one. `dtypes`: input, offset, mask, columns."""
    name, table = "deform_conv_backward" if sink else "deform_conv_forward", launch_table(variant)
    widest = min(16 // ITEMSIZE[form.real], form.group_channels & -form.group_channels)
    strip = sampling.strip_for(form.offset_channels, dtypes[0], alignment, table["deform_conv_lanes"], widest)
    macros = {
        **dict(zip(("INPUT_T", "OFFSET_T", "MASK_T", "COLUMN_T"), dtypes, strict=True)),
        "REAL_T": form.real,
        "CHANNELS": form.offset_channels,
        "OFFSET_GROUPS": form.offset_groups,
        "GROUP_CHANNELS": form.group_channels,
        "GROUPS": form.groups,
        "SINK": sink,
    }
    return plan_for(name, variant, table[f"{name}_threads"], strip, BILINEAR, macros)


def _strided(array: Array | None) -> tuple[Array | None, Shape]:
    return array, array.strides if array else (0,) * 4


class _Tiles:
    """Runs of the output's pixels, over all images, which take turns with one buffer of columns.

    Matrices have a first axis for the groups. Their `dtype` is a half type where the input, the weights and
    any `incoming` gradient all have it, and the host can sum such products in float32.
    """

    def __init__(self, host: Host, call: ConvolveArgs[Array], incoming: Array | None = None) -> None:
        self.host, self.call, self.form = host, call, call.form
        real, own = self.form.real, call.input.dtype
        alike = own == call.weight.dtype == (incoming or call.input).dtype
        self.dtype = own if alike and real == "float32" and host.multiplies_halves(own) else real
        self.input = host.dense(call.input.permute(*_TO_LAST))
        self.weights = self.as_weights(host.dense(call.weight.permute(*_TO_LAST), self.dtype))
        self.pixels, row = call.input.shape[0] * call.positions, call.taps * self.form.channels
        apart = incoming is not None and self.dtype != real  # or the columns take their gradient's place
        row_bytes = row * (ITEMSIZE[self.dtype] + apart * ITEMSIZE[real])
        most = (launch_table(host.variant)["deform_conv_tile_kib"] << 10) // row_bytes
        self.size = blocks_for(self.pixels, blocks_for(self.pixels, most or 1))
        self.buffer = host.empty((self.size, row), self.dtype)
        self.gradient_buffer = host.empty((self.size, row), real) if apart else self.buffer

    def __iter__(self) -> Iterator[range]:
        return (range(at, min(at + self.size, self.pixels)) for at in range(0, self.pixels, self.size))

    def as_weights(self, dense: Array) -> Array:
        """[O, kh, kw, C / groups] as [groups, O / groups, depth]."""
        return dense.view((self.form.groups, self.form.group_filters, dense.size // self.form.filters))

    def rows(self, dense: Array, tile: range) -> Array:
        """Of a channels-last array with a row for each pixel: [groups, pixels, the group's part]."""
        groups, width = self.form.groups, dense.shape[-1]
        matrices = dense.view((groups, len(tile), width // groups), (width // groups, width, 1))
        return replace(matrices, address=dense.address + tile.start * width * dense.itemsize)

    def columns(self, tile: range) -> Array:
        return self.rows(self.buffer, range(len(tile)))

    def launch(self, tile: range, sink: str, *outputs: Any) -> None:
        """`outputs` are the kernel's arguments from the columns on."""
        call = self.call
        dtypes = call.input.dtype, call.offset.dtype, (call.mask or call.offset).dtype, self.dtype
        chosen = plan(self.form, dtypes, sampling.alignment(self.input), self.host.variant, sink)
        sides = *call.input.shape[2:], *call.offset.shape[2:], *call.weight.shape[2:]
        samples = len(tile) * self.form.offset_groups * call.taps
        where = (*sides, *call.stride, *call.padding, *call.dilation), tile.start, samples
        arrays = *_strided(call.offset), *_strided(call.mask), *outputs
        blocks = blocks_for(samples, chosen.rows_per_block)
        chosen.kernel.launch(self.host, blocks, chosen.threads, self.input, *where, *arrays)


def forward(host: Host, call: ConvolveArgs[Array], out: Array) -> None:
    tiles, target = _Tiles(host, call), out.permute(*_TO_LAST)
    direct = target.contiguous and out.dtype == tiles.form.real
    sums = target if direct else host.empty(target.shape, tiles.form.real)
    if call.bias:
        host.copy(sums, call.bias.view(sums.shape, (0, 0, 0, *call.bias.strides)))
    for tile in tiles:
        tiles.launch(tile, "", tiles.buffer)
        weights = tiles.weights.permute(0, 2, 1)
        host.multiply(tiles.rows(sums, tile), tiles.columns(tile), weights, accumulate=bool(call.bias))
    if not direct:
        host.copy(target, sums)


def _sum_pixels(host: Host, incoming: Array, out: Array) -> None:
    """Of [B, H, W, O]: down each image's columns, then over the rest, so that both sums are short."""
    images, height, width, filters = incoming.shape
    parts, sums = host.empty((images, width, filters), incoming.dtype), host.empty((filters,), incoming.dtype)
    sampling.sum_middle_axis(host, incoming, height, width * filters, parts)
    sampling.sum_middle_axis(host, parts, images * width, filters, sums)
    host.copy(out, sums)


def backward(host: Host, call: ConvolveArgs[Array], grad_output: Array, out: Gradients) -> None:
    tiles, form = _Tiles(host, call, grad_output), call.form
    incoming = host.dense(grad_output.permute(*_TO_LAST), tiles.dtype)
    weights = host.empty(out.weight.permute(*_TO_LAST).shape, form.real) if out.weight else None
    coordinates = *_strided(out.offset), *_strided(out.mask)
    buffers = tiles.buffer if weights else None, tiles.gradient_buffer

    def sweep(sink: str, sums: Any, scales: Any, fixed: Any, headroom: int) -> None:
        for tile in tiles:
            gradient, columns = tiles.rows(incoming, tile), tiles.columns(tile)
            if out.input or out.offset or out.mask:
                host.multiply(tiles.rows(tiles.gradient_buffer, range(len(tile))), gradient, tiles.weights)
                tiles.launch(tile, sink, *buffers, *coordinates, sums[0], scales[0], fixed[0], headroom)
            elif weights:
                tiles.launch(tile, "", tiles.buffer)
            if weights and sink != sampling.MEASURE:
                host.multiply(tiles.as_weights(weights), gradient.permute(0, 2, 1), columns, tile.start > 0)

    if out.input:
        shape = *tiles.input.shape[:3], form.offset_groups, form.offset_channels
        (sums,) = sampling.accumulate(host, [shape], form.real, 4 * call.positions * call.taps, sweep)
        host.copy(out.input, sums.view(tiles.input.shape).permute(*_TO_FIRST))
    else:
        sweep(sampling.ATOMIC, [None], [None], [None], 0)
    if out.weight and weights:
        host.copy(out.weight, weights.permute(*_TO_FIRST))
    if out.bias:
        _sum_pixels(host, host.dense(incoming, form.real), out.bias)
