"""A weighted sum of interpolated reads, in one to three dimensions, and its two transposes."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import product
from math import prod
from typing import Any

import torch
from torch import Tensor

from rtkernels.ops.sample.rules import CorrelateArgs, GatherArgs, SplatArgs, Where, bad_image, filter_for
from rtkernels.ops.sampling.reference import axis_taps, widest_real
from rtkernels.runtime.route import current_filter

Index = tuple[Tensor, Tensor, Tensor]  # the image, pixel and group


def _keys(fraction: Tensor) -> list[Tensor]:
    """Keys' cubic convolution, with a = -3/4."""
    near = [(1.25 * d - 2.25) * d * d + 1 for d in (fraction, 1 - fraction)]
    far = [-0.75 * (((d - 5) * d + 8) * d - 4) for d in (1 + fraction, 2 - fraction)]
    return [far[0], *near, far[1]]


_WEIGHTS = {"linear": lambda t: [1 - t, t], "nearest": lambda t: [1 + 0 * t], "cubic": _keys}


def _images(batch: Tensor | None, images: int, device: torch.device) -> Tensor:
    if batch is None:
        return torch.arange(images, device=device)
    batch = batch.long()
    for row in ((batch < 0) | (batch >= images)).nonzero()[:1]:
        raise bad_image(int(row), int(batch[row]), images)
    return batch


def _real(where: Where[Tensor], *others: Tensor) -> torch.dtype:
    return widest_real(*others, where.points, where.weights, where.origin, where.parameters)


def _taps(where: Where[Tensor], shape: Sequence[int], real: torch.dtype) -> Iterator[tuple[Index, Any]]:
    """For a map of this shape, each tap's index into `_pixels` and its weight, all like [B, *out, G, P]."""
    points = where.points.to(real) if where.origin is None else where.points.to(real) + where.origin.to(real)
    if where.method == "nearest":  # the second term is zero, and gives the points their zero gradient
        points = (points.detach() + 0.5).floor() + 0 * points
    sides, (filter, borders) = shape[1:-2][::-1], filter_for(where, current_filter())
    parameters = () if where.parameters is None else where.parameters.to(real)[..., None].unbind(-2)

    def weigh(fraction: Tensor) -> Any:
        return (filter.reference or _WEIGHTS[where.method])(fraction, *parameters)

    by_axis = zip(points.unbind(-1), sides, borders, strict=True)
    axes = [[*axis_taps(x, side, border, weigh)] for x, side, border in by_axis]
    image = _images(where.batch, shape[0], points.device).view(points.shape[0], *[1] * (points.dim() - 2))
    group = torch.arange(shape[-2], device=points.device)[:, None]
    for taps in product(*axes):
        indices, insides, factors = zip(*taps, strict=True)
        pixel: Any = sum(index * prod(sides[:axis]) for axis, index in enumerate(indices))
        yield (image, torch.where(torch.stack(insides).all(0), pixel, prod(sides)), group), prod(factors)


def _pixels(value: Tensor) -> Tensor:
    """Outside reads an appended zero: multiplying by a mask would let a NaN through."""
    return torch.cat([value.flatten(1, -3), value.new_zeros(value.shape[0], 1, *value.shape[-2:])], 1)


def _weights(where: Where[Tensor], real: torch.dtype) -> Any:
    return 1 / max(where.points.shape[-2], 1) if where.weights is None else where.weights.to(real)[..., None]


def sample(args: GatherArgs[Tensor]) -> Tensor:
    value, where, real = args.value, args.where, _real(args.where, args.value)
    pixels = _pixels(value.to(real))
    samples: Any = sum(pixels[index] * share[..., None] for index, share in _taps(where, value.shape, real))
    return (samples * _weights(where, real)).sum(-2).to(value.dtype).contiguous()


def splat(args: SplatArgs[Tensor]) -> Tensor:
    values, where, real = args.values, args.where, _real(args.where, args.values)
    shape = *(args.batch_size or values.shape[:1]), *args.size, *values.shape[-2:]
    # What falls outside is added to one more pixel, which is dropped.
    pixels = values.new_zeros(shape[0], prod(args.size) + 1, *shape[-2:], dtype=real)
    weighted = values.to(real)[..., None, :] * _weights(where, real)
    for index, share in _taps(where, shape, real):
        pixels = pixels.index_put(index, weighted * share[..., None], accumulate=True)
    return pixels[:, :-1].reshape(shape).to(values.dtype).contiguous()


def correlate(args: CorrelateArgs[Tensor]) -> Tensor:
    query, value, real = args.query, args.value, _real(args.where, args.query, args.value)
    pixels, rows = _pixels(value.to(real)), query.to(real)[..., None, :]
    products: Any = 0
    for index, share in _taps(args.where, value.shape, real):
        inside = index[1] < prod(value.shape[1:-2])
        products = products + torch.where(inside, (pixels[index] * rows).sum(-1), 0) * share
    return products.to(query.dtype).contiguous()
