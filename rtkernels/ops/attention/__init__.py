"""Multi-scale deformable attention, plain and fused, each with its backward operator.

Level sizes come as the array `spatial_shapes` or, if that is None, flat in `level_sizes`.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import compress
from typing import Any

from rtkernels.ops import checks
from rtkernels.ops.attention import rules
from rtkernels.ops.attention.rules import Call, Form
from rtkernels.ops.declaration import Backward, Operator, always, kernel_pass
from rtkernels.runtime.arrays import CPU, Array, compute_dtype
from rtkernels.runtime.host import Host


def _levels(
    host: Host, pixels: int, shapes: Array | None, sizes: tuple[int, ...] | None, starts: Array | None
) -> tuple[tuple[int, ...] | None, Array | None, Array | None]:
    """A call's `sizes`, `shapes` and `starts`."""
    count = len(sizes or ()) // 2 if shapes is None else shapes.shape[0]
    if shapes is not None and host.backend != CPU and shapes.device == host.device:
        sizes, shapes = None, host.dense(shapes, "int64")  # reading them would wait for the device
    elif shapes is not None:
        sizes, shapes = rules.checked_sizes(pixels, *shapes.tolist()), None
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


def _plain_call(
    host: Host,
    value: Array,
    shapes: Array | None,
    sizes: tuple[int, ...],
    locations: Array,
    weights: Array,
    points: tuple[int, ...] = (),
    method: str = "bilinear",
    starts: Array | None = None,
    reference: Array | None = None,
) -> Call:
    """`starts` other than the running sum are refused: by ValueError, or on a GPU by NaN."""
    points = points or (locations.shape[4],) * locations.shape[3]
    filter = (method == "bilinear" and host.variant.filter) or rules.METHODS[method]
    filter.expect_parameters(0)
    dtypes = value.dtype, locations.dtype, weights.dtype, (reference or locations).dtype
    reference_size = reference.shape[3] if reference else 0
    form = Form(value.shape[3], points, filter, *dtypes, reference_size, compute_dtype(*dtypes))
    levels, dense = _levels(host, value.shape[1], shapes, sizes, starts), host.dense
    return Call(form, dense(value), *levels, dense(locations), dense(weights), reference and dense(reference))


def _fused_call(host: Host, *arguments: Any) -> Call:
    value, shapes, sizes, reference, offsets, logits = arguments
    return _plain_call(host, value, shapes, sizes, offsets, logits, reference=reference)


def _reads_nothing(call: Call) -> bool:
    return 0 in call.locations.shape or 0 in call.value.shape


def _plain_kind(value: Array, *arguments: Any) -> str:
    _, _, locations, _, points, method = arguments
    counts = " ".join(map(str, points or (locations.shape[4],) * locations.shape[3]))
    queries = "encoder" if locations.shape[1] == value.shape[1] else "decoder"
    return f"{queries}, {value.shape[3]} channels, points {counts}, {method}"


def _fused_kind(value: Array, *arguments: Any) -> str:
    shapes, sizes, _, offsets, logits = arguments
    return _plain_kind(value, shapes, sizes, offsets, logits, (), "bilinear")


def _declare(
    name: str,
    parameters: str,
    check: Callable[..., Any],
    make_call: Callable[..., Call],
    kind: Callable[..., str],
    *inputs: str,
) -> tuple[Operator, Operator]:
    """`inputs` name the value, locations, weights and any reference points: the order of the gradients."""
    parameters = f"Tensor value, Tensor? spatial_shapes, SymInt[] level_sizes, {parameters}"

    def fill(host: Host, out: Array, *arguments: Any, **options: Any) -> None:
        call = make_call(host, *arguments, **options)
        if _reads_nothing(call):
            host.copy(out, host.zeros(out.shape, out.dtype))
        else:
            kernel_pass(host, __name__, "forward", "attention_")(host, call, out)

    def gradients(backward: Backward, grad_output: Any, *arguments: Any) -> dict[str, Any]:
        needs = tuple([name in backward.needs for name in inputs])
        found = backward.call(backward_operator, grad_output, needs, *arguments)
        return dict(zip(compress(inputs, needs), found, strict=True))

    def infer_gradients(grad_output: Any, needs: Sequence[bool], *arguments: Any) -> list[Any]:
        checks.expect_gradient_of(check(*arguments), grad_output)
        return [checks.like(arguments[operator.names.index(name)]) for name in compress(inputs, needs)]

    def compute_gradients(host: Host, grad_output: Array, needs: Any, *arguments: Any, **options: Any) -> Any:
        call, needs = make_call(host, *arguments, **options), [*needs, False][:4]
        if _reads_nothing(call):
            arrays: Any = call.value, call.locations, call.weights, call.reference
            return [host.zeros(array.shape, array.dtype) for array in compress(arrays, needs)]
        backward = kernel_pass(host, __name__, "backward", "attention_")
        return [*compress(backward(host, call, host.dense(grad_output, call.value.dtype), needs), needs)]

    shared: dict[str, Any] = {"replays": always, "planned_from": ("spatial_shapes",)}
    operator = Operator(
        name,
        parameters,
        check,
        fill=fill,
        gradients=gradients,
        differentiable=inputs,
        batched=inputs,
        tuned_by=kind,
        **shared,
    )
    backward_operator = Operator(
        f"{name}_backward",
        f"Tensor grad_output, bool[] needs, {parameters}",
        infer_gradients,
        returns="Tensor[]",
        compute=compute_gradients,
        differentiable=("grad_output", *inputs),  # by torch/composed
        batched=("grad_output", *inputs),
        tuned_by=lambda grad_output, needs, *arguments: kind(*arguments),
        **shared,
    )
    return operator, backward_operator


PLAIN, PLAIN_BACKWARD = _declare(
    "ms_deform_attn",
    "Tensor sampling_locations, Tensor attention_weights, int[] points_per_level, str method",
    rules.check_plain,
    _plain_call,
    _plain_kind,
    *("value", "sampling_locations", "attention_weights"),
)
FUSED, FUSED_BACKWARD = _declare(
    "ms_deform_attn_fused",
    "Tensor reference_points, Tensor sampling_offsets, Tensor attention_logits",
    rules.check_fused,
    _fused_call,
    _fused_kind,
    *("value", "sampling_offsets", "attention_logits", "reference_points"),
)
