"""The standard workloads: seeded inputs with the shapes and sampling patterns of real detectors."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

import rtkernels

DETR_LEVELS = ((100, 167), (50, 84), (25, 42), (13, 21))
RT_DETR_LEVELS = ((80, 80), (40, 40), (20, 20))


@dataclass(frozen=True)
class Call:
    """One call of a public function. `differentiable` are the positions of arguments that take gradients."""

    function: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any] = field(default_factory=dict)
    differentiable: tuple[int, ...] = ()

    def run(self, function: Callable[..., Any] | None = None) -> Any:
        return (function or getattr(rtkernels, self.function))(*self.args, **self.kwargs)

    def map(self, change: Callable[[Tensor], Tensor], positions: tuple[int, ...] | None = None) -> Call:
        """Changes the floating-point tensors among all arguments, or those at `positions`."""

        def changed(x: Any) -> Any:
            if isinstance(x, list):
                return [changed(item) for item in x]
            return change(x) if isinstance(x, Tensor) and x.is_floating_point() else x

        args = tuple(
            changed(x) if positions is None or i in positions else x for i, x in enumerate(self.args)
        )
        return replace(self, args=args)

    def on(self, device: str) -> Call:
        """Moves every tensor, of any dtype."""

        def moved(x: Any) -> Any:
            return [*map(moved, x)] if isinstance(x, list) else x.to(device) if isinstance(x, Tensor) else x

        return replace(self, args=tuple(map(moved, self.args)))

    def leaves(self) -> list[Tensor]:
        chosen = [self.args[i] for i in self.differentiable]
        return [tensor for x in chosen for tensor in (x if isinstance(x, list) else [x])]

    def training_step(
        self, gradient: Tensor, function: Callable[..., Any] | None = None
    ) -> Callable[[], list[Tensor]]:
        """Forward and backward; gives the output, then the gradients."""
        call = self.map(lambda x: x.detach().requires_grad_(), self.differentiable)
        leaves = call.leaves()

        def step() -> list[Tensor]:
            output = call.run(function)
            found = torch.autograd.grad(output, leaves, gradient.to(output), materialize_grads=True)
            return [output.detach(), *found]

        return step


def pixel_centres(levels: Any) -> Tensor:
    """[S, 2] as (x, y) from 0 to 1."""
    grids = [
        torch.cartesian_prod((torch.arange(h) + 0.5) / h, (torch.arange(w) + 0.5) / w) for h, w in levels
    ]
    return torch.cat(grids).flip(1)


def attention(
    levels: Any,
    images: int,
    queries: int | None,
    heads: int = 8,
    channels: int = 32,
    points: Any = 4,
    fused: bool = False,
) -> Call:
    """Without `queries`, an encoder: each pixel samples around itself. `points` may be per level."""
    random = torch.Generator().manual_seed(0)
    counts = [points] * len(levels) if isinstance(points, int) else list(points)
    extents = torch.tensor([(w, h) for h, w in levels]).repeat_interleave(torch.tensor(counts), 0)
    if queries is None:
        centres, spread = pixel_centres(levels).repeat(images, 1, 1), 3.0 / extents
    else:
        centres, spread = torch.rand(images, queries, 2, generator=random), torch.tensor(0.05)
    value = torch.randn(images, sum(h * w for h, w in levels), heads, channels, generator=random)
    shape = (*centres.shape[:2], heads, sum(counts))
    offsets, logits = torch.randn(*shape, 2, generator=random) * spread, torch.randn(shape, generator=random)
    locations, weights, by_level = (
        centres[:, :, None, None] + offsets,
        logits.softmax(-1),
        (len(levels), counts[0]),
    )
    if fused:
        reference = centres[:, :, None].repeat(1, 1, len(levels), 1)
        offsets = (offsets * extents).unflatten(3, by_level)
        return Call("ms_deform_attn_fused", (value, tuple(levels), reference, offsets, logits), {}, (0, 3, 4))
    if isinstance(points, int):
        args = value, tuple(levels), locations.unflatten(3, by_level), weights.unflatten(3, by_level)
        return Call("ms_deform_attn", args, {}, (0, 2, 3))
    return Call(
        "ms_deform_attn", (value, tuple(levels), locations, weights), {"points_per_level": counts}, (0, 2, 3)
    )


def rotated_boxes(count: int, largest: float = 112, seed: int = 0) -> Tensor:
    """[count, 5]: centres uniform in 1024², size log-uniform from 16, aspect up to 5, any angle."""
    x, y, size, aspect, angle = torch.rand(5, count, generator=torch.Generator().manual_seed(seed))
    size, stretch = 16 * (largest / 16) ** size, 5 ** (aspect / 2)
    return torch.stack([x * 1024, y * 1024, size * stretch, size / stretch, (2 * angle - 1) * math.pi], 1)


def roi(
    boxes: int = 1024, pyramid: bool = False, channels_last: bool = True, channels: int = 256, side: int = 256
) -> Call:
    random = torch.Generator().manual_seed(1)
    layout = torch.channels_last if channels_last else torch.contiguous_format
    sides = [side >> level for level in range(4 if pyramid else 1)]
    maps = [torch.randn(2, channels, n, n, generator=random).contiguous(memory_format=layout) for n in sides]
    rois = torch.cat(
        [(torch.arange(boxes) * 2 // boxes)[:, None], rotated_boxes(boxes, 512 if pyramid else 112)], 1
    )
    if pyramid:
        return Call("multi_level_roi_align_rotated", (maps, rois, 7, [n / 1024 for n in sides], 2), {}, (0,))
    return Call("roi_align_rotated", (maps[0], rois, 7, side / 1024, 2), {}, (0,))


WORKLOADS: dict[str, Callable[[], Call]] = {
    "encoder": lambda: attention(DETR_LEVELS, 2, None),
    "encoder-fused": lambda: attention(DETR_LEVELS, 2, None, fused=True),
    "decoder": lambda: attention(DETR_LEVELS, 2, 900),
    "rt-detr": lambda: attention(RT_DETR_LEVELS, 1, 300),
    "d-fine": lambda: attention(RT_DETR_LEVELS, 1, 300, points=(3, 6, 3)),
    "rf-detr": lambda: attention(((44, 44),), 1, 300, heads=16, channels=16, points=2),
    "roi": roi,
    "roi-nchw": lambda: roi(channels_last=False),
    "roi-fpn": lambda: roi(pyramid=True),
    "roi-fpn-nchw": lambda: roi(pyramid=True, channels_last=False),
}
