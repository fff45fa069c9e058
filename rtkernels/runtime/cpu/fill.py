"""Zeroes a large array on all workers, which also shares out its page faults."""

from __future__ import annotations

import ctypes
from typing import Any, NamedTuple

from rtkernels.runtime.arrays import Array
from rtkernels.runtime.cpu import simd
from rtkernels.runtime.cpu.kernel import Body, cpu_kernel
from rtkernels.runtime.cpu.memory import Pointer

_CHUNK = 2 << 20  # a huge page: two workers that fault on the same one both pay for it


class _Span(NamedTuple):
    begin: int
    end: int


@cpu_kernel(_Span)
def _clear_chunks() -> Body:
    def body(task: simd.Value, _: simd.Value, span: Any) -> None:
        page = (span.begin // _CHUNK + task) * _CHUNK
        begin, end = simd.maximum(page, span.begin), simd.minimum(page + _CHUNK, span.end)
        Pointer(begin, "uint8").clear(end - begin)

    return body


def clear(array: Array, workers: int) -> None:
    begin, end = array.address, array.address + array.size * array.itemsize
    if workers < 2 or end - begin < 2 * _CHUNK:
        ctypes.memset(begin, 0, end - begin)
    else:
        _clear_chunks().run(-(-end // _CHUNK) - begin // _CHUNK, workers, _Span(begin, end))
