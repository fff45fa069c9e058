"""Argument checks that all operators use. They also take symbolic sizes, from torch's tracing."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Protocol

from rtkernels.runtime.arrays import FLOATS, Array, Shape

if TYPE_CHECKING:
    from rtkernels.runtime.host import Host

MAX_SIDE = 2**20  # float32 still resolves an eighth of a pixel there
MAX_PIXELS = 2**31 - 1  # of one image; pixel indices are 32-bit
MAX_CHANNELS = 2**24  # of one pixel; the bytes between pixels are 32-bit
MAX_LEVELS = 32


class Described(Protocol):
    @property
    def shape(self) -> tuple[Any, ...]: ...
    @property
    def dtype(self) -> str: ...
    @property
    def device(self) -> str: ...


@dataclass
class Description:
    """Stands in for an array that has no memory yet."""

    shape: tuple[Any, ...]
    dtype: str
    device: str


Signature = tuple[Shape, str, str]  # a description's fields, as a key
signature = operator.attrgetter("shape", "dtype", "device")


def expect_floats(name: str, array: Described, device: str) -> None:
    if array.dtype not in FLOATS:
        raise TypeError(f"{name} has dtype {array.dtype}; expected one of {', '.join(FLOATS)}")
    if array.device != device:
        raise ValueError(f"{name} is on {array.device}; expected it on {device}, with the other inputs")


def wrong_shape(name: str, array: Described, expected: str) -> ValueError:
    return ValueError(f"{name} has shape {list(array.shape)}; expected {expected}")


def expect_shape(name: str, array: Described, axes: str, sizes: Sequence[Any]) -> None:
    if array.shape != tuple(sizes):
        raise wrong_shape(name, array, f"{axes} = {list(sizes)}")


def expect_at_most(what: str, size: Any, limit: int) -> None:
    """Symbolic sizes are checked when the call runs: comparing one would narrow its exported range."""
    if isinstance(size, int) and size > limit:
        raise ValueError(f"{what} is {size}; the limit is {limit}")


def destination(
    host: Host, out: Array | None, shape: Shape, dtype: str, strides: Shape | None = None
) -> Array:
    """Where a kernel writes: `out` if it has the right layout, else new memory. See `deliver`."""
    if out is not None:
        expect_floats("the output", out, host.device)
        expect_shape("the output", out, "the result's", shape)
        if out.read_only:
            raise ValueError("the output is read-only; expected a writable array")
        if out.dtype == dtype and (out.strides == strides if strides else out.contiguous):
            return out
    return host.empty(shape, dtype, strides)


def deliver(host: Host, result: Array, out: Array | None) -> Array:
    if out is None or out is result:
        return result
    host.copy(out, result)
    return out
