"""Deformable attention as one `sample` for each level."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial
from itertools import compress
from typing import Any

import torch
from torch import Tensor

from rtkernels.ops.sample import GATHER
from rtkernels.torch.pullback import pull_back
from rtkernels.torch.reference.attention import level_sizes, unfused
from rtkernels.torch.reference.pixels import widest_real


def _attend(
    call: Any,
    levels: Sequence[tuple[int, int]],
    value: Tensor,
    locations: Tensor,
    weights: Tensor,
    points: Sequence[int] = (),
    method: str = "bilinear",
) -> Tensor:
    real = widest_real(value, locations, weights)
    if not points:
        points, locations, weights = (
            [locations.shape[4]] * len(levels),
            locations.flatten(3, 4),
            weights.flatten(3),
        )
    planes = value.to(real).split([height * width for height, width in levels], 1)
    locations, reading, shift = locations.to(real), ("linear", "zeros"), 0.5
    if method == "discrete":
        locations = torch.where(locations.isfinite(), locations.clamp(0, 1), math.nan)
        reading, shift = ("nearest", "clamp"), 0
    total: Any = 0
    by_level = levels, planes, locations.split([*points], 3), weights.split([*points], 3)
    for sides, plane, own, own_weights in zip(*by_level, strict=True):
        positions = own * torch.tensor(sides[::-1], dtype=real, device=own.device) - shift
        total = total + call(
            GATHER, plane.unflatten(1, sides), positions, own_weights, None, None, None, *reading, ()
        )
    return total.flatten(2)


def _gradients(
    attend: Callable[..., Tensor], grad_output: Tensor, needs: Sequence[bool], *inputs: Tensor
) -> Any:
    def forward(*moving: Tensor) -> list[Tensor]:
        given = iter(moving)
        return [attend(*[next(given) if need else x for x, need in zip(inputs, needs, strict=True)])]

    return pull_back(forward, [*compress(inputs, needs)], [grad_output])


def ms_deform_attn_backward(call: Any, grad_output: Tensor, needs: Sequence[bool], *arguments: Any) -> Any:
    value, shapes, sizes, locations, weights, points, method = arguments
    levels = level_sizes(value, shapes, sizes)
    attend = partial(_attend, call, levels, points=points, method=method)
    return _gradients(attend, grad_output, needs, value, locations, weights)


def ms_deform_attn_fused_backward(
    call: Any, grad_output: Tensor, needs: Sequence[bool], *arguments: Any
) -> Any:
    value, shapes, sizes, reference, offsets, logits = arguments
    levels = level_sizes(value, shapes, sizes)

    def attend(value: Tensor, offsets: Tensor, logits: Tensor, reference: Tensor) -> Tensor:
        return _attend(call, levels, value, *unfused(value, levels, reference, offsets, logits))

    return _gradients(attend, grad_output, needs, value, offsets, logits, reference)
