"""Deformable attention, plain and fused: its cases, workloads and peers."""

from __future__ import annotations

import itertools
import math
import shutil
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from rtkernels.ops.attention import plain_form
from rtkernels.ops.attention.rules import FusedArgs, PlainArgs
from rtkernels.tune import rows
from rtkernels.tune.timing import Contest
from rtkernels.verify.calls import Call
from rtkernels.verify.cases import Case, Levels
from rtkernels.verify.record import Kernels, Record

DETR_LEVELS = ((100, 167), (50, 84), (25, 42), (13, 21))
RT_DETR_LEVELS = ((80, 80), (40, 40), (20, 20))


def _plain(
    value: Tensor, levels: Levels, locations: Tensor, weights: Tensor, points: Any, **kwargs: Any
) -> Call:
    """From samples [B, Q, H, ΣP], which keep that shape only if the levels' `points` differ."""
    if len(set(points)) > 1:
        kwargs["points_per_level"] = points
    else:
        locations, weights = (x.unflatten(3, (len(points), points[0])) for x in (locations, weights))
    return RECORD.call("ms_deform_attn", value, levels, locations, weights, **kwargs)


@dataclass(frozen=True, kw_only=True)
class Attention(Case):
    varying = "images", "queries"
    shrinkable = "heads", "levels"

    images: int = 1
    queries: int = 3
    heads: int = 2
    channels: int = 32
    levels: Levels = ((4, 8), (2, 4))
    points: tuple[int, ...] = (2, 2)
    form: str = "bilinear"  # or "discrete", "fused points", "fused boxes"

    def _locations(self, shape: tuple[int, ...], random: torch.Generator) -> Tensor:
        locations = torch.rand(*shape, 2, generator=random)
        if self.placement == "inside":
            return 0.25 + locations / 2
        if self.placement == "borders":
            # Sixteenths are exact, so they fall on pixel centres and edges in every precision.
            special = torch.randint(-6, 23, locations.shape, generator=random) / 16
        else:
            odd = [1e30, -1e30, 3e9] if self.placement == "huge" else [math.nan, math.inf, -math.inf]
            special = torch.tensor(odd)[torch.randint(3, locations.shape, generator=random)]
        return torch.where(torch.rand(locations.shape, generator=random) < 0.4, special, locations * 2 - 0.5)

    def build(self, random: torch.Generator) -> Call:
        pixels = sum(height * width for height, width in self.levels)
        value = torch.randn(self.images, pixels, self.heads, self.channels, generator=random).to(self.dtype)
        shape = self.images, self.queries, self.heads, sum(self.points)
        locations = self._locations(shape, random).to(self.real)
        weights = (0.25 + torch.rand(shape, generator=random)).to(self.real)
        if not self.form.startswith("fused"):
            method = {"method": "discrete"} if self.form == "discrete" else {}
            return _plain(value, self.levels, locations, weights, self.points, **method)
        fields = 2 if self.form == "fused points" else 4
        reference = torch.rand(*shape[:2], len(self.levels), fields, generator=random).to(self.real)
        offsets = (locations.unflatten(3, (len(self.levels), self.points[0])) - 0.5) * 6
        return RECORD.call("ms_deform_attn_fused", value, self.levels, reference, offsets, weights * 3)


def _around(base: Attention) -> list[Attention]:
    """Cases that all run the same compiled kernels as `base`."""
    odd = tuple((5 + 2 * level, 7 if level % 2 else 3) for level in range(len(base.levels)))
    many = replace(base, images=2, queries=67, heads=3, levels=odd, placement="borders")
    encoder = replace(base, queries=sum(height * width for height, width in odd), levels=odd, heads=1)
    return [
        replace(base, images=1, queries=1, heads=1),
        replace(base, topic="borders", queries=9, placement="borders"),
        replace(base, topic="borders", placement="not finite"),
        replace(base, topic="borders", placement="huge"),
        replace(base, topic="empty inputs", queries=0),
        replace(base, topic="empty inputs", images=0),
        replace(many, topic="odd sizes"),
        replace(encoder, topic="odd sizes", placement="borders"),
        replace(many, topic="thread order", queries=35, order=7),
    ]


