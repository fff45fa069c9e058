"""Launches cuda_src/attention_forward.cu and attention_backward.cu."""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

from rtkernels.ops.attention.rules import Call, Form
from rtkernels.ops.sampling import cuda as sampling
from rtkernels.ops.tuning import launch_table
from rtkernels.runtime.arrays import ITEMSIZE, Array
from rtkernels.runtime.host import Host
from rtkernels.runtime.launch import Kernel, blocks_for
from rtkernels.runtime.route import Variant
from rtkernels.runtime.source import C_TYPES

_EXCHANGE_BYTES = 40 << 10


class Plan(NamedTuple):
    kernel: Kernel
    threads: int
    queries_per_block: int


@lru_cache(maxsize=1024)
def plan(form: Form, alignment: int, variant: Variant, sink: str | None = None) -> Plan:
    """The forward kernel, or with a `sink` the backward one."""
    name = "attention_backward" if sink else "attention_forward"
    table = launch_table(variant)
    threads = table[f"{name}_threads"]
    # Backward takes four channels a thread in any dtype: that is one vector atomic.
    strip = sampling.strip_for(
        form.channels, form.value_dtype, alignment, table[f"{name}_lanes"], 4 if sink else 8
    )
    # The footprints that a block passes round must fit in shared memory, beside the levels.
    footprint = (
        -(-2 * form.filter.taps * (4 + ITEMSIZE[form.real] * (2 if form.filter.cuda_profile else 1)) // 16)
        * 16
    )
    threads = min(threads, _EXCHANGE_BYTES * strip.lanes // (footprint * (strip.lanes + 1)) // 32 * 32 or 32)
    macros = {
        "VALUE_T": C_TYPES[form.value_dtype],
        "LOCATION_T": C_TYPES[form.location_dtype],
        "WEIGHT_T": C_TYPES[form.weight_dtype],
        "REFERENCE_T": C_TYPES[form.reference_dtype],
        "REAL_T": C_TYPES[form.real],
        "CHANNELS": form.channels,
        "LEVELS": len(form.points),
        "SIDES": 2 * len(form.points),
        "POINTS_PER_LEVEL": ", ".join(map(str, form.points)),
        "REFERENCE_SIZE": form.reference_size,
        "THREADS": threads,
        "UNROLL": table[f"{name}_unroll"] if form.filter.taps <= 2 else 1,
        **strip.macros(),
        **form.filter.macros(),
        **({"SINK": sink} if sink else {}),
    }
    return Plan(Kernel(f"{name}.cu", name, macros, variant), threads, threads // strip.lanes)


def _launch(host: Host, call: Call, rows: Array, sink: str | None, *outputs: Any) -> None:
    kernel, threads, per_block = plan(call.form, sampling.alignment(call.value, rows), host.variant, sink)
    images, pixels, heads, _ = call.value.shape
    queries = call.locations.shape[1]
    levels = call.sizes or (0, 0) * len(call.form.points), call.shapes, call.starts
    inputs = call.value, *levels, call.locations, call.weights, call.reference, pixels, queries, heads
    kernel.launch(host, images * heads * blocks_for(queries, per_block), threads, *inputs, rows, *outputs)


def forward(host: Host, call: Call, out: Array) -> None:
    _launch(host, call, out, None)


def backward(host: Host, call: Call, grad_output: Array, needs: Sequence[bool]) -> list[Array | None]:
    form = call.form
    locations = weights = per_head = value = reference = None
    if any(needs[1:]):
        locations, weights = (
            host.empty(array.shape, array.dtype) for array in (call.locations, call.weights)
        )
    if needs[3]:
        per_head = host.empty((*call.locations.shape[:4], form.reference_size), form.real)

    def launch(sink: str, sums: Any, scales: Any, fixed: Any, headroom: int) -> None:
        others = (None, None, None) if sink == sampling.MEASURE else (locations, weights, per_head)
        _launch(host, call, grad_output, sink, *others, sums[0], scales[0], fixed[0], headroom)

    if needs[0]:
        most_terms = call.locations.shape[1] * sum(form.points) * form.filter.taps**2
        (sums,) = sampling.accumulate(host, [call.value.shape], form.real, most_terms, launch)
        value = host.dense(sums, form.value_dtype)
    else:
        launch(sampling.ATOMIC, [None], [None], [None], 0)
    if per_head and call.reference:
        reference = host.empty(call.reference.shape, call.reference.dtype)
        sampling.sum_middle_axis(
            host, per_head, call.value.shape[2], len(form.points) * form.reference_size, reference
        )
    return [value, locations, weights, reference]
