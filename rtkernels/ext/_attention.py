"""Deformable attention as `mmcv._ext` has it."""

from typing import Any

from rtkernels._untraced import untraced
from rtkernels.ext._exchange import Exchange
from rtkernels.ops import attention
from rtkernels.ops.attention.rules import Call

_INPUTS = (
    "value",
    "value_spatial_shapes",
    "value_level_start_index",
    "sampling_locations",
    "attention_weights",
)


def _exchange(*inputs: Any, **others: Any) -> Exchange:
    return Exchange(**dict(zip(_INPUTS, inputs, strict=True)), **others)


def _checked(arrays: Exchange) -> Call:
    value, shapes, starts, locations, weights = (arrays[name] for name in _INPUTS)
    return attention.plain(arrays.host, value, shapes, locations, weights, level_starts=starts)


@untraced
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
        return arrays.give(attention.forward(arrays.host, _checked(arrays)))


@untraced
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
    gradients = {
        "grad_value": grad_value,
        "grad_sampling_loc": grad_sampling_loc,
        "grad_attn_weight": grad_attn_weight,
    }
    with _exchange(*inputs, grad_output=grad_output, **gradients) as arrays:
        call = _checked(arrays)
        shapes = call.value.shape, call.locations.shape, call.weights.shape
        targets = [arrays.destination(name, shape) for name, shape in zip(gradients, shapes, strict=True)]
        results = attention.backward(arrays.host, call, arrays["grad_output"], (True, True, True))
        for target, result in zip(targets, filter(None, results), strict=True):
            arrays.host.copy(target, result)
