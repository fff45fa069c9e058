"""Deformable attention as one `sample` for each level, which gives its backward operators gradients."""

from __future__ import annotations

import math
from functools import partial
from itertools import compress
from typing import Any

import torch
from torch import Tensor

from rtkernels.ops.attention import rules
from rtkernels.ops.attention.reference import flat_samples, level_sizes, unfused
from rtkernels.ops.declaration import Caller
from rtkernels.ops.sample import GATHER, GatherArgs, Where
from rtkernels.ops.sampling.reference import widest_real
from rtkernels.torch.pullback import gradients_by


def _attend(call: Caller, args: rules.PlainArgs[Tensor]) -> Tensor:
    levels = level_sizes(args)
    points, locations, weights = flat_samples(args, len(levels))
    real = widest_real(args.value, locations, weights)
    planes = args.value.to(real).split([height * width for height, width in levels], 1)
    locations, method, border, shift = locations.to(real), "linear", "zeros", 0.5
    if args.method == "discrete":
        locations = torch.where(locations.isfinite(), locations.clamp(0, 1), math.nan)
        method, border, shift = "nearest", "clamp", 0
    total: Any = 0
    by_level = levels, planes, locations.split(points, 3), weights.split(points, 3)
    for sides, plane, own, own_weights in zip(*by_level, strict=True):
        positions = own * torch.tensor(sides[::-1], dtype=real, device=own.device) - shift
        where = Where(positions, own_weights, method=method, border=border)
        total = total + call(GATHER, GatherArgs(plane.unflatten(1, sides), where))
    return total.flatten(2)


def ms_deform_attn_backward(call: Caller, args: rules.PlainBackwardArgs[Tensor]) -> list[Tensor]:
    names = compress(rules.PLAIN_INPUTS, args.needs)
    return gradients_by(names, partial(_attend, call), args.forward, args.grad_output)


def ms_deform_attn_fused_backward(call: Caller, args: rules.FusedBackwardArgs[Tensor]) -> list[Tensor]:
    names = compress(rules.FUSED_INPUTS, args.needs)
    return gradients_by(names, lambda fused: _attend(call, unfused(fused)), args.forward, args.grad_output)
