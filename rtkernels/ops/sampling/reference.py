"""What the references share: reading a map at and between its pixels, in plain PyTorch."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from rtkernels.ops.checks import Description, is_channels_last
from rtkernels.runtime.route import current_filter


def widest_real(*tensors: Tensor | None) -> torch.dtype:
    has_doubles = any(x is not None and x.dtype == torch.float64 for x in tensors)
    return torch.float64 if has_doubles else torch.float32


def laid_out_as(input: Tensor, result: Tensor) -> Tensor:
    """Dense, in the dtype of `input`, and channels-last if that is."""
    if is_channels_last(Description(input.shape, "", "", input.stride())):
        return result.to(input.dtype).permute(0, 2, 3, 1).contiguous().permute(0, 3, 1, 2)
    return result.to(input.dtype).contiguous()


def read_pixels(maps: Tensor, row: Tensor, column: Tensor, inside: Tensor) -> Tensor:
    """maps [N, H, W, C] at [N, ...] whole-numbered positions, with zeros where not `inside`."""
    count, height, width, channels = maps.shape
    # Outside reads an appended zero: multiplying by a mask would let a NaN through.
    pixels = torch.cat([maps.flatten(1, 2), maps.new_zeros(count, 1, channels)], 1)
    index = torch.where(inside, row.long() * width + column.long(), height * width)
    return pixels[torch.arange(count, device=maps.device).view(count, *[1] * (index.dim() - 1)), index]


def axis_taps(
    position: Tensor, size: int, border: str, weigh: Any
) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
    """Each pixel along one axis: its index, whether it counts, and its weight from `weigh(fraction)`."""
    finite, size = position.isfinite() & (size > 0), max(size, 1)
    position = torch.where(finite, position, 0)
    below = position.detach().floor()
    weights, period = weigh(position - below), 2 * size
    below = below.remainder(period) if border in ("wrap", "reflect") else below.clamp(-99, size + 99)
    for step, weight in enumerate(weights, -((len(weights) - 1) // 2)):
        index = below.long() + step
        inside = finite & (index >= 0) & (index < size) if border == "zeros" else finite
        if border == "wrap":
            index = index % size
        elif border == "reflect":
            index = torch.minimum(index % period, period - 1 - index % period)
        yield index.clamp(0, size - 1), inside, weight


def bilinear(maps: Tensor, x: Tensor, y: Tensor, counts: Tensor, clamped: bool = False) -> Tensor:
    _, height, width, _ = maps.shape
    x, y = torch.where(counts, x, 0), torch.where(counts, y, 0)
    left, top = x.detach().floor(), y.detach().floor()
    terms = []
    for row, row_weight in ((top, 1 - (y - top)), (top + 1, y - top)):
        for column, weight in ((left, 1 - (x - left)), (left + 1, x - left)):
            i, j = (column.clamp(0, width - 1), row.clamp(0, height - 1)) if clamped else (column, row)
            inside = counts & (i >= 0) & (i < width) & (j >= 0) & (j < height)
            terms.append(read_pixels(maps, j, i, inside) * (row_weight * weight)[..., None])
    return terms[0] + terms[1] + terms[2] + terms[3]


def interpolate(maps: Tensor, x: Tensor, y: Tensor, counts: Tensor, clamped: bool = False) -> Tensor:
    """A `lab.Sampler` brings its own filter and border."""
    if not (filter := current_filter()):
        return bilinear(maps, x, y, counts, clamped)
    filter.expect_parameters(0)
    columns = [*axis_taps(x, maps.shape[2], filter.border_x, filter.reference)]
    terms = (
        read_pixels(maps, row, column, down & across) * (row_weight * weight)[..., None]
        for row, down, row_weight in axis_taps(y, maps.shape[1], filter.border_y, filter.reference)
        for column, across, weight in columns
    )
    return sum(terms, next(terms))
