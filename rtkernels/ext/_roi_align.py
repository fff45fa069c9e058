"""Rotated RoIAlign as `mmcv._ext` has it."""

import functools
from collections.abc import Callable
from typing import Any

from rtkernels.ext._exchange import Exchange
from rtkernels.ext._routing import routed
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
    with Exchange(input=input, rois=rois, output=output) as arrays:
        arguments = [arrays["input"]], arrays["rois"], *pooling, False
        out = arrays.destination("output", roi_align.POOL.infer(*arguments).shape)
        roi_align.POOL.run(arrays.host, *arguments, out=[out])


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
    with Exchange(grad_output=grad_output, rois=rois, grad_input=grad_input) as arrays:
        host, target = arrays.host, arrays.destination("grad_input")
        if len(target.shape) != 4:
            raise checks.wrong_shape("grad_input", target, "[B, C, H, W]")
        gradient = arrays["grad_output"]
        checks.expect_floats("grad_output", gradient, host.device)
        if target.itemsize > gradient.itemsize:  # the result comes in the incoming gradient's dtype
            gradient = host.dense(gradient, target.dtype)
        layout = target.shape, rules.is_channels_last(target)
        roi_align.FEATURE_BACKWARD.run(host, gradient, arrays["rois"], *layout, *pooling, out=[target])
