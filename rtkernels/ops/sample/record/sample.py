"""`sample`: its cases, workloads, and the `grid_sample` form."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import grid_sample

from rtkernels.ops.sample import plain_form
from rtkernels.ops.sample.rules import GatherArgs, Where
from rtkernels.tune import rows
from rtkernels.tune.timing import Contest
from rtkernels.verify.calls import Call
from rtkernels.verify.cases import Case
from rtkernels.verify.record import Kernels, Record


@dataclass(frozen=True, kw_only=True)
class Sample(Case):
    varying = "images", "rows"

    images: int = 2
    rows: int = 5
    more_rows: tuple[int, ...] = ()  # further out axes
    space: tuple[int, ...] = (6, 9)
    groups: int = 2
    channels: int = 16
    points: int = 3
    method: str = "linear"
    border: str | tuple[str, ...] = "zeros"
    shared_points: bool = False
    weights: str = "full"  # or "broadcast", "none"
    origin: bool = True
    batch: bool = False

    def build(self, random: torch.Generator) -> Call:
        value = torch.randn(self.images, *self.space, self.groups, self.channels, generator=random)
        # With `batch`, the rows that vary are along the first axis.
        first = (self.rows, 2) if self.batch else (self.images, self.rows)
        shape = *first, *self.more_rows, 1 if self.shared_points else self.groups, self.points
        unit, sides = torch.rand(*shape, len(self.space), generator=random), torch.tensor(self.space[::-1])
        points = unit * (sides - 1) if self.placement == "inside" else (unit * 4 - 1.5) * (sides + 1)
        points = ((points * 32).floor() + 0.5) / 32  # exact in every sum, and never on a kink
        if self.placement == "whole":
            points = (points * 2).round() / 2
        if self.placement in ("not finite", "huge"):
            far = 2.0**100 if self.placement == "huge" else math.inf
            spoilt = torch.tensor([far, -far, math.nan, far])
            points.view(-1)[::3][: len(spoilt)] = spoilt[: len(points.view(-1)[::3])]
        kwargs: dict[str, Any] = {}
        if self.origin:
            own = first[1], *[1] * (len(shape) - 2), len(self.space)
            origin = torch.randint(-8, 8, own, generator=random) / 2
            points, kwargs["origin"] = points - origin, origin.to(self.real)
        if self.batch:
            kwargs["batch"] = torch.randint(max(self.images, 1), (self.rows,), generator=random)
        sizes = {"full": (*shape[:-2], self.groups, self.points), "broadcast": (self.groups, 1)}
        weights = [torch.randn(sizes[self.weights], generator=random)] if self.weights in sizes else []
        arrays = value.to(self.dtype), *[x.to(self.real) for x in (points, *weights)]
        return RECORD.call("sample", *arrays, **kwargs, method=self.method, border=self.border)


def _around(base: Sample) -> list[Sample]:
    """Cases that all run the same compiled kernels as `base`."""
    return [
        replace(base, images=1, rows=1),
        replace(base, topic="borders", rows=20, placement="borders"),
        replace(base, topic="borders", rows=20, placement="whole"),
        replace(base, topic="borders", placement="not finite"),
        replace(base, topic="borders", placement="huge"),
        replace(base, topic="empty inputs", rows=0),
        replace(
            base, topic="odd sizes", rows=101, more_rows=(2,), space=(1, *base.space[1:]), placement="borders"
        ),
        replace(base, topic="thread order", rows=20, order=7),
    ]


def _cases() -> list[Case]:
    wide = Sample(topic="other forms", rows=9, placement="borders", origin=False)
    volume = replace(wide, space=(3, 4, 5), channels=5, border=("wrap", "reflect", "clamp"), batch=True)
    return [
        *_around(Sample(quick=True)),
        replace(
            wide,
            topic="odd sizes",
            space=(7,),
            channels=140,
            points=300,
            rows=2,
            misaligned=True,
            shared_points=True,
        ),
        replace(
            wide,
            dtype=torch.bfloat16,
            method="nearest",
            border=("reflect", "zeros"),
            weights="none",
            shared_points=True,
        ),
        replace(volume, topic="other dtypes", dtype=torch.float16, weights="broadcast", architecture=75),
        replace(
            wide,
            topic="other dtypes",
            dtype=torch.float64,
            method="cubic",
            border="reflect",
            channels=3,
            points=1,
        ),
        replace(Sample(), topic="other forms", deterministic=True),
    ]


def few_cases(kind: type[Sample]) -> list[Case]:
    """For `splat` and `correlate`. They run `sample`'s kernels, whose other branches its own cases reach."""
    shared = kind(topic="other forms", rows=9, placement="borders", origin=False, shared_points=True)
    return [
        *_around(kind(quick=True)),
        replace(shared, space=(3, 4, 5), channels=5, points=2, batch=True, weights="none"),
    ]


def like(kind: type[Sample], points_at: int, call: Call) -> list[Sample]:
    first, points = call.args[0], call.args[points_at]
    settings = {name: call.kwargs[name] for name in ("method", "border") if name in call.kwargs}
    space, channels = (4, 6, 9)[-points.shape[-1] :], first.shape[-1]
    return _around(
        kind(dtype=first.dtype, space=space, channels=channels, points=points.shape[-2], **settings)
    )