def _cases() -> list[Case]:
    wide = Attention(queries=9, placement="borders")
    return [
        *_around(Attention(quick=True)),
        replace(wide, topic="odd sizes", channels=5, levels=((4, 2), (1, 1), (2, 8)), points=(3, 1, 2)),
        replace(wide, topic="odd sizes", channels=268, queries=2, misaligned=True),
        replace(wide, topic="other dtypes", dtype=torch.float16, form="fused boxes", quick=True),
        replace(wide, topic="other dtypes", dtype=torch.bfloat16, architecture=75),
        replace(wide, topic="other dtypes", dtype=torch.float64, form="fused points", channels=6),
        replace(wide, topic="other forms", form="discrete"),
        replace(wide, topic="other forms", deterministic=True),
    ]


def _like(call: Call) -> list[Attention]:
    value, count, form = call.args[0], len(call.args[1]), call.kwargs.get("method", "bilinear")
    if call.function.endswith("fused"):
        form = "fused points" if call.args[2].shape[3] == 2 else "fused boxes"
    points = tuple(call.kwargs.get("points_per_level") or [call.args[-2].shape[4]] * count)
    levels = tuple((2, 4) if level % 2 else (4, 8) for level in range(count))
    return _around(
        Attention(dtype=value.dtype, channels=value.shape[3], levels=levels, points=points, form=form)
    )


def _captured(args: PlainArgs[Tensor] | FusedArgs[Tensor]) -> Call:
    sizes = args.level_sizes if args.spatial_shapes is None else args.spatial_shapes.flatten().tolist()
    maps = args.value, tuple(zip(sizes[::2], sizes[1::2], strict=True))
    if isinstance(args, FusedArgs):
        samples = args.reference_points, args.sampling_offsets, args.attention_logits
        return RECORD.call("ms_deform_attn_fused", *maps, *samples)
    kwargs: dict[str, Any] = {"points_per_level": args.points_per_level} if args.points_per_level else {}
    kwargs |= {} if args.method == "bilinear" else {"method": args.method}
    return RECORD.call("ms_deform_attn", *maps, args.sampling_locations, args.attention_weights, **kwargs)


def pixel_centres(levels: Any) -> Tensor:
    """[S, 2] as (x, y) from 0 to 1."""
    grids = [
        torch.cartesian_prod((torch.arange(h) + 0.5) / h, (torch.arange(w) + 0.5) / w) for h, w in levels
    ]
    return torch.cat(grids).flip(1)


