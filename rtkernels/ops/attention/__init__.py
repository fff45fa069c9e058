"""Multi-scale deformable attention, plain and fused, each with its backward operator."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import compress
from typing import Any

from rtkernels.ops import checks
from rtkernels.ops.attention import rules
from rtkernels.ops.attention.rules import (
    DenseInputs,
    Form,
    FusedArgs,
    FusedBackwardArgs,
    PlainArgs,
    PlainBackwardArgs,
)
from rtkernels.ops.declaration import Backward, Operator, always, kernel_pass
from rtkernels.runtime.arrays import CPU, Array, compute_dtype
from rtkernels.runtime.host import Host

_Args = PlainArgs[Array] | FusedArgs[Array]
_BackwardArgs = PlainBackwardArgs[Array] | FusedBackwardArgs[Array]


def _levels(host: Host, args: _Args, starts: Array | None) -> tuple[Any, Array | None, Array | None]:
    """The `sizes`, `shapes` and `starts` of `DenseInputs`."""
    shapes: Array | None = args.spatial_shapes
    sizes: tuple[int, ...] | None = args.level_sizes
    count = len(sizes or ()) // 2 if shapes is None else shapes.shape[0]
    if shapes is not None and host.backend != CPU and shapes.device == host.device:
        sizes, shapes = None, host.dense(shapes, "int64")  # reading them would wait for the device
    elif shapes is not None:
        sizes, shapes = rules.checked_sizes(args.value.shape[1], *shapes.tolist()), None
    if starts is None:
        return sizes, shapes, None
    checks.expect_shape("level_start_index", starts, "[L]", (count,))
    if "int" not in starts.dtype:
        raise TypeError(f"level_start_index has dtype {starts.dtype}; expected integers")
    if sizes is not None and starts.device == CPU:
        rules.check_starts(starts.tolist(), sizes)
        return sizes, None, None
    if starts.device != host.device:
        raise ValueError(f"level_start_index is on {starts.device}; expected it with spatial_shapes")
    return sizes, shapes, host.dense(starts, "int64")


def _as_plain(args: _Args) -> PlainArgs[Array]:
    """The kernels take the fused form's offsets and logits in the place of locations and weights."""
    return args if isinstance(args, PlainArgs) else args.plain(args.sampling_offsets, args.attention_logits)


def _dense_inputs(host: Host, args: _Args, starts: Array | None) -> DenseInputs:
    """`starts` other than the running sum are refused: by ValueError, or on a GPU by NaN."""
    plain, reference = _as_plain(args), args.reference_points if isinstance(args, FusedArgs) else None
    value, locations, weights = plain.value, plain.sampling_locations, plain.attention_weights
    filter = (plain.method == "bilinear" and host.variant.filter) or rules.METHODS[plain.method]
    filter.expect_parameters(0)
    dtypes = value.dtype, locations.dtype, weights.dtype, (reference or locations).dtype
    reference_size = reference.shape[3] if reference else 0
    form = Form(value.shape[3], plain.points, filter, *dtypes, reference_size, compute_dtype(*dtypes))
    levels, dense = _levels(host, args, starts), host.dense
    samples = dense(locations), dense(weights), reference and dense(reference)
    return DenseInputs(form, dense(value), *levels, *samples)


def _reads_nothing(call: DenseInputs) -> bool:
    return 0 in call.locations.shape or 0 in call.value.shape


def _attend(host: Host, args: _Args, out: Array, starts: Array | None = None) -> None:
    if _reads_nothing(call := _dense_inputs(host, args, starts)):
        host.copy(out, host.zeros(out.shape, out.dtype))
    else:
        kernel_pass(host, __name__, "forward")(host, call, out)


def _compute_gradients(
    host: Host, args: _BackwardArgs, starts: Array | None = None, destinations: Sequence[Array | None] = ()
) -> list[Array]:
    call, needs = _dense_inputs(host, args.forward, starts), [*args.needs, False][:4]
    if _reads_nothing(call):
        arrays: Any = call.value, call.locations, call.weights, call.reference
        return [host.zeros(array.shape, array.dtype) for array in compress(arrays, needs)]
    if destinations:
        remaining = iter(destinations)
        call = call._replace(destinations=[next(remaining) if need else None for need in needs[:3]])
    grad_output = host.dense(args.grad_output, call.value.dtype)
    return [*compress(kernel_pass(host, __name__, "backward")(host, call, grad_output, needs), needs)]


def _kind(args: _Args) -> str:
    plain, (_, pixels, _, channels) = _as_plain(args), args.value.shape
    queries = "encoder" if plain.sampling_locations.shape[1] == pixels else "decoder"
    return f"{queries}, {channels} channels, points {' '.join(map(str, plain.points))}, {plain.method}"


def _declare(
    name: str, arguments: Any, backward_arguments: Any, check: Callable[[Any], Any], inputs: tuple[str, ...]
) -> tuple[Operator[Any], Operator[Any]]:
    def gradients(backward: Backward, grad_output: Any, args: _Args) -> dict[str, Any]:
        needs = tuple([name in backward.needs for name in inputs])
        found = backward.call(backward_operator, backward_arguments(grad_output, needs, args))
        return dict(zip(compress(inputs, needs), found, strict=True))

    def infer_gradients(args: _BackwardArgs) -> list[checks.Description]:
        checks.expect_gradient_of(check(args.forward), args.grad_output)
        return [checks.like(getattr(args.forward, name)) for name in compress(inputs, args.needs)]

    shared: dict[str, Any] = {"replays": always, "planned_from": ("spatial_shapes",)}
    operator = Operator(
        name,
        arguments,
        check,
        fill=_attend,
        gradients=gradients,
        differentiable=inputs,
        batched=inputs,
        tuned_by=_kind,
        **shared,
    )
    backward_operator = Operator(
        f"{name}_backward",
        backward_arguments,
        infer_gradients,
        returns="Tensor[]",
        compute=_compute_gradients,
        takes_destinations=True,
        differentiable=("grad_output", *inputs),  # by derivatives.py
        batched=("grad_output", *inputs),
        tuned_by=lambda args: _kind(args.forward),
        **shared,
    )
    return operator, backward_operator


PLAIN: Operator[PlainArgs[Any]]
PLAIN_BACKWARD: Operator[PlainBackwardArgs[Any]]
FUSED: Operator[FusedArgs[Any]]
FUSED_BACKWARD: Operator[FusedBackwardArgs[Any]]
PLAIN, PLAIN_BACKWARD = _declare(
    "ms_deform_attn", PlainArgs, PlainBackwardArgs, rules.check_plain, rules.PLAIN_INPUTS
)
FUSED, FUSED_BACKWARD = _declare(
    "ms_deform_attn_fused", FusedArgs, FusedBackwardArgs, rules.check_fused, rules.FUSED_INPUTS
)
