"""Deformable attention for JAX."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from rtkernels.jax._callback import as_jax, describe, differentiable, jax, like, run
from rtkernels.ops import attention
from rtkernels.ops.attention import rules
from rtkernels.runtime import route
from rtkernels.runtime.arrays import CPU, Array
from rtkernels.runtime.host import Host


def ms_deform_attn(
    value: Any,
    spatial_shapes: Any,
    sampling_locations: Any,
    attention_weights: Any,
    *,
    points_per_level: Sequence[int] | None = None,
    method: str = "bilinear",
) -> Any:
    """`rtkernels.ms_deform_attn` on JAX arrays. `spatial_shapes` may be static or an array."""
    value = as_jax("value", value)
    samples = as_jax("sampling_locations", sampling_locations), as_jax("attention_weights", attention_weights)
    points = tuple(rules.flatten_points(() if points_per_level is None else points_per_level))
    locations, weights = map(describe, samples)
    shapes = _checked_shapes(
        value,
        spatial_shapes,
        lambda levels: rules.check_plain(describe(value), levels, locations, weights, points, method),
    )
    return _operator((points, method), route.current.route)(value, shapes, *samples)


def ms_deform_attn_fused(
    value: Any, spatial_shapes: Any, reference_points: Any, sampling_offsets: Any, attention_logits: Any
) -> Any:
    """`rtkernels.ms_deform_attn_fused` on JAX arrays."""
    value, reference = as_jax("value", value), as_jax("reference_points", reference_points)
    samples = as_jax("sampling_offsets", sampling_offsets), as_jax("attention_logits", attention_logits)
    shapes = _checked_shapes(
        value,
        spatial_shapes,
        lambda levels: rules.check_fused(describe(value), levels, *map(describe, (reference, *samples))),
    )
    return _operator(None, route.current.route)(value, shapes, *samples, reference)


def _checked_shapes(value: Any, given: Any, check_others: Callable[[int], object]) -> Any:
    """The level sizes as an array. Those known while tracing are checked now, others when the call runs."""
    is_array = isinstance(given, jax.Array | np.ndarray)
    check_others(rules.count_levels(describe(given) if is_array else rules.flatten_shapes(given), CPU))
    # `jit` turns the numbers in a list argument into tracers too.
    if not any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(given)):
        flat = rules.flatten_shapes(given.tolist() if is_array else given)
        return np.array(rules.checked_sizes(value.shape[1], *np.array(flat).tolist()), np.int32).reshape(
            -1, 2
        )
    return jax.numpy.asarray(given)


@lru_cache(maxsize=256)
def _operator(plain: tuple[tuple[int, ...], str] | None, route: str) -> Callable[..., Any]:
    """Takes value, shapes, locations and weights; or when fused, offsets, logits and reference points."""

    def checked(host: Host, value: Array, shapes: Array, *samples: Array) -> rules.Call:
        if plain is None:
            return attention.fused(host, value, shapes, samples[2], samples[0], samples[1])
        return attention.plain(host, value, shapes, samples[0], samples[1], *plain)

    def forward_kernel(host: Host, outputs: list[Array], inputs: list[Array]) -> None:
        attention.forward(host, checked(host, *inputs), outputs[0])

    def backward_kernel(host: Host, outputs: list[Array], inputs: list[Array]) -> None:
        results = attention.backward(host, checked(host, *inputs[1:]), inputs[0])
        for output, result in zip(outputs, filter(None, results), strict=True):
            host.copy(output, result)

    def forward(value: Any, shapes: Any, *samples: Any) -> Any:
        output = like(value, rules.output_shape(value, samples[0]))
        return run(forward_kernel, route, [output], [value, shapes, *samples])[0]

    def backward(grad_output: Any, value: Any, shapes: Any, *samples: Any) -> list[Any]:
        outputs = [like(array) for array in (value, *samples)]
        grad_value, *others = run(backward_kernel, route, outputs, [grad_output, value, shapes, *samples])
        return [grad_value, None, *others]

    return differentiable(forward, backward)
