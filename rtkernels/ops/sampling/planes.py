"""Traced: moves pixels between a map and a plane, which is a dense copy of some channels of one image.

In a map, the pixels of one head or group lie far apart, and so fall in few cache sets. A kernel that touches
them often works on a plane instead. `stride` is the distance between the map's pixels, `width` the number of
channels, and `ahead` how many pixels ahead the map is prefetched. For a map in NCHW, `stride` is the
distance between its channels, and `wide` is as for `rows.transpose`.
A plane's own pixels are `pitch` apart, if that is more than their width.
"""

from __future__ import annotations

from typing import Any

from rtkernels.runtime.cpu import rows
from rtkernels.runtime.cpu.memory import Pointer
from rtkernels.runtime.cpu.simd import loop

_MOST_PREFETCHED = 128  # channels of a pixel


def pack(
    plane: Pointer, map: Pointer, stride: Any, width: int, first: Any, end: Any, ahead: int, pitch: int = 0
) -> None:
    for pixel in loop(first, end):
        (map + (pixel + ahead) * stride).prefetch(min(width, _MOST_PREFETCHED))
        rows.copy_row(plane + pixel * (pitch or width), map + pixel * stride, width, plane.dtype)


def unpack(
    plane: Pointer,
    map: Pointer,
    stride: Any,
    width: int,
    count: Any,
    ahead: int,
    past_cache: bool = False,
    pitch: int = 0,
) -> None:
    """After writing `past_cache`, the task must end with a `fence`."""
    for pixel in loop(0, count):
        if ahead and not past_cache:
            (map + (pixel + ahead) * stride).prefetch(min(width, _MOST_PREFETCHED))
        rows.copy_row(map + pixel * stride, plane + pixel * (pitch or width), width, plane.dtype, past_cache)


def pack_nchw(plane: Pointer, map: Pointer, stride: Any, width: Any, count: Any, wide: bool) -> None:
    rows.transpose(plane, width, map, stride, width, count, plane.dtype, wide)


def unpack_nchw(plane: Pointer, map: Pointer, stride: Any, width: int, count: Any, wide: bool) -> None:
    rows.transpose(map, stride, plane, width, count, width, plane.dtype, wide)
