"""The operators in plain, readable PyTorch: the tests' oracle, and what runs where no kernel does."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from rtkernels.ops.attention.rules import checked_sizes
from rtkernels.ops.roi_align.rules import Pooling, bad_roi
from rtkernels.runtime.route import current_filter


def _real(*tensors: Tensor) -> torch.dtype:
    return torch.float64 if any(tensor.dtype == torch.float64 for tensor in tensors) else torch.float32


def _read(maps: Tensor, row: Tensor, column: Tensor, inside: Tensor) -> Tensor:
    """maps [N, H, W, C] at [N, ...] whole-numbered positions, with zeros where not `inside`."""
    count, height, width, channels = maps.shape
    # Outside reads an appended zero: multiplying by a mask would let a NaN through.
    pixels = torch.cat([maps.flatten(1, 2), maps.new_zeros(count, 1, channels)], 1)
    index = torch.where(inside, row.long() * width + column.long(), height * width)
    return pixels[torch.arange(count, device=maps.device).view(count, *[1] * (index.dim() - 1)), index]


def _bilinear(maps: Tensor, x: Tensor, y: Tensor, counts: Tensor, clamped: bool = False) -> Tensor:
    _, height, width, _ = maps.shape
    x, y = torch.where(counts, x, 0), torch.where(counts, y, 0)
    left, top = x.detach().floor(), y.detach().floor()
    terms = []
    for row, row_weight in ((top, 1 - (y - top)), (top + 1, y - top)):
        for column, weight in ((left, 1 - (x - left)), (left + 1, x - left)):
            i, j = (column.clamp(0, width - 1), row.clamp(0, height - 1)) if clamped else (column, row)
            inside = counts & (i >= 0) & (i < width) & (j >= 0) & (j < height)
            terms.append(_read(maps, j, i, inside) * (row_weight * weight)[..., None])
    return terms[0] + terms[1] + terms[2] + terms[3]


def _interpolate(maps: Tensor, x: Tensor, y: Tensor, counts: Tensor, clamped: bool = False) -> Tensor:
    """A `lab.Sampler` brings its own filter and border."""
    filter = current_filter()
    return filter.reference(maps, x, y) if filter else _bilinear(maps, x, y, counts, clamped)


def _level_sizes(value: Tensor, shapes: Tensor | None, sizes: Sequence[int]) -> list[tuple[int, int]]:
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
    levels, real = _level_sizes(value, shapes, sizes), _real(value, locations, weights)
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
                _read(maps, row, column, finite) + torch.where(finite, column + row, 0)[..., None] * 0
            )
        else:
            x, y = x * width - 0.5, y * height - 0.5
            samples.append(_interpolate(maps, x, y, x.isfinite() & y.isfinite()))
    sums = (torch.cat(samples, 2) * weights[..., None]).sum(2)
    return (
        sums.unflatten(0, (images, heads))
        .transpose(1, 2)
        .reshape(images, queries, heads * channels)
        .to(value.dtype)
    )


def ms_deform_attn_fused(
    value: Tensor,
    shapes: Tensor | None,
    sizes: Sequence[int],
    reference: Tensor,
    offsets: Tensor,
    logits: Tensor,
) -> Tensor:
    real = _real(value, reference, offsets, logits)
    reference, offsets = reference.to(real)[:, :, None, :, None], offsets.to(real)
    if reference.shape[-1] == 2:
        extents = offsets.new_tensor(
            [(width, height) for height, width in _level_sizes(value, shapes, sizes)]
        )
        locations = reference + offsets / extents.clamp(min=1)[:, None]
    else:
        locations = reference[..., :2] + offsets / offsets.shape[4] * reference[..., 2:] / 2
    weights = logits.to(real).softmax(-1).reshape(offsets.shape[:5])
    return ms_deform_attn(value, shapes, sizes, locations, weights, (), "bilinear")


def _sample_offsets(
    size: Tensor, bins: int, ratio: int, low: float, high: float
) -> tuple[Tensor, Tensor, int]:
    """Along one side: the samples' distances from the centre, their bins, and the samples per bin.

    Adaptive samples beyond [low, high] are left out.
    """
    extent = size.item()
    per_bin = ratio if ratio > 0 else max(math.ceil(extent / bins), 0)
    first, end = 0, bins * per_bin
    if ratio <= 0 < per_bin:
        first, end = (
            min(max(round((bound / extent + 0.5) * end) + slack, 0), end)
            for bound, slack in ((low, -1), (high, 1))
        )
    steps = torch.arange(end - first, device=size.device, dtype=size.dtype) + (
        first + 0.5 - bins * per_bin / 2
    )
    owners = torch.tensor(
        [index // per_bin for index in range(first, end)], device=size.device, dtype=torch.long
    )
    return steps * (size / max(bins * per_bin, 1)), owners, per_bin


def _pool_box(image: Tensor, box: Tensor, scale: float, pooling: Pooling) -> Tensor:
    """image [H, W, C] and box (cx, cy, w, h, radians) to [C, h, w]."""
    height, width, channels = image.shape
    cx, cy = box[:2] * scale - (0.5 if pooling.aligned else 0)
    box_width, box_height = box[2:4] * scale if pooling.aligned else (box[2:4] * scale).clamp(min=1)
    angle = -box[4] if pooling.clockwise else box[4]
    cos, sin = angle.cos(), angle.sin()
    to_x, to_y, radius = width / 2 - cx, height / 2 - cy, math.hypot(width, height) / 2 + 2
    if filter := current_filter():
        radius += min(2 * max(map(filter.reach, (filter.border_x, filter.border_y))), 1e18)
    map_u, map_v = (to_x * cos - to_y * sin).item(), (to_x * sin + to_y * cos).item()
    u, columns, across = _sample_offsets(
        box_width, pooling.width, pooling.sampling_ratio, map_u - radius, map_u + radius
    )
    v, rows, down = _sample_offsets(
        box_height, pooling.height, pooling.sampling_ratio, map_v - radius, map_v + radius
    )
    x, y = cx + u * cos + v[:, None] * sin, cy - u * sin + v[:, None] * cos
    counts = (x >= -1) & (x <= width) & (y >= -1) & (y <= height)
    samples = _interpolate(image[None], x[None], y[None], counts[None], clamped=True)[0].flatten(0, 1)
    sums = image.new_zeros(pooling.height * pooling.width, channels)
    sums = sums.index_add(0, (rows[:, None] * pooling.width + columns).flatten(), samples)
    return (sums / float(max(across * down, 1))).T.unflatten(1, pooling[:2])


def roi_align_rotated(features: Sequence[Tensor], rois: Tensor, pooling: Pooling) -> Tensor:
    real, images = _real(*features, rois), features[0].shape[0]
    maps = [feature.to(real).permute(0, 2, 3, 1) for feature in features]
    # An empty sum of every input, so that those that no box reads get a zero gradient.
    zero = torch.stack([tensor[:0].sum() for tensor in (*maps, rois.to(real))]).sum()
    pooled = [zero.expand(0, features[0].shape[1], *pooling[:2])]
    for row, (roi, values) in enumerate(zip(rois.to(real), rois.tolist(), strict=True)):
        if not all(map(math.isfinite, values)) or not -1 < values[0] < images:
            raise bad_roi(row, values, images)
        ratio = math.sqrt(max(values[3] * values[4], 0)) / pooling.finest_scale + 1e-6
        level = int(min(max(math.log2(ratio), 0), len(maps) - 1))
        pooled.append(_pool_box(maps[level][int(values[0])], roi[1:], pooling.scales[level], pooling)[None])
    return (torch.cat(pooled) + zero).to(features[0].dtype)
