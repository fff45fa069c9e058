"""Rotated RoIAlign on `Array`s, over one feature map or a pyramid of them."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache, lru_cache
from types import ModuleType
from typing import Any

from rtkernels.ops import checks
from rtkernels.ops.checks import Described, Description, Signature, signature
from rtkernels.ops.roi_align import rules
from rtkernels.ops.roi_align.rules import Form, Pooling, is_channels_last, strides_for
from rtkernels.ops.sampling.filters import ROI_BILINEAR
from rtkernels.runtime.arrays import Array, Shape, compute_dtype
from rtkernels.runtime.host import Host
from rtkernels.runtime.route import Variant


@cache
def _kernels(backend: str) -> ModuleType:
    if backend == "cpu":
        from rtkernels.ops.roi_align import cpu

        return cpu
    from rtkernels.ops.roi_align import cuda

    return cuda


def _pass(host: Host, name: str) -> Any:
    return host.variant.functions.get(f"roi_align_{name}") or getattr(_kernels(host.backend), name)


def _form(variant: Variant, values: Described, rois: Described) -> Form:
    real = compute_dtype(values.dtype, rois.dtype)
    return Form(values.shape[1], values.dtype, rois.dtype, real, variant.filter or ROI_BILINEAR)


# A model repeats a few signatures, and checking one takes as long as a small call's kernel.
@lru_cache(maxsize=1024)
def _checked_form(variant: Variant, pooling: Pooling, rois: Signature, *features: Signature) -> Form:
    maps, boxes = [Description(*feature) for feature in features], Description(*rois)
    rules.check(maps, boxes, pooling)
    return _form(variant, maps[0], boxes)


def _in_layout(host: Host, array: Array, channels_last: bool, dtype: str) -> Array:
    strides = strides_for(array.shape, channels_last)
    if array.dtype == dtype and (
        array.strides == strides or (array.permute(0, 2, 3, 1) if channels_last else array).contiguous
    ):
        return array
    result = host.empty(array.shape, dtype, strides)
    host.copy(result, array)
    return result


def _dense_features(host: Host, features: Sequence[Array]) -> tuple[list[Array], bool]:
    channels_last = is_channels_last(features[0].shape, features[0].strides)
    return [_in_layout(host, feature, channels_last, feature.dtype) for feature in features], channels_last


def _check_gradient(host: Host, grad_output: Array, rois: Array, channels: int, pooling: Pooling) -> None:
    checks.expect_floats("grad_output", grad_output, host.device)
    checks.expect_shape("grad_output", grad_output, "[K, C, h, w]", (rois.shape[0], channels, *pooling[:2]))


def forward(
    host: Host, features: Sequence[Array], rois: Array, pooling: Pooling, out: Array | None = None
) -> Array:
    form = _checked_form(host.variant, pooling, signature(rois), *map(signature, features))
    features, channels_last = _dense_features(host, features)
    shape = rois.shape[0], features[0].shape[1], pooling.height, pooling.width
    result = checks.destination(host, out, shape, features[0].dtype, strides_for(shape, channels_last))
    if 0 not in shape:
        _pass(host, "forward")(host, form, features, host.dense(rois), pooling, channels_last, result)
    return checks.deliver(host, result, out)


def backward(
    host: Host,
    grad_output: Array,
    rois: Array,
    pooling: Pooling,
    shapes: Sequence[Shape],
    channels_last: bool,
) -> list[Array]:
    """The gradients of features of these shapes, in `grad_output`'s dtype."""
    for shape in shapes:
        if len(shape) != 4:
            raise ValueError(f"the input's gradient has shape {list(shape)}; expected [B, C, H, W]")
    rules.check_pooling(pooling, rois, shapes, host.device)
    _check_gradient(host, grad_output, rois, shapes[0][1], pooling)
    if 0 in grad_output.shape:
        return [host.zeros(shape, grad_output.dtype, strides_for(shape, channels_last)) for shape in shapes]
    # The incoming gradient keeps whichever layout it has.
    planar = not is_channels_last(grad_output.shape, grad_output.strides)
    grad_output = _in_layout(host, grad_output, not planar, grad_output.dtype)
    form = _form(host.variant, grad_output, rois)
    return _pass(host, "backward")(
        host, form, grad_output, planar, host.dense(rois), pooling, shapes, channels_last
    )


def box_backward(
    host: Host, grad_output: Array, features: Sequence[Array], rois: Array, pooling: Pooling
) -> Array:
    """The gradient of `rois`. The number of samples and the level count as constants."""
    rules.check(features, rois, pooling)
    _check_gradient(host, grad_output, rois, features[0].shape[1], pooling)
    if 0 in grad_output.shape:
        return host.zeros(rois.shape, rois.dtype)
    features, channels_last = _dense_features(host, features)
    grad_output = _in_layout(host, grad_output, channels_last, features[0].dtype)
    form = _form(host.variant, grad_output, rois)
    return _pass(host, "box_backward")(
        host, form, grad_output, features, host.dense(rois), pooling, channels_last
    )
