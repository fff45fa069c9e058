"""Argument checks that all operators use. They also take symbolic sizes, from torch's tracing."""

from __future__ import annotations

import operator
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import singledispatch
from typing import Any

from rtkernels.runtime.arrays import FLOATS, Array

MAX_SIDE = 2**20  # float32 still resolves an eighth of a pixel there
MAX_PIXELS = 2**31 - 1  # of one image; pixel indices are 32-bit
MAX_CHANNELS = 2**24  # of one pixel; the bytes between pixels are 32-bit
MAX_LEVELS = 32


@dataclass
class Description:
    """Stands in for an array that has no memory yet."""

    shape: tuple[Any, ...]
    dtype: str
    device: str
    strides: tuple[Any, ...] | None = None  # None is contiguous


Described = Description | Array
signature = operator.attrgetter("shape", "dtype", "device", "strides")  # a description's fields, as a key


def expect_floats(name: str, array: Described, device: str) -> None:
    if array.dtype not in FLOATS:
        raise TypeError(f"{name} has dtype {array.dtype}; expected one of {', '.join(FLOATS)}")
    if array.device != device:
        raise ValueError(f"{name} is on {array.device}; expected it on {device}, with the other inputs")


def wrong_shape(name: str, array: Described, expected: str) -> ValueError:
    return ValueError(f"{name} has shape {list(array.shape)}; expected {expected}")


@singledispatch
def holds(condition: Any) -> bool:
    """A binding registers its symbolic conditions: one that depends on data becomes a run-time assertion."""
    return bool(condition)


def same_sizes(given: Sequence[Any], wanted: Sequence[Any]) -> bool:
    """For checks only: sizes that cannot be known yet count as equal, and are asserted to be."""
    if len(given) != len(wanted):
        return False
    for one, other in zip(given, wanted, strict=True):
        equal = one == other
        if not (equal if isinstance(equal, bool) else holds(equal)):
            return False
    return True


def expect_shape(name: str, array: Described, axes: str, sizes: Sequence[Any]) -> None:
    if not same_sizes(array.shape, sizes):
        raise wrong_shape(name, array, f"{axes} = {list(sizes)}")


def expect_at_most(what: str, size: Any, limit: int) -> None:
    """Symbolic sizes are checked when the call runs: comparing one would narrow its exported range."""
    if isinstance(size, int) and size > limit:
        raise ValueError(f"{what} is {size}; the limit is {limit}")


def expect_choice(name: str, given: Any, choices: Collection[str]) -> str:
    if not isinstance(given, str) or given not in choices:
        raise ValueError(f"{name} is {given!r}; expected {' or '.join(map(repr, choices))}")
    return given


def expect_gradient_of(result: Description, grad_output: Described) -> None:
    expect_floats("grad_output", grad_output, result.device)
    expect_shape("grad_output", grad_output, "the result's", result.shape)


def like(array: Described) -> Description:
    """A contiguous array of the same shape and dtype."""
    return Description(array.shape, array.dtype, array.device)


def is_channels_last(array: Described) -> bool:
    """Strides of axes of size 1 are ignored, since frameworks do not agree on them."""
    shape, strides = array.shape, array.strides
    return bool(strides and shape[1] != 1 and strides[1] == 1 and (shape[2] != 1 or shape[3] != 1))


def strides_for(shape: Sequence[Any], channels_last: bool) -> tuple[Any, ...]:
    _, channels, height, width = shape
    if channels_last:
        return height * width * channels, 1, width * channels, channels
    return channels * height * width, height * width, width, 1


def flat_pairs(name: str, pairs: Any, symbols: Any = ()) -> tuple[Any, ...]:
    """Integers from a sequence of pairs. Those of the types `symbols` stay as they are."""
    try:
        flat = [side for height, width in pairs for side in (height, width)]
    except (TypeError, ValueError):
        raise ValueError(f"{name} is {pairs!r}; expected (height, width) pairs") from None
    try:
        return tuple([n if type(n) is int or isinstance(n, symbols) else operator.index(n) for n in flat])
    except TypeError:
        raise TypeError(f"{name} is {pairs!r}; expected integers") from None
