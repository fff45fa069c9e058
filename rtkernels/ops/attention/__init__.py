"""Multi-scale deformable attention on `Array`s: `plain` or `fused` checks a call, the passes run it."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache
from types import ModuleType
from typing import Any

from rtkernels.ops import checks
from rtkernels.ops.attention import rules
from rtkernels.ops.attention.rules import Call, Form
from rtkernels.ops.sampling.filters import BILINEAR, Filter
from rtkernels.runtime.arrays import CPU, Array, compute_dtype
from rtkernels.runtime.host import Host

Shapes = Array | Sequence[int]  # [L, 2], or flat: height, width, height, width...


@cache
def _kernels(backend: str) -> ModuleType:
    if backend == "cpu":
        from rtkernels.ops.attention import cpu

        return cpu
    from rtkernels.ops.attention import cuda

    return cuda


def _call(
    host: Host,
    value: Array,
    shapes: Shapes,
    starts: Array | None,
    points: tuple[int, ...],
    filter: Filter,
    locations: Array,
    weights: Array,
    reference: Array | None,
) -> Call:
    # Sizes that lie on a GPU stay there, since reading them would wait for the device.
    on_device = isinstance(shapes, Array) and host.backend != CPU and shapes.device == host.device
    sizes = None
    if not on_device:
        flat = shapes.numpy().ravel().tolist() if isinstance(shapes, Array) else shapes
        sizes = rules.checked_sizes(value.shape[1], *flat)
    if starts is not None:
        checks.expect_shape("level_start_index", starts, "[L]", (len(points),))
        if "int" not in starts.dtype:
            raise TypeError(f"level_start_index has dtype {starts.dtype}; expected integers")
        if sizes is not None and starts.device == CPU:
            rules.check_starts(starts.numpy().tolist(), sizes)
            starts = None
        elif starts.device != host.device:
            raise ValueError(f"level_start_index is on {starts.device}; expected it with spatial_shapes")
    dtypes = value.dtype, locations.dtype, weights.dtype, (reference or locations).dtype
    reference_size = reference.shape[3] if reference else 0
    if filter is BILINEAR:
        filter = host.variant.filter or filter
    form = Form(value.shape[3], points, filter, *dtypes, reference_size, compute_dtype(*dtypes))
    dense = host.dense
    return Call(
        form,
        dense(value),
        sizes,
        dense(shapes, "int64") if isinstance(shapes, Array) and on_device else None,
        starts and dense(starts, "int64"),
        dense(locations),
        dense(weights),
        reference and dense(reference),
    )


def plain(
    host: Host,
    value: Array,
    shapes: Shapes,
    locations: Array,
    weights: Array,
    points_per_level: Sequence[int] = (),
    method: str = "bilinear",
    level_starts: Array | None = None,
) -> Call:
    """`level_starts` other than the running sum are refused: by ValueError, or on a GPU by NaN."""
    levels = rules.count_levels(shapes, value.device)
    points = rules.check_plain(value, levels, locations, weights, points_per_level, method)
    return _call(host, value, shapes, level_starts, points, rules.METHODS[method], locations, weights, None)


def fused(host: Host, value: Array, shapes: Shapes, reference: Array, offsets: Array, logits: Array) -> Call:
    points = rules.check_fused(value, rules.count_levels(shapes, value.device), reference, offsets, logits)
    return _call(host, value, shapes, None, points, BILINEAR, offsets, logits, reference)


def _pass(host: Host, name: str) -> Any:
    return host.variant.functions.get(f"attention_{name}") or getattr(_kernels(host.backend), name)


def forward(host: Host, call: Call, out: Array | None = None) -> Array:
    shape, dtype = rules.output_shape(call.value, call.locations), call.value.dtype
    result = checks.destination(host, out, shape, dtype)
    if 0 in shape or 0 in call.locations.shape or 0 in call.value.shape:
        return checks.deliver(host, host.zeros(shape, dtype), out)
    _pass(host, "forward")(host, call, result)
    return checks.deliver(host, result, out)


def backward(
    host: Host, call: Call, grad_output: Array, needs: Sequence[bool] = (True,) * 4
) -> list[Array | None]:
    """Gradients of value, locations, weights and (fused) reference points; None where not needed."""
    checks.expect_floats("grad_output", grad_output, host.device)
    checks.expect_shape(
        "grad_output", grad_output, "[B, Q, H*D]", rules.output_shape(call.value, call.locations)
    )
    inputs = call.value, call.locations, call.weights, call.reference
    wanted = [array if need else None for array, need in zip(inputs, (*needs, False), strict=False)]
    if 0 in call.locations.shape or 0 in call.value.shape:
        return [array and host.zeros(array.shape, array.dtype) for array in wanted]
    grad_output = host.dense(grad_output, call.value.dtype)
    gradients = _pass(host, "backward")(host, call, grad_output, [array is not None for array in wanted])
    return [array and gradient for array, gradient in zip(wanted, gradients, strict=True)]