def realistic(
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
    if not fused:
        return _plain(value, levels, centres[:, :, None, None] + offsets, logits.softmax(-1), counts)
    reference = centres[:, :, None].repeat(1, 1, len(levels), 1)
    offsets = (offsets * extents).unflatten(3, (len(levels), counts[0]))
    return Call("ms_deform_attn_fused", (value, levels, reference, offsets, logits), {}, (0, 3, 4))


_WORKLOADS = {
    "encoder": partial(realistic, DETR_LEVELS, 2, None),
    "decoder": partial(realistic, DETR_LEVELS, 2, 900),
    "rt-detr": partial(realistic, RT_DETR_LEVELS, 1, 300),
    "d-fine": partial(realistic, RT_DETR_LEVELS, 1, 300, points=(3, 6, 3)),
    "rf-detr": partial(realistic, ((44, 44),), 1, 300, heads=16, channels=16, points=2),
}
_fused_encoder = partial(_WORKLOADS["encoder"], fused=True)
_small_encoder = partial(realistic, ((32, 48), (16, 24), (8, 12), (4, 6)), 1, None, heads=1)
_SMALL_WORKLOADS = {
    "encoder": _small_encoder,
    "encoder-fused": partial(_small_encoder, fused=True),
    "decoder": partial(realistic, DETR_LEVELS, 1, 900, heads=1),
    **{name: partial(_WORKLOADS[name], heads=1) for name in ("rt-detr", "d-fine", "rf-detr")},
}


def grid_sample_attention(
    value: Tensor,
    levels: Any,
    locations: Tensor,
    weights: Tensor,
    points_per_level: Any = None,
    mode: str = "bilinear",
) -> Tensor:
    """The form that libraries fall back to when their extension is not built."""
    images, _, heads, channels = value.shape
    points = points_per_level or [locations.shape[4]] * len(levels)
    grids = (2 * locations.flatten(3, -2) - 1).transpose(1, 2).flatten(0, 1).to(value.dtype).split(points, 2)
    maps = value.permute(0, 2, 3, 1).flatten(0, 1).split([h * w for h, w in levels], 2)
    samples = [
        torch.nn.functional.grid_sample(level.unflatten(2, size), grid, mode, align_corners=False)
        for level, size, grid in zip(maps, levels, grids, strict=True)
    ]
    sums = (torch.cat(samples, 3) * weights.flatten(3).transpose(1, 2).flatten(0, 1)[:, None]).sum(3)
    return sums.view(images, heads * channels, -1).transpose(1, 2).contiguous()


@cache
def _level_tensors(levels: Any, device: torch.device) -> tuple[Tensor, Tensor]:
    starts = [0, *itertools.accumulate(h * w for h, w in levels)][:-1]
    return torch.tensor(levels, device=device), torch.tensor(starts, device=device)


def _with_level_tensors(peer: Any, value: Tensor, levels: Any, locations: Tensor, weights: Tensor) -> Tensor:
    return peer(value, *_level_tensors(levels, value.device), locations, weights).flatten(2)


def _extensions(on_gpu: bool) -> dict[str, Callable[..., Tensor]]:
    found = {}
    if package := rows.optional("torch_ms_deform_attn"):
        found["torch-ms-deform-attn"] = package.ms_deform_attn
    if on_gpu and (mmcv := rows.compiled_mmcv()):
        apply = mmcv.multi_scale_deform_attn.MultiScaleDeformableAttnFunction.apply
        found["mmcv"] = lambda *inputs: apply(*inputs, 64)
    if on_gpu and (registry := rows.optional("deformops.registry")):
        found["deformops"] = partial(registry.msda, backend=registry.Backend.TRITON)
    return {name: partial(_with_level_tensors, peer) for name, peer in found.items()}


def _contest(workload: str, call: Call, training: bool) -> Contest:
    from rtkernels.tune.floors import floor_notes  # which loads Numba

    dtype, on_gpu = call.args[0].dtype, call.args[0].is_cuda
    peers = {} if "points_per_level" in call.kwargs else _extensions(on_gpu)
    peers["grid_sample"] = grid_sample_attention
    # Compiling the fallback takes half a minute, so one workload stands for all. On a CPU it is a small
    # one: the compiled encoder needs over 10 GB.
    if dtype == torch.float32 and workload == ("encoder" if on_gpu else "rt-detr") and shutil.which("g++"):
        torch.compiler.reset()
        peers["grid_sample, compiled"] = torch.compile(grid_sample_attention, dynamic=False)
    alike = call.map(lambda x: x.to(dtype))  # the peers take one dtype for all
    runs = {"rtkernels": call.runner(training)}
    runs |= {name: alike.runner(training, peer) for name, peer in peers.items()}
    # With coordinates rounded to bfloat16 they sample other pixels; the float32 rows check agreement.
    unlike = () if dtype == torch.float32 else tuple(peers)
    taps = 4 * call.args[3][0, 0, 0].numel()
    return Contest(runs, rows.tolerance(training), unlike, floor_notes(call, taps, training))


RECORD: Record = Record(
    name="attention",
    functions={
        "ms_deform_attn": ("value", "sampling_locations", "attention_weights"),
        "ms_deform_attn_fused": ("value", "reference_points", "sampling_offsets", "attention_logits"),
    },
    cases=_cases(),
    examples=[Attention(images=2, queries=5, form=form) for form in ("bilinear", "fused points")],
    workloads={"decoder": _WORKLOADS["decoder"], **_WORKLOADS, "encoder-fused": _fused_encoder},
    small_workloads=_SMALL_WORKLOADS,
    suite="attention",
    rows=partial(rows.each_pass, _WORKLOADS, _contest),
    kinked=2,
    divisible=(1, (2, 3, 4)),
    any_order=True,
    like=_like,
    captured=_captured,
    kernels=Kernels(
        package="attention",
        passes=("forward", "backward"),
        files="attention_*.cu",
        launch_prefixes=("attention_",),
        typical=[Attention(levels=((2, 2),) * 4, points=(4,) * 4)],
        contention=[Attention(topic="contention", queries=8000, heads=1)],
        plain_forms=plain_form.FORMS,
        takes_filter=True,
    ),
)
