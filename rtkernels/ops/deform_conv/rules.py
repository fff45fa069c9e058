"""Deformable convolution's arguments: what is valid, and what the kernels are specialised on."""

from __future__ import annotations

import operator
from typing import Any, Generic

from typing_extensions import NamedTuple

from rtkernels.ops import checks
from rtkernels.ops.arguments import T
from rtkernels.ops.checks import Described, Description, expect_at_most, expect_shape, wrong_shape
from rtkernels.runtime.arrays import Array, compute_dtype

Pair = tuple[int, int]  # rows, columns
MAX_TAPS = 2**16


class Form(NamedTuple):
    channels: int
    filters: int  # the output's channels
    groups: int
    offset_groups: int
    real: str

    @property
    def group_channels(self) -> int:
        return self.channels // self.groups

    @property
    def group_filters(self) -> int:
        return self.filters // self.groups

    @property
    def offset_channels(self) -> int:
        """How many channels share their offsets."""
        return self.channels // self.offset_groups


class ConvolveArgs(NamedTuple, Generic[T]):
    input: T
    offset: T
    weight: T
    bias: T | None
    mask: T | None
    stride: Pair
    padding: Pair
    dilation: Pair

    @property
    def arrays(self) -> tuple[T | None, ...]:
        """In the order of `Gradients`."""
        return self.input, self.offset, self.weight, self.bias, self.mask

    @property
    def taps(self) -> int:
        return self.weight.shape[2] * self.weight.shape[3]

    @property
    def positions(self) -> int:
        """The pixels of one output image."""
        return self.offset.shape[2] * self.offset.shape[3]

    @property
    def form(self) -> Form:
        channels, (filters, group_channels) = self.input.shape[1], self.weight.shape[:2]
        real = compute_dtype(*[x.dtype for x in self.arrays if x is not None])
        offset_groups = self.offset.shape[1] // (2 * self.taps)
        return Form(channels, filters, channels // group_channels, offset_groups, real)


class BackwardArgs(NamedTuple, Generic[T]):
    grad_output: T
    forward: ConvolveArgs[T]
    needs: tuple[bool, ...]  # in the order of `Gradients`


class Gradients(NamedTuple):
    """Where a backward pass writes. None for those that are not wanted."""

    input: Array | None
    offset: Array | None
    weight: Array | None
    bias: Array | None
    mask: Array | None


def make_pair(name: str, given: Any) -> Pair:
    """From what users pass."""
    sides = given if isinstance(given, (tuple, list)) else (given,)
    try:
        rows, columns = (sides[0], sides[0]) if len(sides) == 1 else sides
        return operator.index(rows), operator.index(columns)
    except (TypeError, ValueError):
        raise TypeError(f"{name} is {given!r}; expected an integer or (height, width)") from None


def make_steps(stride: Any, padding: Any, dilation: Any) -> tuple[Pair, Pair, Pair]:
    return make_pair("stride", stride), make_pair("padding", padding), make_pair("dilation", dilation)


def output_sides(sides: Any, kernel: Any, stride: Pair, padding: Pair, dilation: Pair) -> tuple[Any, ...]:
    for name, pair, least in (("stride", stride, 1), ("padding", padding, 0), ("dilation", dilation, 1)):
        if len(pair) != 2 or min(pair) < least:
            raise ValueError(f"{name} is {pair}; expected two integers of at least {least}")
        expect_at_most(name, max(pair), checks.MAX_SIDE)
    reach = [dilation[axis] * (kernel[axis] - 1) + 1 for axis in (0, 1)]
    # A traced size takes no `+ 0`: see `recordable`.
    padded = [sides[axis] + 2 * padding[axis] if padding[axis] else sides[axis] for axis in (0, 1)]
    found = tuple([(padded[axis] - reach[axis]) // stride[axis] + 1 for axis in (0, 1)])
    if found[0] < 0 or found[1] < 0:
        raise ValueError(
            f"input is {list(sides)} pixels with padding {padding}; expected room for a kernel of {reach}"
        )
    expect_at_most("the dilated kernel's side", max(reach), checks.MAX_SIDE)
    for what, (height, width) in (("input", sides), ("the output", found)):
        expect_at_most(f"{what}'s height", height, checks.MAX_SIDE)
        expect_at_most(f"{what}'s width", width, checks.MAX_SIDE)
        expect_at_most(f"{what}'s number of pixels", height * width, checks.MAX_PIXELS)
    return found


def check(args: ConvolveArgs[Described]) -> Description:
    input, offset, weight, bias, mask = args.input, args.offset, args.weight, args.bias, args.mask
    for name, array in zip(Gradients._fields, args.arrays, strict=True):
        if array is not None:
            checks.expect_floats(name, array, input.device)
    if len(input.shape) != 4:
        raise wrong_shape("input", input, "[B, C, H, W]")
    if len(weight.shape) != 4 or 0 in weight.shape:
        raise wrong_shape("weight", weight, "[O, C / groups, kh, kw], with no empty axis")
    (images, channels), (filters, group_channels, rows, columns) = input.shape[:2], weight.shape
    if channels == 0 or channels % group_channels or filters % (channels // group_channels):
        raise wrong_shape("weight", weight, f"[O, C / groups, kh, kw] with C = {channels}, groups dividing O")
    taps = rows * columns
    expect_at_most("the kernel's number of taps", taps, MAX_TAPS)
    expect_at_most("input's number of channels", channels, checks.MAX_CHANNELS)
    expect_at_most("the output's number of channels", filters, checks.MAX_CHANNELS)
    sides = output_sides(input.shape[2:], (rows, columns), args.stride, args.padding, args.dilation)
    groups = offset.shape[1] // (2 * taps) if len(offset.shape) == 4 else 0
    if groups == 0 or channels % groups:
        raise wrong_shape("offset", offset, f"[B, G * {2 * taps}, Ho, Wo], where G divides C = {channels}")
    expect_shape("offset", offset, "[B, G * kh * kw * 2, Ho, Wo]", (images, 2 * groups * taps, *sides))
    if mask is not None:
        expect_shape("mask", mask, "[B, G * kh * kw, Ho, Wo]", (images, groups * taps, *sides))
    if bias is not None:
        expect_shape("bias", bias, "[O]", (filters,))
    return laid_out_as(input, (images, filters, *sides))


def laid_out_as(array: Described, shape: tuple[Any, ...]) -> Description:
    """Dense, and channels-last if `array` is."""
    strides = checks.strides_for(shape, checks.is_channels_last(array)) if len(shape) == 4 else None
    return Description(shape, array.dtype, array.device, strides)
