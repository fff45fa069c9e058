"""Launches cuda_src/attention/attention_*.cu."""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

from rtkernels.ops.attention.rules import DenseInputs, Form
from rtkernels.ops.checks import MAX_SIDE
from rtkernels.ops.sampling import cuda as sampling
from rtkernels.ops.sampling.cuda import Plan, plan_for
from rtkernels.ops.tuning import launch_table
from rtkernels.runtime.arrays import ITEMSIZE, Array
from rtkernels.runtime.cuda.launch import blocks_for
from rtkernels.runtime.host import Host
from rtkernels.runtime.route import Overrides

LAUNCH = {
    "attention_forward_threads": 256,
    "attention_backward_threads": 128,
    "attention_forward_lanes": 32,
    "attention_backward_lanes": 32,
    "attention_forward_unroll": 2,
    "attention_backward_unroll": 2,
    # attention_patch_forward.cu. A patch is `turns` blocks' worth of queries, in a strip of `rows` rows.
    "attention_patch_forward": False,
    "attention_patch_threads": 512,
    "attention_patch_turns": 4,
    "attention_patch_rows": 16,
    # attention_scatter.cu. A patch has a query for every four threads.
    "attention_scatter": False,
    "attention_scatter_threads": 512,
    "attention_scatter_rows": 8,
}
_EXCHANGE_BYTES, _SHARED_BYTES = 40 << 10, 48 << 10
_SCATTER_OWNERS, _SCATTER_LANES = 4, 8  # a level's usual points, and a head's usual vectors
_MOST_TURNS = 1024


def _macros(form: Form) -> dict[str, object]:
    return {
        "VALUE_T": form.value_dtype,
        "LOCATION_T": form.location_dtype,
        "WEIGHT_T": form.weight_dtype,
        "REFERENCE_T": form.reference_dtype,
        "REAL_T": form.real,
        "CHANNELS": form.channels,
        "LEVELS": len(form.points),
        "SIDES": 2 * len(form.points),
        "POINTS_PER_LEVEL": ", ".join(map(str, form.points)),
        "REFERENCE_SIZE": form.reference_size,
    }


