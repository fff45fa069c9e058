"""What the samplers' launch code shares, such as the host's half of cuda_src/strip.cuh."""

from __future__ import annotations

from functools import cache
from typing import NamedTuple

from rtkernels.runtime.arrays import ITEMSIZE, Array
from rtkernels.runtime.host import Host
from rtkernels.runtime.launch import Kernel, blocks_for
from rtkernels.runtime.source import C_TYPES

_THREADS = 256
_MOST_CHANNELS_PER_THREAD = 8


def alignment(*arrays: Array) -> int:
    """The largest power of two, up to 16, that divides every address."""
    bits = 16
    for array in arrays:
        bits |= array.address
    return bits & -bits


class Strip(NamedTuple):
    """`lanes` threads share a row. Each holds `packs` vectors of `width` channels at a time."""

    width: int
    lanes: int
    packs: int

    @property
    def channels(self) -> int:
        return self.width * self.lanes * self.packs

    def macros(self) -> dict[str, object]:
        return {"PACK_WIDTH": self.width, "LANES": self.lanes, "PACKS": self.packs}


def strip_for(channels: int, dtype: str, aligned_bytes: int, most_lanes: int, most_width: int = 8) -> Strip:
    """The widest load that divides the row, then as few idle lanes as can be had."""
    width = max(1, min(most_width, aligned_bytes // ITEMSIZE[dtype], channels & -channels))
    vectors = channels // width
    # A thread with narrow loads takes several, so that its coordinate work is still shared.
    wanted = max(1, 4 // width) if vectors & (vectors - 1) == 0 else _MOST_CHANNELS_PER_THREAD // width
    lanes = min(most_lanes, 1 << (blocks_for(vectors, wanted) - 1).bit_length())
    return Strip(width, lanes, min(blocks_for(vectors, lanes), max(1, _MOST_CHANNELS_PER_THREAD // width)))


def block_macros(threads: int, resident_threads: int, real: str) -> dict[str, object]:
    """Asking for `resident_threads` on a multiprocessor caps the registers. float64 needs all it can get."""
    blocks = 1 if real == "float64" else max(1, resident_threads // threads)
    return {"THREADS": threads, "RESIDENT_BLOCKS": blocks}


@cache
def sum_kernel(real: str, dtype: str) -> Kernel:
    return Kernel("sum_middle_axis.cu", "sum_middle_axis", {"REAL_T": C_TYPES[real], "OUT_T": C_TYPES[dtype]})


def sum_middle_axis(host: Host, parts: Array, count: int, inner: int, out: Array) -> None:
    """out[i, k] = the sum over j of parts[i, j, k], in order."""
    kernel = sum_kernel(parts.dtype, out.dtype)
    kernel.launch(host, blocks_for(out.size, _THREADS), _THREADS, parts, out, count, inner, out.size)
