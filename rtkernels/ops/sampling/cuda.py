"""Launch-side halves of cuda_src/common/strip.cuh and gradient_sink.cuh."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import Any, NamedTuple

from rtkernels.ops.sampling.filters import Filter
from rtkernels.runtime.arrays import ITEMSIZE, Array, Shape
from rtkernels.runtime.cuda.launch import CudaKernel, blocks_for
from rtkernels.runtime.cuda.source import C_TYPES
from rtkernels.runtime.host import Host
from rtkernels.runtime.route import BUILT_IN, Overrides

ATOMIC, MEASURE, FIXED_POINT = "SINK_ATOMIC", "SINK_MEASURE", "SINK_FIXED_POINT"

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


def kernel_for(name: str, macros: Mapping[str, Any], variant: Overrides = BUILT_IN) -> CudaKernel:
    """That of the file NAME.cu. A macro whose name ends in _T is a dtype, and an empty one is left out."""
    given = {key: C_TYPES[x] if key.endswith("_T") else x for key, x in macros.items() if x not in (None, "")}
    return CudaKernel(f"{name}.cu", name, given, variant)


class Plan(NamedTuple):
    kernel: CudaKernel
    threads: int
    rows_per_block: int
    spans: int  # how many times the strip must move along to cover a row


def plan_for(
    name: str, variant: Overrides, threads: int, strip: Strip, filter: Filter, macros: Mapping[str, Any]
) -> Plan:
    """Of a kernel whose threads share rows of `CHANNELS` channels."""
    kernel = kernel_for(name, {"THREADS": threads, **strip.macros(), **filter.macros(), **macros}, variant)
    return Plan(kernel, threads, threads // strip.lanes, blocks_for(macros["CHANNELS"], strip.channels))


@cache
def finish_kernel(real: str) -> CudaKernel:
    return kernel_for("fixed_point_finish", {"REAL_T": real})


@cache
def sum_kernel(real: str, dtype: str) -> CudaKernel:
    return kernel_for("sum_middle_axis", {"REAL_T": real, "OUT_T": dtype})


def sum_middle_axis(host: Host, parts: Array, count: int, inner: int, out: Array) -> None:
    """out[i, k] = the sum over j of parts[i, j, k], in order."""
    kernel = sum_kernel(parts.dtype, out.dtype)
    kernel.launch(host, blocks_for(out.size, _THREADS), _THREADS, parts, out, count, inner, out.size)


def accumulate(
    host: Host,
    shapes: list[Shape],
    real: str,
    most_terms: int,
    launch: Callable[[str, Any, Any, Any, int], None],
    zeros: Sequence[Array] = (),
) -> list[Array]:
    """Gradients, with channels last, that `launch(sink, sums, scales, fixed, headroom)` scatters.

    `most_terms` bounds how many terms one element receives. The sums go into `zeros`, if those are given.
    """
    sums = [*zeros] or [host.zeros(shape, real) for shape in shapes]
    nothing = [None] * len(shapes)
    if not host.deterministic:
        launch(ATOMIC, sums, nothing, nothing, 0)
        return sums
    limbs, headroom = ITEMSIZE[real] // 4, most_terms.bit_length()
    scales = [host.zeros(shape[:-1], "int32") for shape in shapes]
    fixed = [host.zeros((*shape, limbs), "int64") for shape in shapes]
    launch(MEASURE, sums, scales, fixed, headroom)
    launch(FIXED_POINT, sums, scales, fixed, headroom)
    for total, scale, integers in zip(sums, scales, fixed, strict=True):
        blocks = blocks_for(total.size, _THREADS)
        finish_kernel(real).launch(
            host, blocks, _THREADS, total, scale, integers, headroom, total.shape[-1], total.size
        )
    return sums
