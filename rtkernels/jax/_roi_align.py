"""Rotated RoIAlign for JAX."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any

from rtkernels.jax._callback import as_jax, describe, differentiable, like, run
from rtkernels.ops import roi_align
from rtkernels.ops.roi_align import rules
from rtkernels.runtime import route
from rtkernels.runtime.arrays import Array
from rtkernels.runtime.host import Host


def roi_align_rotated(
    input: Any,
    rois: Any,
    output_size: int | Sequence[int],
    spatial_scale: float = 1.0,
    sampling_ratio: int = 0,
    aligned: bool = True,
    clockwise: bool = False,
    *,
    box_grad: bool = False,
) -> Any:
    """`rtkernels.roi_align_rotated` on JAX arrays: [B, C, H, W] and [K, 6] give [K, C, h, w]."""
    pooling = rules.make_pooling(output_size, [spatial_scale], sampling_ratio, aligned, clockwise)
    return _pool([as_jax("input", input)], rois, pooling, box_grad)


def multi_level_roi_align_rotated(
    features: Sequence[Any],
    rois: Any,
    output_size: int | Sequence[int],
    spatial_scales: Sequence[float],
    sampling_ratio: int = 0,
    aligned: bool = True,
    clockwise: bool = False,
    *,
    finest_scale: float = 56,
    box_grad: bool = False,
) -> Any:
    """`rtkernels.multi_level_roi_align_rotated` on JAX arrays."""
    if not isinstance(features, list | tuple):
        raise TypeError(f"features is a {type(features).__name__}; expected a list or tuple of feature maps")
    pooling = rules.make_pooling(
        output_size, spatial_scales, sampling_ratio, aligned, clockwise, finest_scale
    )
    return _pool(
        [as_jax(f"features[{i}]", level) for i, level in enumerate(features)], rois, pooling, box_grad
    )


def _pool(features: list[Any], rois: Any, pooling: rules.Pooling, box_grad: bool) -> Any:
    rois = as_jax("rois", rois)
    rules.check([describe(level) for level in features], describe(rois), pooling)
    hashable = pooling._replace(scales=tuple(pooling.scales))
    return _operator(hashable, bool(box_grad), route.current.route)(rois, *features)


@lru_cache(maxsize=256)
def _operator(pooling: rules.Pooling, box_grad: bool, route: str) -> Callable[..., Any]:
    """Takes rois, then the levels."""

    def forward_kernel(host: Host, outputs: list[Array], inputs: list[Array]) -> None:
        roi_align.forward(host, inputs[1:], inputs[0], pooling, outputs[0])

    def feature_kernel(host: Host, outputs: list[Array], inputs: list[Array]) -> None:
        shapes = [output.shape for output in outputs]
        results = roi_align.backward(host, inputs[0], inputs[1], pooling, shapes, channels_last=False)
        for output, result in zip(outputs, results, strict=True):
            host.copy(output, result)

    def box_kernel(host: Host, outputs: list[Array], inputs: list[Array]) -> None:
        host.copy(outputs[0], roi_align.box_backward(host, inputs[0], inputs[2:], inputs[1], pooling))

    def forward(rois: Any, *features: Any) -> Any:
        output = like(features[0], (rois.shape[0], features[0].shape[1], pooling.height, pooling.width))
        return run(forward_kernel, route, [output], [rois, *features])[0]

    def backward(grad_output: Any, rois: Any, *features: Any) -> list[Any]:
        # Two calls, so that XLA can drop the one whose result goes unused.
        grad_rois = (
            run(box_kernel, route, [like(rois)], [grad_output, rois, *features])[0] if box_grad else None
        )
        return [
            grad_rois,
            *run(feature_kernel, route, [like(level) for level in features], [grad_output, rois]),
        ]

    return differentiable(forward, backward)
