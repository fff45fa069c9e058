"""Deformable attention as `mmcv._ext` has it."""

from collections.abc import Sequence
from typing import Any

from rtkernels.ext._exchange import Exchange
from rtkernels.ext._routing import routed
from rtkernels.ops import attention
from rtkernels.ops.declaration import Operator
from rtkernels.runtime.arrays import Array

_INPUTS = (
    "value",
    "value_spatial_shapes",
    "value_level_start_index",
    "sampling_locations",
    "attention_weights",
)
_GRADIENTS = "grad_value", "grad_sampling_loc", "grad_attn_weight"


def _exchange(*inputs: Any, **others: Any) -> Exchange:
    return Exchange(**dict(zip(_INPUTS, inputs, strict=True)), **others)


def _run(arrays: Exchange, operator: Operator, *first: Any, out: Sequence[Array] = ()) -> Sequence[Array]:
    value, shapes, starts, locations, weights = (arrays[name] for name in _INPUTS)
    inputs = value, shapes, (), locations, weights, (), "bilinear"
    return operator.run(arrays.host, *first, *inputs, out=out, starts=starts)


@routed
def ms_deform_attn_forward(
    value: Any,
    value_spatial_shapes: Any,
    value_level_start_index: Any,
    sampling_locations: Any,
    attention_weights: Any,
    im2col_step: int = 64,
) -> Any:
    """`rtkernels.ms_deform_attn`; returns [B, Q, H*D] in `value`'s framework.

    The levels must follow one another: any other `value_level_start_index` is refused, by `ValueError`
    on the CPU and by NaN results on a GPU. `im2col_step` has no effect.
    """
    levels = value_spatial_shapes, value_level_start_index
    with _exchange(value, *levels, sampling_locations, attention_weights) as arrays:
        return arrays.give(_run(arrays, attention.PLAIN)[0])


@routed
def ms_deform_attn_backward(
    value: Any,
    value_spatial_shapes: Any,
    value_level_start_index: Any,
    sampling_locations: Any,
    attention_weights: Any,
    grad_output: Any,
    grad_value: Any,
    grad_sampling_loc: Any,
    grad_attn_weight: Any,
    im2col_step: int = 64,
) -> None:
    """Overwrites the last three arrays with the gradients of `ms_deform_attn_forward`."""
    inputs = value, value_spatial_shapes, value_level_start_index, sampling_locations, attention_weights
    gradients = dict(zip(_GRADIENTS, (grad_value, grad_sampling_loc, grad_attn_weight), strict=True))
    with _exchange(*inputs, grad_output=grad_output, **gradients) as arrays:
        shapes = [arrays[name].shape for name in ("value", "sampling_locations", "attention_weights")]
        out = [*map(arrays.destination, gradients, shapes)]
        _run(arrays, attention.PLAIN_BACKWARD, arrays["grad_output"], (True, True, True), out=out)
