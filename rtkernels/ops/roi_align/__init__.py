"""Rotated RoIAlign over one feature map or a pyramid of them, with a backward operator for each input."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from rtkernels.ops import checks
from rtkernels.ops.checks import Description
from rtkernels.ops.declaration import Backward, Operator, in_cuda, kernel_pass
from rtkernels.ops.roi_align import rules
from rtkernels.ops.roi_align.rules import Form, Pooling, is_channels_last, strides_for
from rtkernels.ops.sampling.filters import ROI_BILINEAR
from rtkernels.runtime.arrays import Array, Shape, compute_dtype
from rtkernels.runtime.host import Host

_POOLING = (  # the fields of `Pooling`
    "int height, int width, float[] spatial_scales, int sampling_ratio, "
    "bool aligned, bool clockwise, float finest_scale"
)


def _run_pass(host: Host, name: str, values: Array, rois: Array, *arguments: Any) -> Any:
    real = compute_dtype(values.dtype, rois.dtype)
    form = Form(values.shape[1], values.dtype, rois.dtype, real, host.variant.filter or ROI_BILINEAR)
    form.filter.expect_parameters(0)
    return kernel_pass(host, __name__, name, "roi_align_")(host, form, *arguments)


def _in_layout(host: Host, array: Array, channels_last: bool, dtype: str) -> Array:
    strides = strides_for(array.shape, channels_last)
    if array.dtype == dtype and (
        array.strides == strides or (array.permute(0, 2, 3, 1) if channels_last else array).contiguous
    ):
        return array
    result = host.empty(array.shape, dtype, strides)
    host.copy(result, array)
    return result


def _pool(host: Host, out: Array, features: list[Array], rois: Array, *settings: Any) -> None:
    channels_last, pooling = is_channels_last(features[0]), Pooling(*settings[:-1])
    features = [_in_layout(host, feature, channels_last, out.dtype) for feature in features]
    _run_pass(host, "forward", out, rois, features, host.dense(rois), pooling, channels_last, out)


def _replays(host: Host, features: list[Array], rois: Array, *settings: Any) -> bool:
    return in_cuda(host) or rules.is_small(features[0], rois, Pooling(*settings[:-1]))


def _kind(channels: int, levels: int, channels_last: bool) -> str:
    return f"{channels} channels, {levels} level{'s' * (levels > 1)}, {'NHWC' if channels_last else 'NCHW'}"


def _kind_of(features: list[Array], *_: Any) -> str:
    return _kind(features[0].shape[1], len(features), is_channels_last(features[0]))


def _gradients(backward: Backward, grad_output: Any, features: Any, rois: Any, *settings: Any) -> Any:
    found, pooling = {}, settings[:-1]
    if "features" in backward.needs:
        sizes = tuple([size for feature in features for size in feature.shape])
        channels_last = is_channels_last(backward.describe(features[0]))
        found["features"] = backward.call(FEATURE_BACKWARD, grad_output, rois, sizes, channels_last, *pooling)
    if "rois" in backward.needs:
        found["rois"] = backward.call(BOX_BACKWARD, grad_output, features, rois, *pooling)
    return found


POOL = Operator(
    "roi_align_rotated",
    f"Tensor[] features, Tensor rois, {_POOLING}, bool box_grad",
    lambda features, rois, *settings: rules.check(features, rois, Pooling(*settings[:-1])),
    fill=_pool,
    gradients=_gradients,
    differentiable=("features", "rois"),
    gradient_if={"rois": "box_grad"},
    unread=lambda needs: () if "rois" in needs else ("features",),
    replays=_replays,
    known_as={"features": "input"},
    tuned_by=_kind_of,
)


def _shapes(sizes: Sequence[int]) -> list[Shape]:
    return [tuple(sizes[i : i + 4]) for i in range(0, len(sizes), 4)]


def _infer_feature_gradients(
    grad_output: Description, rois: Description, sizes: Sequence[int], channels_last: bool, *pooling: Any
) -> list[Description]:
    dtype, device = grad_output.dtype, rois.device
    checks.expect_floats("grad_output", grad_output, device)
    features = [Description(x, dtype, device, strides_for(x, channels_last)) for x in _shapes(sizes)]
    checks.expect_gradient_of(rules.check(features, rois, Pooling(*pooling)), grad_output)
    return features


def _feature_gradients(
    host: Host, grad_output: Array, rois: Array, sizes: Sequence[int], channels_last: bool, *pooling: Any
) -> list[Array]:
    shapes = _shapes(sizes)
    if not grad_output.size:
        return [host.zeros(shape, grad_output.dtype, strides_for(shape, channels_last)) for shape in shapes]
    planar = not is_channels_last(grad_output)  # the incoming gradient keeps whichever layout it has
    grad_output = _in_layout(host, grad_output, not planar, grad_output.dtype)
    arguments = grad_output, planar, host.dense(rois), Pooling(*pooling), shapes, channels_last
    return _run_pass(host, "backward", grad_output, rois, *arguments)


def _second_gradients(backward: Backward, incoming: Any, grad_output: Any, rois: Any, *settings: Any) -> Any:
    """Pooling is linear in the features, so the incoming gradients take their place."""
    backward.expect_built_in()
    found, features, pooling = {}, list(incoming), settings[2:]
    if "grad_output" in backward.needs:
        found["grad_output"] = backward.call(POOL, features, rois, *pooling, True)
    if "rois" in backward.needs:
        found["rois"] = backward.call(BOX_BACKWARD, grad_output, features, rois, *pooling)
    return found


FEATURE_BACKWARD = Operator(
    "roi_align_rotated_backward",
    f"Tensor grad_output, Tensor rois, SymInt[] sizes, bool channels_last, {_POOLING}",
    _infer_feature_gradients,
    returns="Tensor[]",
    compute=_feature_gradients,
    gradients=_second_gradients,
    differentiable=("grad_output", "rois"),
    replays=in_cuda,
    tuned_by=lambda _, rois, sizes, channels_last, *pooling: _kind(sizes[1], len(sizes) // 4, channels_last),
)


def _infer_box_gradient(grad_output: Any, features: Any, rois: Any, *pooling: Any) -> Description:
    checks.expect_gradient_of(rules.check(features, rois, Pooling(*pooling)), grad_output)
    return checks.like(rois)


def _box_gradient(host: Host, grad_output: Array, features: list[Array], rois: Array, *pooling: Any) -> Array:
    """The number of samples and the level count as constants."""
    if not grad_output.size:
        return host.zeros(rois.shape, rois.dtype)
    channels_last, dtype = is_channels_last(features[0]), features[0].dtype
    grad_output, *features = (_in_layout(host, x, channels_last, dtype) for x in (grad_output, *features))
    arguments = grad_output, features, host.dense(rois), Pooling(*pooling), channels_last
    return _run_pass(host, "box_backward", grad_output, rois, *arguments)


BOX_BACKWARD = Operator(
    "roi_align_rotated_box_backward",
    f"Tensor grad_output, Tensor[] features, Tensor rois, {_POOLING}",
    _infer_box_gradient,
    compute=_box_gradient,
    differentiable=("grad_output", "features", "rois"),  # by torch/composed
    replays=lambda host, _, *arguments: _replays(host, *arguments, True),
    tuned_by=lambda _, *arguments: _kind_of(*arguments),
)
