"""A weighted sum of interpolated reads, in one to three dimensions."""

from __future__ import annotations

from itertools import product
from math import prod
from typing import Any

import torch
from torch import Tensor

from rtkernels.ops.sample.rules import GatherArgs, bad_image, filter_for
from rtkernels.ops.sampling.reference import axis_taps, widest_real
from rtkernels.runtime.route import current_filter


def _keys(fraction: Tensor) -> list[Tensor]:
    """Keys' cubic convolution, with a = -3/4."""
    near = [(1.25 * d - 2.25) * d * d + 1 for d in (fraction, 1 - fraction)]
    far = [-0.75 * (((d - 5) * d + 8) * d - 4) for d in (1 + fraction, 2 - fraction)]
    return [far[0], *near, far[1]]


_WEIGHTS = {"linear": lambda t: [1 - t, t], "nearest": lambda t: [1 + 0 * t], "cubic": _keys}


def _images(batch: Tensor | None, value: Tensor) -> Tensor:
    if batch is None:
        return torch.arange(value.shape[0], device=value.device)
    batch = batch.long()
    for row in ((batch < 0) | (batch >= value.shape[0])).nonzero()[:1]:
        raise bad_image(int(row), int(batch[row]), value.shape[0])
    return batch


def sample(args: GatherArgs[Tensor]) -> Tensor:
    value, where = args.value, args.where
    real = widest_real(value, where.points, where.weights, where.origin, where.parameters)
    points = where.points.to(real) if where.origin is None else where.points.to(real) + where.origin.to(real)
    if where.method == "nearest":  # the second term is zero, and gives the points their zero gradient
        points = (points.detach() + 0.5).floor() + 0 * points
    sides, (filter, borders) = value.shape[1:-2][::-1], filter_for(where, current_filter())
    parameters = () if where.parameters is None else where.parameters.to(real)[..., None].unbind(-2)

    def weigh(fraction: Tensor) -> Any:
        return (filter.reference or _WEIGHTS[where.method])(fraction, *parameters)

    by_axis = zip(points.unbind(-1), sides, borders, strict=True)
    axes = [[*axis_taps(x, side, border, weigh)] for x, side, border in by_axis]

    # Outside reads an appended zero: multiplying by a mask would let a NaN through.
    pixels = value.to(real).flatten(1, -3)
    pixels = torch.cat([pixels, pixels.new_zeros(value.shape[0], 1, *value.shape[-2:])], 1)
    image = _images(where.batch, value).view(points.shape[0], *[1] * (points.dim() - 2))
    group = torch.arange(value.shape[-2], device=value.device)[:, None]
    samples: Any = 0
    for taps in product(*axes):
        indices, insides, factors = zip(*taps, strict=True)
        pixel: Any = sum(index * prod(sides[:axis]) for axis, index in enumerate(indices))
        pixel = torch.where(torch.stack(insides).all(0), pixel, prod(sides))
        samples = samples + pixels[image, pixel, group] * prod(x[..., None] for x in factors)
    weights = 1 / max(points.shape[-2], 1) if where.weights is None else where.weights.to(real)[..., None]
    return (samples * weights).sum(-2).to(value.dtype).contiguous()