def keywords(where: Where[Tensor]) -> dict[str, Any]:
    """Of the public call."""
    border = where.borders_of(where.axes) if "," in where.border else where.border
    return {"origin": where.origin, "batch": where.batch, "method": where.method, "border": border}


def _captured(args: GatherArgs[Tensor]) -> Call:
    return RECORD.call("sample", args.value, args.where.points, args.where.weights, **keywords(args.where))


def pixel_grid(*space: int) -> Tensor:
    """[*space, 1, 1, N]: each pixel's own position."""
    axes = torch.meshgrid(*[torch.arange(float(side)) for side in space], indexing="ij")
    return torch.stack(axes[::-1], -1)[..., None, None, :]


def around_each_pixel(space: tuple[int, ...], groups: int, channels: int, points: int) -> Call:
    random = torch.Generator().manual_seed(1)
    value = torch.randn(1, *space, groups, channels, generator=random)
    offsets = 2 * torch.randn(1, *space, groups, points, len(space), generator=random)
    weights = torch.randn(offsets.shape[:-1], generator=random).softmax(-1)
    return Call("sample", (value, offsets, weights), {"origin": pixel_grid(*space)}, (0, 1, 2))


def warp(height: int = 512, width: int = 768) -> Call:
    """A smooth flow of some pixels."""
    random = torch.Generator().manual_seed(1)
    coarse = 8 * torch.randn(1, 2, 8, 12, generator=random)
    flow = torch.nn.functional.interpolate(coarse, (height, width), mode="bicubic").permute(0, 2, 3, 1)
    image = torch.rand(1, height, width, 1, 3, generator=random)
    return Call(
        "sample", (image, (pixel_grid(height, width) + flow[..., None, None, :]).contiguous()), {}, (0, 1)
    )


_WORKLOADS: dict[str, Callable[[], Call]] = {
    "dcnv3": partial(around_each_pixel, (100, 128), 4, 16, 9),
    "volume": partial(around_each_pixel, (16, 32, 32), 6, 32, 4),
    "warp": warp,
}


def grid_sample_form(value: Tensor, points: Tensor, weights: Tensor, origin: Tensor) -> Tensor:
    """As models write it: groups join the batch, and the samples are weighted and summed afterwards."""
    images, *space, groups, _ = value.shape
    grid = (origin + points + 0.5) * (2 / points.new_tensor(space[::-1])) - 1
    grid, weights = grid.flatten(1, -4).transpose(1, 2).flatten(0, 1), weights.flatten(1, -3).transpose(1, 2)
    maps = value.flatten(-2).movedim(-1, 1).reshape(images * groups, -1, *space).contiguous()
    samples = grid_sample(
        maps, (grid if len(space) == 2 else grid[:, None]).to(maps.dtype), align_corners=False
    )
    sums = (samples.flatten(1, -3) * weights.flatten(0, 1)[:, None].to(maps.dtype)).sum(-1)
    return sums.view(images, -1, sums.shape[-1]).transpose(1, 2).reshape(*points.shape[:-3], groups, -1)


def _bare_grid_sample(call: Call, training: bool) -> Callable[[], Any]:
    """One call, on a planar image and a grid made beforehand. Its results are only viewed as ours."""
    image, points = call.args
    scale = 2 / points.new_tensor(image.shape[2:0:-1])
    planar, grid = image[..., 0, :].movedim(-1, 1).contiguous(), (points[..., 0, 0, :] + 0.5) * scale - 1
    run = Call("", (planar, grid.to(image.dtype)), {"align_corners": False}, (0, 1))
    return run.runner(training, grid_sample)


def _contest(workload: str, call: Call, training: bool) -> Contest:
    ours, halves = call.runner(training), call.args[0].dtype != torch.float32  # the peer rounds its grid
    if workload == "warp":  # with other layouts and units, so the two are compared on the side
        return Contest(
            {"rtkernels": ours, "grid_sample": _bare_grid_sample(call, training)}, unlike=("grid_sample",)
        )
    contenders = {"rtkernels": ours, "grid_sample": call.runner(training, grid_sample_form)}
    return Contest(contenders, rows.tolerance(training), ("grid_sample",) if halves else ())


RECORD: Record = Record(
    name="sample",
    functions={"sample": ("value", "points", "weights", "origin")},
    cases=_cases(),
    examples=[
        Sample(),
        Sample(
            space=(3, 4, 5),
            channels=5,
            points=2,
            batch=True,
            shared_points=True,
            weights="none",
            origin=False,
        ),
    ],
    workloads=_WORKLOADS,
    suite="sample",
    rows=partial(rows.each_pass, _WORKLOADS, _contest),
    any_order=True,
    like=partial(like, Sample, 1),
    captured=_captured,
    kernels=Kernels(
        package="sample",
        passes=("gather", "scatter", "project"),
        files="sample_*.cu",
        launch_prefixes=("sample_",),
        plain_forms=plain_form.FORMS,
        takes_filter=True,
        typical=[Sample()],
        contention=[Sample(topic="contention", rows=3000, space=(2, 2))],
    ),
)
