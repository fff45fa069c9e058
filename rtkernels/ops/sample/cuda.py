"""Launches cuda_src/sample/sample_gather.cu, sample_scatter.cu and sample_project.cu."""

from __future__ import annotations

from functools import lru_cache
from math import prod
from typing import Any

from rtkernels.ops.sample.rules import MAX_OUT_AXES
from rtkernels.ops.sample.strided import Form, StridedSamples
from rtkernels.ops.sampling import cuda as sampling
from rtkernels.ops.sampling.cuda import Plan, plan_for
from rtkernels.ops.tuning import launch_table
from rtkernels.runtime.arrays import Array
from rtkernels.runtime.cuda.launch import blocks_for
from rtkernels.runtime.host import Host
from rtkernels.runtime.route import Overrides

LAUNCH = {"sample_threads": 128, "sample_lanes": 32}
_ROW_TABLE = 4 * (1 + MAX_OUT_AXES)


@lru_cache(maxsize=1024)
def plan(
    name: str,
    form: Form,
    alignment: int,
    variant: Overrides,
    sink: str | None = None,
    correlates: bool = False,
) -> Plan:
    table, axes = launch_table(variant), len(form.borders)
    # Scatter takes four channels a thread in any dtype: that is one vector atomic.
    strip = sampling.strip_for(
        form.channels, form.value_dtype, alignment, table["sample_lanes"], 4 if sink else 8
    )
    types = zip(("POINT_T", "WEIGHT_T", "ORIGIN_T"), form.dtypes, strict=True)
    macros = {
        "VALUE_T": form.value_dtype,
        **{macro: dtype or form.real for macro, dtype in types},
        "REAL_T": form.real,
        "CHANNELS": form.channels,
        "AXES": axes,
        "AXIS_BORDERS": ", ".join(f"Border::{border}" for border in form.borders),
        "PARAMETERS": form.filter.parameters,
        "TERMS": axes * form.filter.taps**2 if form.filter.polynomials else 1,
        "ROW_TABLE": _ROW_TABLE,
        "SINK": sink,
        **({"CORRELATES": 1} if correlates else {}),
    }
    return plan_for(name, variant, table["sample_threads"], strip, form.filter, macros)


def _launch(host: Host, call: StridedSamples, chosen: Plan, together: int, *own: Any) -> None:
    table = [number for axis, size in enumerate(call.rows) for number in (size, *call.strides(axis))]
    inner, rows = [stride for axis in (-3, -2, -1) for stride in call.strides(axis)], prod(call.rows)
    chosen.kernel.launch(
        *(host, blocks_for(rows * call.groups // together, chosen.rows_per_block), chosen.threads),
        *(*call.operands, call.batch, call.parameters, call.parameters.strides[0] if call.parameters else 0),
        *(call.polynomials or (0,), table + [0] * (_ROW_TABLE - len(table)), len(call.rows), inner),
        *(rows, call.images, call.sides, call.groups, call.points, *own),
    )


def gather(host: Host, call: StridedSamples, value: Array, out: Array) -> None:
    chosen = plan("sample_gather", call.form, sampling.alignment(value, out), host.variant)
    _launch(host, call, chosen, 1, value, value.strides[0], out)


def scatter(host: Host, call: StridedSamples, grad_output: Array) -> Array:
    form, pixels = call.form, prod(call.sides)

    def launch(sink: str, sums: Any, scales: Any, fixed: Any, headroom: int) -> None:
        chosen = plan("sample_scatter", form, sampling.alignment(grad_output), host.variant, sink)
        _launch(host, call, chosen, 1, grad_output, pixels, sums[0], scales[0], fixed[0], headroom)

    most_terms = prod(call.rows if call.batch else call.rows[1:]) * call.points * form.taps
    shape = call.images, pixels, call.groups, form.channels
    return sampling.accumulate(host, [shape], form.real, most_terms, launch)[0]


def project(
    host: Host, call: StridedSamples, value: Array, grad_output: Array, *results: Array | None
) -> None:
    chosen = plan("sample_project", call.form, sampling.alignment(value, grad_output), host.variant)
    together = call.groups if call.form.shared_points else 1
    _launch(host, call, chosen, together, value, value.strides[0], grad_output, together, *results)


def correlate(host: Host, call: StridedSamples, value: Array, query: Array, out: Array) -> None:
    chosen = plan("sample_project", call.form, sampling.alignment(value, query), host.variant, None, True)
    _launch(host, call, chosen, 1, value, value.strides[0], query, 1, None, out, None)
