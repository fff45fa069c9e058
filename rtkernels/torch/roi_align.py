"""`rtkernels::roi_align_rotated`, for one level or many, with its two backward operators."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from rtkernels.ops import roi_align
from rtkernels.ops.roi_align import rules
from rtkernels.ops.roi_align.rules import Pooling, is_channels_last, strides_for
from rtkernels.runtime.arrays import Array
from rtkernels.runtime.host import Host
from rtkernels.torch import replay
from rtkernels.torch.bridge import describe, hidden_from_dynamo, register
from rtkernels.torch.shortcut import bare_apply, needs_autograd, untracked_layout

_POOLING = (
    "int height, int width, float[] spatial_scales, int sampling_ratio, "
    "bool aligned, bool clockwise, float finest_scale"
)


def _pooling(height: int, width: int, scales: Sequence[float], *others: Any) -> Pooling:
    return Pooling(height, width, tuple(scales), *others[:4])


def _forward_pass(host: Host, arrays: list[Array], pooling: Pooling) -> list[Array]:
    return [roi_align.forward(host, arrays[:-1], arrays[-1], pooling)]


def _backward_pass(host: Host, arrays: list[Array], *settings: Any) -> list[Array]:
    return roi_align.backward(host, arrays[0], arrays[1], *settings)


def _box_pass(host: Host, arrays: list[Array], pooling: Pooling) -> list[Array]:
    return [roi_align.box_backward(host, arrays[0], arrays[1:-1], arrays[-1], pooling)]


def _forward(features: list[Tensor], rois: Tensor, *settings: Any) -> Tensor:
    return replay.run(_forward_pass, settings[-1], (*features, rois), _pooling(*settings))[0]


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
    layout = tuple(_shapes(sizes)), channels_last
    return replay.run(_backward_pass, settings[-1], (grad_output, rois), _pooling(*settings), *layout)


def _fake_feature_gradients(
    grad_output: Tensor, rois: Tensor, sizes: list[int], channels_last: bool, *_: Any
) -> list[Tensor]:
    return [
        grad_output.new_empty_strided(shape, strides_for(shape, channels_last)) for shape in _shapes(sizes)
    ]


def _box_gradient(grad_output: Tensor, features: list[Tensor], rois: Tensor, *settings: Any) -> Tensor:
    return replay.run(_box_pass, settings[-1], (grad_output, *features, rois), _pooling(*settings))[0]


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
        grad_features = _backward_operator(grad_output, rois, ctx.sizes, ctx.channels_last, *ctx.settings)
    grad_rois = _box_backward_operator(grad_output, features, rois, *ctx.settings) if features else None
    return (grad_features, grad_rois, *[None] * 9)


pool = register(
    f"roi_align_rotated(Tensor[] features, Tensor rois, {_POOLING}, bool box_grad, str route) -> Tensor",
    _forward,
    fake_forward,
    _backward,
    _setup_context,
)


class RoIAlignRotated(torch.autograd.Function):
    """What `pool` does, for eager calls without the dispatcher."""

    @staticmethod
    def forward(ctx: Any, layout: Hashable, pooling: Pooling, rois: Tensor, *features: Tensor) -> Tensor:
        output = replay.run(_forward_pass, "auto", (*features, rois), pooling, layout=layout)[0]
        ctx.save_for_backward(rois, *(features if ctx.needs_input_grad[2] else ()))
        shapes = tuple([tuple(feature.shape) for feature in features])
        ctx.settings = pooling, shapes, is_channels_last(shapes[0], features[0].stride())
        return output

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Any, ...]:
        (rois, *features), (pooling, shapes, channels_last) = ctx.saved_tensors, ctx.settings
        layout = untracked_layout(grad_output, rois, *features)
        settings = *pooling[:2], list(pooling.scales), *pooling[3:], "auto"
        if not any(ctx.needs_input_grad[3:]):
            grad_features = [None] * len(shapes)
        elif layout:
            grad_features = replay.run(
                _backward_pass, "auto", (grad_output, rois), *ctx.settings, layout=layout
            )
        else:
            sizes = [size for shape in shapes for size in shape]
            grad_features = _backward_operator(grad_output, rois, sizes, channels_last, *settings)
        box_gradient = _box_gradient if layout else _box_backward_operator
        return (
            None,
            None,
            box_gradient(grad_output, features, rois, *settings) if features else None,
            *grad_features,
        )


_apply = bare_apply(RoIAlignRotated)


@hidden_from_dynamo
def pool_directly(
    layout: Hashable, features: list[Tensor], rois: Tensor, pooling: Pooling, box_grad: bool
) -> Tensor:
    if rois.requires_grad and not box_grad:
        rois = rois.detach()
    if needs_autograd(rois, *features):
        return _apply(layout, pooling, rois, *features)
    return replay.run(_forward_pass, "auto", (*features, rois), pooling, layout=layout)[0]
