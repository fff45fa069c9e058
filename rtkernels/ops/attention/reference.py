"""Deformable attention in plain PyTorch."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from rtkernels.ops.attention.rules import FusedArgs, PlainArgs, checked_sizes
from rtkernels.ops.sampling.reference import interpolate, read_pixels, widest_real


def level_sizes(args: PlainArgs[Tensor] | FusedArgs[Tensor]) -> list[tuple[Any, Any]]:
    value, shapes, sizes = args.value, args.spatial_shapes, args.level_sizes
    if torch.jit.is_tracing() and shapes is not None:  # only as tensors do they stay dynamic
        return [(level[0], level[1]) for level in shapes.long().unbind()]
    flat = checked_sizes(value.shape[1], *(sizes if shapes is None else shapes.flatten().tolist()))
    return list(zip(flat[::2], flat[1::2], strict=True))


def flat_samples(args: PlainArgs[Tensor], levels: int) -> tuple[list[int], Tensor, Tensor]:
    """Each level's number of points, the locations as [B, Q, H, ΣP, 2], and the weights as [B, Q, H, ΣP]."""
    locations, weights = args.sampling_locations, args.attention_weights
    if args.points_per_level:
        return [*args.points_per_level], locations, weights
    return [locations.shape[4]] * levels, locations.flatten(3, 4), weights.flatten(3)


def ms_deform_attn(args: PlainArgs[Tensor]) -> Tensor:
    value, levels = args.value, level_sizes(args)
    points, locations, weights = flat_samples(args, len(levels))
    (images, _, heads, channels), queries = value.shape, locations.shape[1]
    real = widest_real(value, locations, weights)
    # From here on, every (image, head) is an entry of the first axis.
    planes, locations, weights = (
        x.to(real).transpose(1, 2).flatten(0, 1) for x in (value, locations, weights)
    )
    samples = []
    level_planes = planes.split([height * width for height, width in levels], 1)
    for (height, width), plane, own in zip(levels, level_planes, locations.split(points, 2), strict=True):
        maps, (x, y) = plane.unflatten(1, (height, width)), own.unbind(-1)
        if args.method == "discrete":
            finite = x.isfinite() & y.isfinite() & (height * width > 0)
            column = (x * width + 0.5).trunc().clamp(0, width - 1)
            row = (y * height + 0.5).trunc().clamp(0, height - 1)
            zero = torch.where(finite, column + row, 0) * 0  # which gives the locations their zero gradient
            samples.append(read_pixels(maps, row, column, finite) + zero[..., None])
        else:
            x, y = x * width - 0.5, y * height - 0.5
            samples.append(interpolate(maps, x, y, x.isfinite() & y.isfinite()))
    sums = (torch.cat(samples, 2) * weights[..., None]).sum(2)
    by_query = sums.unflatten(0, (images, heads)).transpose(1, 2)
    return by_query.reshape(images, queries, heads * channels).to(value.dtype)


def unfused(args: FusedArgs[Tensor]) -> PlainArgs[Tensor]:
    real = widest_real(args.value, args.reference_points, args.sampling_offsets, args.attention_logits)
    reference, offsets = args.reference_points.to(real)[:, :, None, :, None], args.sampling_offsets.to(real)
    levels = level_sizes(args)
    if reference.shape[-1] == 2:
        sides = [n if isinstance(n, Tensor) else torch.tensor(n) for level in levels for n in level[::-1]]
        extents = torch.stack([n.to(offsets) for n in sides]).view(-1, 2)  # a tracer's are tensors
        locations = reference + offsets / extents.clamp(min=1)[:, None]
    else:
        locations = reference[..., :2] + offsets / offsets.shape[4] * reference[..., 2:] / 2
    return args.plain(locations, args.attention_logits.to(real).softmax(-1).reshape(offsets.shape[:5]))


def ms_deform_attn_fused(args: FusedArgs[Tensor]) -> Tensor:
    return ms_deform_attn(unfused(args))
