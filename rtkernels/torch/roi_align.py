"""`rtkernels::roi_align_rotated`, for one level or many, with its two backward operators."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from rtkernels.ops import roi_align
from rtkernels.ops.roi_align import rules
from rtkernels.ops.roi_align.rules import Pooling, is_channels_last, strides_for
from rtkernels.torch.bridge import TorchHost, describe, hidden_from_dynamo, register, tensor_of, view
from rtkernels.torch.shortcut import needs_no_dispatch

_POOLING = (
    "int height, int width, float[] spatial_scales, int sampling_ratio, "
    "bool aligned, bool clockwise, float finest_scale"
)


def _pooling(height: int, width: int, scales: Sequence[float], *others: Any) -> Pooling:
    return Pooling(height, width, tuple(scales), *others[:4])


@hidden_from_dynamo
def pool_directly(features: list[Tensor], rois: Tensor, pooling: Pooling, route: str) -> Tensor:
    maps, boxes = list(map(view, features)), view(rois)
    return roi_align.forward(
        TorchHost((maps[0] if maps else boxes).device, route), maps, boxes, pooling
    ).owner


def _forward(features: list[Tensor], rois: Tensor, *settings: Any) -> Tensor:
    return pool_directly(features, rois, _pooling(*settings), settings[-1])


def fake_forward(features: list[Tensor], rois: Tensor, *settings: Any) -> Tensor:
    rules.check([describe(feature) for feature in features], describe(rois), _pooling(*settings))
    first = features[0]
    shape = rois.shape[0], first.shape[1], *settings[:2]
    return first.new_empty_strided(shape, strides_for(shape, is_channels_last(first.shape, first.stride())))


def _shapes(sizes: Sequence[int]) -> list[tuple[int, ...]]:
    return [tuple(sizes[i : i + 4]) for i in range(0, len(sizes), 4)]


def _feature_gradients(
    grad_output: Tensor, rois: Tensor, sizes: list[int], channels_last: bool, *settings: Any
) -> list[Tensor]:
    gradient = view(grad_output)
    host, pooling = TorchHost(gradient.device, settings[-1]), _pooling(*settings)
    return [
        tensor_of(g)
        for g in roi_align.backward(host, gradient, view(rois), pooling, _shapes(sizes), channels_last)
    ]


def _fake_feature_gradients(
    grad_output: Tensor, rois: Tensor, sizes: list[int], channels_last: bool, *_: Any
) -> list[Tensor]:
    return [
        grad_output.new_empty_strided(shape, strides_for(shape, channels_last)) for shape in _shapes(sizes)
    ]


def _box_gradient(grad_output: Tensor, features: list[Tensor], rois: Tensor, *settings: Any) -> Tensor:
    gradient, maps = view(grad_output), [view(feature) for feature in features]
    host = TorchHost(gradient.device, settings[-1])
    return roi_align.box_backward(host, gradient, maps, view(rois), _pooling(*settings)).owner


_backward_operator = register(
    f"roi_align_rotated_backward(Tensor grad_output, Tensor rois, SymInt[] sizes, "
    f"bool channels_last, {_POOLING}, str route) -> Tensor[]",
    _feature_gradients,
    _fake_feature_gradients,
)
_box_backward_operator = register(
    f"roi_align_rotated_box_backward(Tensor grad_output, Tensor[] features, Tensor rois, "
    f"{_POOLING}, str route) -> Tensor",
    _box_gradient,
    lambda grad_output, features, rois, *_: rois.new_empty(rois.shape),
)


def _setup_context(ctx: Any, inputs: Sequence[Any], output: Tensor) -> None:
    features, rois, *pooling, box_grad, route = inputs
    # Only the boxes' gradient needs the features kept.
    ctx.save_for_backward(rois, *(features if box_grad and rois.requires_grad else ()))
    ctx.sizes = [size for feature in features for size in feature.shape]
    ctx.needs_features = any(feature.requires_grad for feature in features)
    ctx.channels_last = is_channels_last(features[0].shape, features[0].stride())
    ctx.settings = (*pooling, route)


def _backward(ctx: Any, grad_output: Tensor) -> tuple[Any, ...]:
    rois, *features = ctx.saved_tensors
    grad_features: Any = [None] * (len(ctx.sizes) // 4)
    if ctx.needs_features:
        gradients = _feature_gradients if needs_no_dispatch(grad_output, rois) else _backward_operator
        grad_features = gradients(grad_output, rois, ctx.sizes, ctx.channels_last, *ctx.settings)
    grad_rois = _box_backward_operator(grad_output, features, rois, *ctx.settings) if features else None
    return (grad_features, grad_rois, *[None] * 9)


pool = register(
    f"roi_align_rotated(Tensor[] features, Tensor rois, {_POOLING}, bool box_grad, str route) -> Tensor",
    _forward,
    fake_forward,
    _backward,
    _setup_context,
)