@lru_cache(maxsize=1024)
def plan(form: Form, alignment: int, variant: Overrides, sink: str | None = None) -> Plan:
    """The forward kernel, or with a `sink` the backward one."""
    name = "attention_backward" if sink else "attention_forward"
    table = launch_table(variant)
    threads = table[f"{name}_threads"]
    # Backward takes four channels a thread in any dtype: that is one vector atomic.
    strip = sampling.strip_for(
        form.channels, form.value_dtype, alignment, table[f"{name}_lanes"], 4 if sink else 8
    )
    macros = _macros(form) | {"UNROLL": table[f"{name}_unroll"] if form.filter.taps <= 2 else 1, "SINK": sink}
    if not sink and table["attention_patch_forward"]:
        name, threads = "attention_patch_forward", table["attention_patch_threads"]
        macros["STRIP_ROWS"] = min(table["attention_patch_rows"], MAX_SIDE)
    # The footprints that a block passes round must fit in shared memory, beside the levels.
    per_tap = 4 + ITEMSIZE[form.real] * (2 if form.filter.cuda_profile else 1)
    footprint = blocks_for(2 * form.filter.taps * per_tap, 16) * 16
    threads = min(threads, _EXCHANGE_BYTES * strip.lanes // (footprint * (strip.lanes + 1)) // 32 * 32 or 32)
    return plan_for(name, variant, threads, strip, form.filter, macros)._replace(spans=1)


@lru_cache(maxsize=1024)
def scatter_plan(form: Form, alignment: int, variant: Overrides, sink: str) -> Plan:
    table = launch_table(variant)
    strip = sampling.strip_for(form.channels, form.value_dtype, alignment, _SCATTER_LANES, 4)
    real, levels = ITEMSIZE[form.real], 16 * (sum(form.points) + 8)
    # In shared memory: a share of a query's gradient, four padded taps, and two buckets.
    per_thread = (strip.channels * real + 8 + real) / _SCATTER_OWNERS + 4.5 * (real + 5) + 12
    threads = table["attention_scatter_threads"]
    while threads * per_thread + levels > _SHARED_BYTES:
        threads = threads // 64 * 32
    rows = min(table["attention_scatter_rows"], MAX_SIDE)
    macros = _macros(form) | {"UNROLL": 1, "SINK": sink, "OWNERS": _SCATTER_OWNERS, "STRIP_ROWS": rows}
    chosen = plan_for("attention_scatter", variant, threads, strip, form.filter, macros)
    return chosen._replace(rows_per_block=threads // _SCATTER_OWNERS, spans=min(chosen.spans, 65535))


def _launch(host: Host, chosen: Plan, call: DenseInputs, first: Sequence[Array], *last: Any) -> None:
    """`first` and `last` are the arguments before and after those that describe the samples."""
    images, pixels, heads, _ = call.value.shape
    queries = call.locations.shape[1]
    levels = call.sizes or (0, 0) * len(call.form.points), call.shapes, call.starts
    samples = *levels, call.locations, call.weights, call.reference, pixels, queries, heads
    grid = images * heads * blocks_for(queries, chosen.rows_per_block), chosen.spans
    chosen.kernel.launch(host, grid, chosen.threads, *first, *samples, *last)


def forward(host: Host, call: DenseInputs, out: Array) -> None:
    chosen = plan(call.form, sampling.alignment(call.value, out), host.variant)
    if chosen.kernel.entry == "attention_forward":
        _launch(host, chosen, call, [call.value], out)
        return
    is_encoder = call.locations.shape[1] == call.value.shape[1]  # other queries share no pixels
    turns = min(launch_table(host.variant)["attention_patch_turns"], _MOST_TURNS) if is_encoder else 1
    chosen = chosen._replace(rows_per_block=turns * chosen.rows_per_block)
    _launch(host, chosen, call, [call.value], out, turns)


def backward(host: Host, call: DenseInputs, grad_output: Array, needs: Sequence[bool]) -> list[Array | None]:
    form = call.form
    locations = weights = per_head = value = reference = None
    into_value, into_locations, into_weights = call.destinations
    if any(needs[1:]):
        locations = into_locations or host.empty(call.locations.shape, call.locations.dtype)
        weights = into_weights or host.empty(call.weights.shape, call.weights.dtype)
    if needs[3]:
        per_head = host.empty((*call.locations.shape[:4], form.reference_size), form.real)

    def launch(sink: str, sums: Any, scales: Any, fixed: Any, headroom: int) -> None:
        others = (None, None, None) if sink == sampling.MEASURE else (locations, weights, per_head)
        chosen = plan(form, sampling.alignment(call.value, grad_output), host.variant, sink)
        _launch(
            host, chosen, call, [call.value], grad_output, *others, sums[0], scales[0], fixed[0], headroom
        )

    def scatter(sink: str, sums: Any, scales: Any, fixed: Any, headroom: int) -> None:
        chosen = scatter_plan(form, sampling.alignment(grad_output), host.variant, sink)
        _launch(host, chosen, call, [], grad_output, sums[0], scales[0], fixed[0], headroom)

    sorts = launch_table(host.variant)["attention_scatter"] and form.filter.taps <= 2
    if needs[0]:
        most_terms = call.locations.shape[1] * sum(form.points) * form.filter.taps**2
        zeros = [host.clear(into_value)] if into_value and into_value.dtype == form.real else []
        (sums,) = sampling.accumulate(
            host, [call.value.shape], form.real, most_terms, scatter if sorts else launch, zeros
        )
        value = sums if into_value else host.dense(sums, form.value_dtype)  # `run` converts into the former
    if not needs[0] or (sorts and locations):
        launch(sampling.ATOMIC, [None], [None], [None], 0)
    if per_head and call.reference:
        reference = host.empty(call.reference.shape, call.reference.dtype)
        sampling.sum_middle_axis(
            host, per_head, call.value.shape[2], len(form.points) * form.reference_size, reference
        )
    return [value, locations, weights, reference]
