"""Deformable attention."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from rtkernels.ops.attention.rules import checked_sizes
from rtkernels.torch.reference.pixels import interpolate, read_pixels, widest_real


def level_sizes(value: Tensor, shapes: Tensor | None, sizes: Sequence[int]) -> list[tuple[Any, Any]]:
    if torch.jit.is_tracing() and shapes is not None:  # only as tensors do they stay dynamic
        return [(level[0], level[1]) for level in shapes.long().unbind()]
    flat = checked_sizes(value.shape[1], *(sizes if shapes is None else shapes.flatten().tolist()))
    return list(zip(flat[::2], flat[1::2], strict=True))


def ms_deform_attn(
    value: Tensor,
    shapes: Tensor | None,
    sizes: Sequence[int],
    locations: Tensor,
    weights: Tensor,
    points: Sequence[int],
    method: str,
) -> Tensor:
    levels, real = level_sizes(value, shapes, sizes), widest_real(value, locations, weights)
    images, _, heads, channels = value.shape
    queries = locations.shape[1]
    if not points:
        points, locations, weights = (
            [locations.shape[4]] * len(levels),
            locations.flatten(3, 4),
            weights.flatten(3),
        )
    # From here on, every (image, head) is an entry of the first axis.
    planes, locations, weights = (
        x.to(real).transpose(1, 2).flatten(0, 1) for x in (value, locations, weights)
    )
    samples = []
    level_planes = planes.split([height * width for height, width in levels], 1)
    for (height, width), plane, level_locations in zip(
        levels, level_planes, locations.split(list(points), 2), strict=True
    ):
        maps, (x, y) = plane.unflatten(1, (height, width)), level_locations.unbind(-1)
        if method == "discrete":
            finite = x.isfinite() & y.isfinite() & (height * width > 0)
            column, row = (
                (v * size + 0.5).trunc().clamp(0, size - 1) for v, size in ((x, width), (y, height))
            )
            # The second term is zero, and gives the locations their zero gradient.
            samples.append(
                read_pixels(maps, row, column, finite) + torch.where(finite, column + row, 0)[..., None] * 0
            )
        else:
            x, y = x * width - 0.5, y * height - 0.5
            samples.append(interpolate(maps, x, y, x.isfinite() & y.isfinite()))
    sums = (torch.cat(samples, 2) * weights[..., None]).sum(2)
    return (
        sums.unflatten(0, (images, heads))
        .transpose(1, 2)
        .reshape(images, queries, heads * channels)
        .to(value.dtype)
    )


def unfused(
    value: Tensor, levels: Sequence[tuple[int, int]], reference: Tensor, offsets: Tensor, logits: Tensor
) -> tuple[Tensor, Tensor]:
    """The plain form's locations and weights."""
    real = widest_real(value, reference, offsets, logits)
    reference, offsets = reference.to(real)[:, :, None, :, None], offsets.to(real)
    if reference.shape[-1] == 2:
        sides = [n if isinstance(n, Tensor) else torch.tensor(n) for level in levels for n in level[::-1]]
        extents = torch.stack([n.to(offsets) for n in sides]).view(-1, 2)  # a tracer's are tensors
        locations = reference + offsets / extents.clamp(min=1)[:, None]
    else:
        locations = reference[..., :2] + offsets / offsets.shape[4] * reference[..., 2:] / 2
    return locations, logits.to(real).softmax(-1).reshape(offsets.shape[:5])


def ms_deform_attn_fused(
    value: Tensor,
    shapes: Tensor | None,
    sizes: Sequence[int],
    reference: Tensor,
    offsets: Tensor,
    logits: Tensor,
) -> Tensor:
    locations, weights = unfused(value, level_sizes(value, shapes, sizes), reference, offsets, logits)
    return ms_deform_attn(value, shapes, sizes, locations, weights, (), "bilinear")
