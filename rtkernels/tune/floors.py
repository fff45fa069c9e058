"""The least time a workload could take on this machine, from two measured rates."""

from __future__ import annotations

from functools import cache
from typing import Any, NamedTuple

import torch

from rtkernels.runtime.cpu import rows, simd
from rtkernels.runtime.cpu.kernel import Body, cpu_kernel
from rtkernels.runtime.cpu.memory import Pointer
from rtkernels.tune.timing import median_milliseconds
from rtkernels.verify.calls import Call

_L1_FLOATS, _SUMS, _LANES, _PASSES = 3072, 12, rows.vector_lanes("float32"), 2000


class _Buffer(NamedTuple):
    address: int


@cpu_kernel(_Buffer)
def _multiply_add_from_cache() -> Body:
    def body(_: simd.Value, worker: simd.Value, buffer: Any) -> None:
        own = Pointer(buffer.address, "float32") + worker * _L1_FLOATS
        sums, weight = [simd.Variable(simd.constant(0, "float32", _LANES)) for _ in range(_SUMS)], own[0]
        for step in simd.loop(0, _PASSES * _L1_FLOATS // (_SUMS * _LANES)):
            row = own + step % (_L1_FLOATS // (_SUMS * _LANES)) * (_SUMS * _LANES)
            for i, total in enumerate(sums):
                total.value = simd.fma((row + i * _LANES).load(_LANES), weight, total.value)
        for i, total in enumerate(sums):
            own[i * _LANES] = total.value

    return body


@cache
def load_bytes_per_millisecond() -> float:
    """Vector loads that hit the first-level cache, each feeding a multiply-add, on all threads."""
    workers = torch.get_num_threads()
    buffer, kernel = torch.zeros(workers, _L1_FLOATS), _multiply_add_from_cache()
    times = median_milliseconds(
        {"": lambda: kernel.start(16 * workers, workers, buffer.data_ptr())}, seconds=0.3
    )
    return 16 * workers * _PASSES * _L1_FLOATS * 4 / times[""]


@cache
def memory_bytes_per_millisecond(device: str) -> float:
    """A large copy, counting bytes read and written."""
    source, destination = torch.rand(2, 1 << 26, device=device)
    return 2 * source.nbytes / median_milliseconds({"": lambda: destination.copy_(source)}, device, 0.3)[""]


def floor_notes(call: Call, taps_per_output: int, training: bool) -> dict[str, float]:
    """Each array moved once (of the features, only the pixels read), and each tap loaded once a pass."""
    output, *gradients = call.runner(backward=True)()
    maps, device = call.tensors((0,)), output.device.type
    read = sum(int(g.count_nonzero()) * g.element_size() for g in gradients[: len(maps)])
    others = sum(x.nbytes for x in call.tensors()[len(maps) :])
    moved, passes = read + others + output.nbytes, 1
    if training:
        rereads = len(gradients) > len(maps)  # coordinates have gradients, which need the features again
        moved += others + output.nbytes + sum(g.nbytes for g in gradients) + rereads * read
        passes += 1 + rereads
    notes = {"memory floor ms": moved / memory_bytes_per_millisecond(device)}
    if device == "cpu":
        notes["load floor ms"] = passes * output.numel() * taps_per_output * 4 / load_bytes_per_millisecond()
    return notes
