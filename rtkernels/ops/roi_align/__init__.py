"""Rotated RoIAlign over one feature map or a pyramid of them, with a backward operator for each input."""

from __future__ import annotations

from typing import Any

from rtkernels.ops import checks
from rtkernels.ops.checks import Described, Description, is_channels_last, strides_for
from rtkernels.ops.declaration import Backward, Operator, in_cuda, kernel_pass
from rtkernels.ops.roi_align import rules
from rtkernels.ops.roi_align.rules import BoxBackwardArgs, FeatureBackwardArgs, Form, PoolArgs, Regions
from rtkernels.ops.sampling.filters import ROI_BILINEAR
from rtkernels.runtime.arrays import Array, Shape, compute_dtype
from rtkernels.runtime.host import Host

_Reading = PoolArgs[Array] | BoxBackwardArgs[Array]  # the arguments of those that read the features


def _regions(
    host: Host,
    args: _Reading | FeatureBackwardArgs[Array],
    dtype: str,
    shapes: tuple[Shape, ...],
    channels_last: bool,
) -> Regions:
    rois, filter = host.dense(args.rois), host.variant.filter or ROI_BILINEAR
    filter.expect_parameters(0)
    form = Form(shapes[0][1], dtype, rois.dtype, compute_dtype(dtype, rois.dtype), filter)
    return Regions(form, rois, args.pooling, shapes, channels_last)


def _in_layout(host: Host, array: Array, channels_last: bool, dtype: str) -> Array:
    strides = strides_for(array.shape, channels_last)
    if array.dtype == dtype and (
        array.strides == strides or (array.permute(0, 2, 3, 1) if channels_last else array).contiguous
    ):
        return array
    result = host.empty(array.shape, dtype, strides)
    host.copy(result, array)
    return result


def _read(host: Host, args: _Reading) -> tuple[Regions, list[Array]]:
    """And the features, all dense in the layout of the first."""
    channels_last, dtype = is_channels_last(args.features[0]), args.features[0].dtype
    regions = _regions(host, args, dtype, tuple([x.shape for x in args.features]), channels_last)
    return regions, [_in_layout(host, x, channels_last, dtype) for x in args.features]


def _replays(host: Host, args: _Reading) -> bool:
    first = args.features[0]
    return in_cuda(host) or rules.is_small(args.rois, args.pooling, first.shape[1], is_channels_last(first))


def _kind(channels: int, levels: int, channels_last: bool) -> str:
    return f"{channels} channels, {levels} level{'s' * (levels > 1)}, {'NHWC' if channels_last else 'NCHW'}"


def _kind_of(args: _Reading) -> str:
    return _kind(args.features[0].shape[1], len(args.features), is_channels_last(args.features[0]))


def _gradients(backward: Backward, grad_output: Any, args: PoolArgs[Any]) -> dict[str, Any]:
    features, rois, pooling, found = args.features, args.rois, args.pooling, {}
    if "features" in backward.needs:
        sizes = tuple([size for feature in features for size in feature.shape])
        channels_last = is_channels_last(backward.describe(features[0]))
        by_features = FeatureBackwardArgs(grad_output, rois, sizes, channels_last, pooling)
        found["features"] = backward.call(FEATURE_BACKWARD, by_features)
    if "rois" in backward.needs:
        found["rois"] = backward.call(BOX_BACKWARD, BoxBackwardArgs(grad_output, features, rois, pooling))
    return found


POOL = Operator[PoolArgs[Any]](
    "roi_align_rotated",
    PoolArgs,
    lambda args: rules.check(args.features, args.rois, args.pooling),
    fill=lambda host, args, out: kernel_pass(host, __name__, "forward")(host, *_read(host, args), out),
    gradients=_gradients,
    differentiable=("features", "rois"),
    gradient_if={"rois": "box_grad"},
    unread=lambda needs: () if "rois" in needs else ("features",),
    replays=_replays,
    known_as={"features": "input"},
    tuned_by=_kind_of,
)


def _infer_feature_gradients(args: FeatureBackwardArgs[Described]) -> list[Description]:
    dtype, device = args.grad_output.dtype, args.rois.device
    checks.expect_floats("grad_output", args.grad_output, device)
    features = [Description(x, dtype, device, strides_for(x, args.channels_last)) for x in args.shapes]
    checks.expect_gradient_of(rules.check(features, args.rois, args.pooling), args.grad_output)
    return features


def _feature_gradients(host: Host, args: FeatureBackwardArgs[Array]) -> list[Array]:
    dtype = args.grad_output.dtype
    if not args.grad_output.size:
        return [host.zeros(shape, dtype, strides_for(shape, args.channels_last)) for shape in args.shapes]
    planar = not is_channels_last(args.grad_output)  # the incoming gradient keeps whichever layout it has
    grad_output = _in_layout(host, args.grad_output, not planar, dtype)
    regions = _regions(host, args, dtype, args.shapes, args.channels_last)
    return kernel_pass(host, __name__, "backward")(host, regions, grad_output, planar)


def _second_gradients(backward: Backward, incoming: Any, args: FeatureBackwardArgs[Any]) -> dict[str, Any]:
    """Pooling is linear in the features, so the incoming gradients take their place."""
    backward.expect_built_in()
    features, rois, pooling, found = list(incoming), args.rois, args.pooling, {}
    if "grad_output" in backward.needs:
        found["grad_output"] = backward.call(POOL, PoolArgs(features, rois, pooling, box_grad=True))
    if "rois" in backward.needs:
        by_boxes = BoxBackwardArgs(args.grad_output, features, rois, pooling)
        found["rois"] = backward.call(BOX_BACKWARD, by_boxes)
    return found


FEATURE_BACKWARD = Operator[FeatureBackwardArgs[Any]](
    "roi_align_rotated_backward",
    FeatureBackwardArgs,
    _infer_feature_gradients,
    returns="Tensor[]",
    compute=_feature_gradients,
    gradients=_second_gradients,
    differentiable=("grad_output", "rois"),
    replays=lambda host, args: (
        in_cuda(host) or rules.is_small(args.rois, args.pooling, args.shapes[0][1], args.channels_last)
    ),
    tuned_by=lambda args: _kind(args.shapes[0][1], len(args.shapes), args.channels_last),
)


def _infer_box_gradient(args: BoxBackwardArgs[Described]) -> Description:
    checks.expect_gradient_of(rules.check(args.features, args.rois, args.pooling), args.grad_output)
    return checks.like(args.rois)


def _box_gradient(host: Host, args: BoxBackwardArgs[Array]) -> Array:
    """The number of samples and the level count as constants."""
    if not args.grad_output.size:
        return host.zeros(args.rois.shape, args.rois.dtype)
    regions, features = _read(host, args)
    grad_output = _in_layout(host, args.grad_output, regions.channels_last, regions.form.dtype)
    return kernel_pass(host, __name__, "box_backward")(host, regions, features, grad_output)


BOX_BACKWARD = Operator[BoxBackwardArgs[Any]](
    "roi_align_rotated_box_backward",
    BoxBackwardArgs,
    _infer_box_gradient,
    compute=_box_gradient,
    differentiable=("grad_output", "features", "rois"),  # by derivatives.py
    replays=_replays,
    tuned_by=_kind_of,
)
