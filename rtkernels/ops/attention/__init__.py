"""Multi-scale deformable attention on `Array`s: `plain` or `fused` checks a call, the passes run it."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache, lru_cache
from types import ModuleType
from typing import Any

from rtkernels.ops import checks
from rtkernels.ops.attention import rules
from rtkernels.ops.attention.rules import Call, Form
from rtkernels.ops.checks import Description, Signature, signature
from rtkernels.runtime.arrays import CPU, Array, compute_dtype
from rtkernels.runtime.host import Host
from rtkernels.runtime.route import Variant

Shapes = Array | Sequence[int]  # [L, 2], or flat: height, width, height, width...


@cache
def _kernels(backend: str) -> ModuleType:
    if backend == "cpu":
        from rtkernels.ops.attention import cpu

        return cpu
    from rtkernels.ops.attention import cuda

    return cuda


# A model repeats a few signatures, and checking one takes as long as a small call's kernel.
@lru_cache(maxsize=1024)
def _form(variant: Variant, levels: int, points: tuple[int, ...], method: str, *inputs: Signature) -> Form:
    """`inputs` are the value, locations, weights and, in the fused form, reference points."""
    value, locations, weights, *reference = [Description(*signature) for signature in inputs]
    if reference:
        points = rules.check_fused(value, levels, reference[0], locations, weights)
    else:
        points = rules.check_plain(value, levels, locations, weights, points, method)
    filter = (method == "bilinear" and variant.filter) or rules.METHODS[method]
    dtypes = value.dtype, locations.dtype, weights.dtype, (reference or [locations])[0].dtype
    reference_size = reference[0].shape[3] if reference else 0
    return Form(value.shape[3], points, filter, *dtypes, reference_size, compute_dtype(*dtypes))


def _levels(
    host: Host, pixels: int, levels: int, shapes: Shapes, starts: Array | None
) -> tuple[tuple[int, ...] | None, Array | None, Array | None]:
    """A call's `sizes`, `shapes` and `starts`."""
    sizes = on_device = None
    if not isinstance(shapes, Array):
        sizes = rules.checked_sizes(pixels, *shapes)
    elif host.backend != CPU and shapes.device == host.device:
        on_device = host.dense(shapes, "int64")  # reading them would wait for the device
    else:
        sizes = rules.checked_sizes(pixels, *shapes.tolist())
    if starts is None:
        return sizes, on_device, None
    checks.expect_shape("level_start_index", starts, "[L]", (levels,))
    if "int" not in starts.dtype:
        raise TypeError(f"level_start_index has dtype {starts.dtype}; expected integers")
    if sizes is not None and starts.device == CPU:
        rules.check_starts(starts.tolist(), sizes)
        return sizes, None, None
    if starts.device != host.device:
        raise ValueError(f"level_start_index is on {starts.device}; expected it with spatial_shapes")
    return sizes, on_device, host.dense(starts, "int64")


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
    count, dense = rules.count_levels(shapes, value.device), host.dense
    form = _form(
        host.variant, count, tuple(points_per_level), method, *map(signature, (value, locations, weights))
    )
    levels = _levels(host, value.shape[1], count, shapes, level_starts)
    return Call(form, dense(value), *levels, dense(locations), dense(weights), None)


def fused(host: Host, value: Array, shapes: Shapes, reference: Array, offsets: Array, logits: Array) -> Call:
    count, dense = rules.count_levels(shapes, value.device), host.dense
    form = _form(host.variant, count, (), "bilinear", *map(signature, (value, offsets, logits, reference)))
    levels = _levels(host, value.shape[1], count, shapes, None)
    return Call(form, dense(value), *levels, dense(offsets), dense(logits), dense(reference))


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
