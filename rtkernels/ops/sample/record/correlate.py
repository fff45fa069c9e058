"""`correlate`: its cases, and a cost volume beside shifted products."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import partial
from itertools import product
from math import isqrt

import torch
from torch import Tensor

from rtkernels.ops.sample import plain_form
from rtkernels.ops.sample.record import sample
from rtkernels.ops.sample.rules import CorrelateArgs
from rtkernels.tune import rows
from rtkernels.tune.timing import Contest
from rtkernels.verify.calls import Call
from rtkernels.verify.record import Record


@dataclass(frozen=True, kw_only=True)
class Correlate(sample.Sample):
    def build(self, random: torch.Generator) -> Call:
        call = super().build(random)
        value, points = call.args[:2]
        query = torch.randn(*points.shape[:-3], self.groups, self.channels, generator=random).to(self.dtype)
        return RECORD.call("correlate", query, value, points, **call.kwargs)


def _captured(args: CorrelateArgs[Tensor]) -> Call:
    return RECORD.call("correlate", args.query, args.value, args.where.points, **sample.keywords(args.where))


def cost_volume(height: int = 96, width: int = 128, channels: int = 64, radius: int = 4) -> Call:
    """PWC-Net's: each pixel of one map, with a window of whole pixels around it in another."""
    query, value = torch.randn(2, 2, height, width, 1, channels, generator=torch.Generator().manual_seed(1))
    window = sample.pixel_grid(2 * radius + 1, 2 * radius + 1).view(-1, 2) - radius
    settings = {"origin": sample.pixel_grid(height, width), "method": "nearest"}
    return Call("correlate", (query, value, window.expand(2, height, width, 1, -1, 2)), settings, (0, 1))


def shifted_products(query: Tensor, value: Tensor, side: int) -> Tensor:
    """As it is written in plain torch, from two [B, C, H, W] to [B, side * side, H, W]."""
    (height, width), padded = query.shape[2:], torch.nn.functional.pad(value, [side // 2] * 4)
    shifts = product(range(side), repeat=2)
    return torch.stack([(query * padded[..., y : y + height, x : x + width]).sum(1) for y, x in shifts], 1)


def _contest(_: str, call: Call, training: bool) -> Contest:
    """The peer gets planar maps, made beforehand. Its results are only viewed as ours."""

    def peer(query: Tensor, value: Tensor, points: Tensor, **_: object) -> Tensor:
        maps = query[..., 0, :].movedim(-1, 1), value[..., 0, :].movedim(-1, 1)
        return shifted_products(*maps, isqrt(points.shape[-2])).movedim(1, -1)[..., None, :]

    call = call.map(lambda x: x.to(call.args[0].dtype), (1,))
    call = call.map(lambda x: x[:1, :1, :1].clone().expand(x.shape), (2,))  # a move to a GPU made it dense
    planar = call.map(lambda x: x.movedim(-1, 1).contiguous().movedim(1, -1), (0, 1))
    contenders = {"rtkernels": call.runner(training), "shifted products": planar.runner(training, peer)}
    halves = call.args[0].dtype != torch.float32  # the peer rounds each product
    return Contest(contenders, unlike=("shifted products",) if halves else ())


_WORKLOADS = {"cost-volume": cost_volume}

RECORD: Record = Record(
    name="correlate",
    functions={"correlate": ("query", "value", "points", "origin")},
    cases=sample.few_cases(Correlate),
    examples=[Correlate()],
    workloads=_WORKLOADS,
    suite="sample",
    rows=partial(rows.each_pass, _WORKLOADS, _contest),
    any_order=True,
    like=partial(sample.like, Correlate, 2),
    captured=_captured,
    kernels=replace(
        sample.RECORD.kernels,
        passes=("correlate", *sample.RECORD.kernels.passes),
        plain_forms=plain_form.CORRELATE_FORMS,
        typical=[Correlate()],
        contention=(),
    ),
)
