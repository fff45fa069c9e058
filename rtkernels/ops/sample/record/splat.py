"""`splat`: its cases, and softmax splatting beside `index_add`."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import partial
from itertools import product
from typing import Any

import torch
from torch import Tensor

import rtkernels
from rtkernels.ops.sample import plain_form
from rtkernels.ops.sample.record import sample
from rtkernels.ops.sample.rules import SplatArgs
from rtkernels.tune import rows
from rtkernels.tune.timing import Contest
from rtkernels.verify.calls import Call
from rtkernels.verify.record import Record


@dataclass(frozen=True, kw_only=True)
class Splat(sample.Sample):
    varying = "rows", "images"  # the result is empty only without the last

    def build(self, random: torch.Generator) -> Call:
        call = super().build(random)
        _, points, *weights = call.args
        values = torch.randn(*points.shape[:-3], self.groups, self.channels, generator=random).to(self.dtype)
        images = {"batch_size": self.images} if self.batch else {}
        return RECORD.call("splat", values, points, self.space, *weights, **call.kwargs, **images)


def _captured(args: SplatArgs[Tensor]) -> Call:
    images = {"batch_size": args.batch_size[0]} if args.batch_size else {}
    positional = args.values, args.where.points, args.size, args.where.weights
    return RECORD.call("splat", *positional, **sample.keywords(args.where), **images)


def softmax_splat(height: int = 512, width: int = 768) -> Call:
    """An image with a fourth channel of ones moves along a smooth flow, weighted by exp(importance)."""
    image, points = sample.warp(height, width).args
    values = torch.cat([image, torch.ones_like(image[..., :1])], -1)
    weights = torch.randn(points.shape[:-1], generator=torch.Generator().manual_seed(2)).exp()
    return Call("splat", (values, points, (height, width), weights), {}, (0, 1, 3))


def index_add_form(values: Tensor, points: Tensor, size: tuple[int, int], weights: Tensor) -> Tensor:
    """As it is written in plain torch, for one image, group and point: an `index_add` for each corner."""
    (height, width), (x, y) = size, points.reshape(-1, 2).unbind(1)
    weighted = values.flatten(0, -2) * weights.reshape(-1, 1)
    left, top, sums = (
        x.detach().floor(),
        y.detach().floor(),
        weighted.new_zeros(height * width, values.shape[-1]),
    )
    columns, lines = ((left, left + 1 - x), (left + 1, x - left)), ((top, top + 1 - y), (top + 1, y - top))
    for (column, across), (line, down) in product(columns, lines):
        inside = (column >= 0) & (column < width) & (line >= 0) & (line < height)
        pixel = (line.long() * width + column.long()) * inside
        sums.index_add_(0, pixel, weighted * (across * down * inside)[:, None])
    return sums.view(1, height, width, 1, -1).to(values.dtype)


def _contest(_: str, call: Call, training: bool) -> Contest:
    """Both sides end with the division that makes it a softmax."""

    def normalised(splat: Any, *args: Any) -> Tensor:
        sums = splat(*args)
        return sums / (sums[..., -1:] + 1e-7)

    forms = {"rtkernels": rtkernels.splat, "index_add": index_add_form}
    contenders = {name: call.runner(training, partial(normalised, form)) for name, form in forms.items()}
    halves = call.args[0].dtype != torch.float32  # the two round at different steps
    return Contest(contenders, rows.tolerance(training), ("index_add",) if halves else ())


_WORKLOADS = {"softmax-splat": softmax_splat}

RECORD: Record = Record(
    name="splat",
    functions={"splat": ("values", "points", "weights", "origin")},
    cases=sample.few_cases(Splat),
    examples=[Splat()],
    workloads=_WORKLOADS,
    suite="sample",
    rows=partial(rows.each_pass, _WORKLOADS, _contest),
    any_order=True,
    like=partial(sample.like, Splat, 1),
    captured=_captured,
    kernels=replace(
        sample.RECORD.kernels,
        plain_forms=plain_form.SPLAT_FORMS,
        typical=[Splat()],
        contention=[Splat(topic="contention", rows=3000, space=(2, 2))],
    ),
)
