"""Launches cuda_src/attention_forward.cu, attention_backward.cu and attention_scatter.cu."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache, lru_cache
from typing import Any, NamedTuple

from rtkernels.ops.attention.rules import Call, Form
from rtkernels.ops.sampling import cuda as sampling
from rtkernels.ops.tuning import launch_table
from rtkernels.runtime.arrays import ITEMSIZE, Array
from rtkernels.runtime.host import Host
from rtkernels.runtime.launch import Kernel, blocks_for, multiprocessors
from rtkernels.runtime.route import Variant
from rtkernels.runtime.source import C_TYPES

_SHARED_BYTES = 48 << 10
_SCATTER_OWNERS, _SCATTER_LANES = 4, 8  # a level's usual points, and a head's usual vectors
_FINISH_THREADS, _FINISH_PER_THREAD = 256, 4


class Plan(NamedTuple):
    kernel: Kernel
    threads: int
    tile_queries: int
    blocks_per_multiprocessor: int  # 0 gives every tile a block
    spans: int = 1


def _plan(
    name: str,
    form: Form,
    variant: Variant,
    encoder: bool,
    strip: sampling.Strip,
    threads: int,
    owners: int,
    **switches: bool,
) -> Plan:
    table = launch_table(variant)
    # A thread that holds several vectors needs the registers of two.
    resident = table[
        f"{name if encoder or name == 'attention_scatter' else 'attention_decoder'}_resident"
    ] // min(strip.packs, 2)
    threads = min(threads, max(32, resident // 32 * 32))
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
        "ENCODER": encoder,
        "STRIP_ROWS": table[f"{name}_strip_rows"],
        "UNROLL": table[f"{name}_unroll"],
        "OWNERS": owners,
        **sampling.block_macros(threads, resident, form.real),
        **strip.macros(),
        **form.filter.macros(),
        **switches,
    }
    # An encoder's blocks stay and take tile after tile, which finds the last tile's pixels in the L1 cache.
    staying = max(1, resident // threads) * table[f"{name}_waves"] if encoder else 0
    return Plan(Kernel(f"{name}.cu", name, macros, variant), threads, threads // owners, staying)


@lru_cache(maxsize=1024)
def gather_plan(
    name: str, form: Form, alignment: int, variant: Variant, encoder: bool, scatters: bool = False
) -> Plan:
    """For attention_forward and attention_backward."""
    table = launch_table(variant)
    # A thread that scatters takes four channels in any dtype: that is one vector atomic.
    strip = sampling.strip_for(
        form.channels, form.value_dtype, alignment, table[f"{name}_lanes"], 4 if scatters else 8
    )
    threads = table[f"{name}_threads" if encoder else "attention_decoder_threads"]
    if form.real == "float64":
        threads = min(threads, 256)  # leaves each all the registers that it can use
    return _plan(name, form, variant, encoder, strip, threads, strip.lanes, SCATTERS=scatters)


@lru_cache(maxsize=1024)
def scatter_plan(
    form: Form,
    alignment: int,
    variant: Variant,
    encoder: bool,
    fixed_point: bool = False,
    measures: bool = False,
) -> Plan:
    strip = sampling.strip_for(form.channels, form.value_dtype, alignment, _SCATTER_LANES, 4)
    real, levels = ITEMSIZE[form.real], 16 * (sum(form.points) + len(form.points) + 4)
    # In shared memory: a share of a query's gradient, four padded taps, and two buckets.
    per_thread = (strip.channels * real + 8 + real) / _SCATTER_OWNERS + 4.5 * (real + 5) + 12
    threads = launch_table(variant)["attention_scatter_threads"]
    while threads * per_thread + levels > _SHARED_BYTES:
        threads = threads // 64 * 32
    switches = {"FIXED_POINT": fixed_point, "MEASURES": measures}
    plan = _plan("attention_scatter", form, variant, encoder, strip, threads, _SCATTER_OWNERS, **switches)
    return plan._replace(spans=min(blocks_for(form.channels, strip.channels), 65535))


@cache
def finish_kernel(real: str, dtype: str, channels: int) -> Kernel:
    macros = {
        "REAL_T": C_TYPES[real],
        "OUT_T": C_TYPES[dtype],
        "CHANNELS": channels,
        "PER_THREAD": _FINISH_PER_THREAD,
    }
    return Kernel("fixed_point_finish.cu", "fixed_point_finish", macros)


def _is_encoder(call: Call) -> bool:
    """A guess, which decides only the order of the work."""
    return call.locations.shape[1] == call.value.shape[1]


def _launch(host: Host, plan: Plan, call: Call, source: Array, *others: Any) -> None:
    images, pixels, heads, _ = call.value.shape
    queries = call.locations.shape[1]
    tiles = images * heads * blocks_for(queries, plan.tile_queries)
    blocks = min(tiles, plan.blocks_per_multiprocessor * multiprocessors(host) or tiles)
    levels = call.sizes or (0, 0) * len(call.form.points), call.shapes, call.starts
    samples = call.locations, call.weights, call.reference, tiles, pixels, queries, heads
    plan.kernel.launch(host, (blocks, plan.spans), plan.threads, source, *levels, *samples, *others)


def forward(host: Host, call: Call, out: Array) -> None:
    alignment = sampling.alignment(call.value, out)
    plan = gather_plan("attention_forward", call.form, alignment, host.variant, _is_encoder(call))
    _launch(host, plan, call, call.value, out)


def _fixed_point_gradient(host: Host, call: Call, grad_output: Array) -> Array:
    form, shape = call.form, call.value.shape
    headroom = (call.locations.shape[1] * sum(form.points) * form.filter.taps**2).bit_length()
    scales, sums = host.zeros(shape[:3], "int32"), host.zeros((*shape, ITEMSIZE[form.real] // 4), "int64")
    for measures in (True, False):
        plan = scatter_plan(
            form, sampling.alignment(grad_output), host.variant, _is_encoder(call), True, measures
        )
        _launch(host, plan, call, grad_output, None, scales, sums, headroom)
    gradient = host.empty(shape, form.value_dtype)
    blocks = blocks_for(gradient.size, _FINISH_THREADS * _FINISH_PER_THREAD)
    finish = finish_kernel(form.real, form.value_dtype, form.channels)
    finish.launch(host, blocks, _FINISH_THREADS, gradient, scales, sums, headroom, gradient.size)
    return gradient


def backward(host: Host, call: Call, grad_output: Array, needs: Sequence[bool]) -> list[Array | None]:
    form, encoder = call.form, _is_encoder(call)
    locations = weights = per_head = value = sums = reference = None
    if any(needs[1:]):
        locations, weights = (host.empty(x.shape, x.dtype) for x in (call.locations, call.weights))
    if needs[3]:
        per_head = host.empty((*call.locations.shape[:4], form.reference_size), form.real)
    if needs[0] and host.deterministic:
        value = _fixed_point_gradient(host, call, grad_output)
    elif needs[0]:
        sums = host.zeros(call.value.shape, form.real)
    if sums and encoder:
        plan = scatter_plan(form, sampling.alignment(grad_output), host.variant, encoder)
        _launch(host, plan, call, grad_output, sums, None, None, 0)
    scatters = sums is not None and not encoder
    if locations or scatters:
        alignment = sampling.alignment(call.value, grad_output)
        plan = gather_plan("attention_backward", form, alignment, host.variant, encoder, scatters)
        _launch(
            host,
            plan,
            call,
            call.value,
            grad_output,
            locations,
            weights,
            per_head,
            sums if scatters else None,
        )
    if sums:
        value = host.dense(sums, form.value_dtype)
    if per_head and call.reference:
        reference = host.empty(call.reference.shape, call.reference.dtype)
        sampling.sum_middle_axis(
            host, per_head, call.value.shape[2], len(form.points) * form.reference_size, reference
        )
    return [value, locations, weights, reference]
