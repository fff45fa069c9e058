"""Rotated RoIAlign as `mmcv._ext` has it."""

import functools
from collections.abc import Callable
from typing import Any

from rtkernels.ext._routing import exchange, routed
from rtkernels.ops import checks, roi_align
from rtkernels.ops.roi_align import rules


def _taking_sample_num(function: Callable[..., None]) -> Callable[..., None]:
    """Early releases of mmcv call `sampling_ratio` so."""

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> None:
        if "sample_num" in kwargs:
            if "sampling_ratio" in kwargs:
                raise TypeError("got both sample_num and sampling_ratio; they are two names for one setting")
            kwargs["sampling_ratio"] = kwargs.pop("sample_num")
        function(*args, **kwargs)

    return call


@_taking_sample_num
@routed
def roi_align_rotated_forward(
    input: Any,
    rois: Any,
    output: Any,
    pooled_height: int,
    pooled_width: int,
    spatial_scale: float,
    sampling_ratio: int,
    aligned: bool,
    clockwise: bool,
) -> None:
    """Overwrites `output`, [K, C, pooled_height, pooled_width], with `rtkernels.roi_align_rotated`."""
    pooling = rules.make_pooling(
        (pooled_height, pooled_width), [spatial_scale], sampling_ratio, aligned, clockwise
    )
    arrays = exchange(input=input, rois=rois, output=output)
    arrays.write(["output"], roi_align.POOL, rules.PoolArgs([arrays["input"]], arrays["rois"], pooling))


@_taking_sample_num
@routed
def roi_align_rotated_backward(
    grad_output: Any,
    rois: Any,
    grad_input: Any,
    pooled_height: int,
    pooled_width: int,
    spatial_scale: float,
    sampling_ratio: int,
    aligned: bool,
    clockwise: bool,
) -> None:
    """Overwrites `grad_input`, [B, C, H, W], with the gradient of `roi_align_rotated_forward`."""
    pooling = rules.make_pooling(
        (pooled_height, pooled_width), [spatial_scale], sampling_ratio, aligned, clockwise
    )
    arrays = exchange(grad_output=grad_output, rois=rois, grad_input=grad_input)
    target = arrays.describe("grad_input")
    if len(target.shape) != 4:
        raise checks.wrong_shape("grad_input", target, "[B, C, H, W]")
    incoming = arrays.as_wide_as("grad_output", "grad_input")  # whose dtype the result takes
    layout = tuple(target.shape), checks.is_channels_last(target)
    # Pooling is linear, so any features of the right shape have this gradient.
    forward = roi_align.POOL, rules.PoolArgs([arrays["grad_input"]], arrays["rois"], pooling)
    backward = rules.FeatureBackwardArgs(incoming, arrays["rois"], *layout, pooling)
    arrays.write_gradients(["grad_input"], roi_align.FEATURE_BACKWARD, backward, of=forward)
