"""Deformable attention as `mmcv._ext` has it."""

from typing import Any

from rtkernels.ext._routing import exchange, routed
from rtkernels.ops import attention

_INPUTS = (
    "value",
    "value_spatial_shapes",
    "value_level_start_index",
    "sampling_locations",
    "attention_weights",
)
_GRADIENTS = "grad_value", "grad_sampling_loc", "grad_attn_weight"


def _prepare(*inputs: Any, **others: Any) -> tuple[Any, attention.PlainArgs[Any], dict[str, Any]]:
    """The call's exchange, and the operator's arguments and options."""
    arrays = exchange(**dict(zip(_INPUTS, inputs, strict=True)), **others)
    shapes, options = arrays.levels("value_spatial_shapes", "value_level_start_index")
    samples = arrays["sampling_locations"], arrays["attention_weights"]
    return arrays, attention.PlainArgs(arrays["value"], shapes, (), *samples), options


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
    arrays, inputs, options = _prepare(value, *levels, sampling_locations, attention_weights)
    return arrays.compute(attention.PLAIN, inputs, **options)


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
    given = value, value_spatial_shapes, value_level_start_index, sampling_locations, attention_weights
    gradients = dict(zip(_GRADIENTS, (grad_value, grad_sampling_loc, grad_attn_weight), strict=True))
    arrays, inputs, options = _prepare(*given, grad_output=grad_output, **gradients)
    backward = (
        attention.PLAIN_BACKWARD,
        attention.PlainBackwardArgs(arrays["grad_output"], (True,) * 3, inputs),
    )
    arrays.write_gradients(_GRADIENTS, *backward, of=(attention.PLAIN, inputs), **options)
