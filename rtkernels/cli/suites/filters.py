"""The lab's sampler with a cubic filter, beside `grid_sample`'s bicubic mode."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch

from rtkernels.ops.attention.record import grid_sample_attention
from rtkernels.tune import rows
from rtkernels.tune.timing import Contest
from rtkernels.verify.calls import Call
from rtkernels.verify.records import workload


def cubic(d: Any) -> Any:
    """Keys' cubic convolution with a = -3/4, which is torch's."""
    import sympy

    a = sympy.Rational(-3, 4)
    return sympy.Piecewise(((a + 2) * d**3 - (a + 3) * d**2 + 1, d < 1), (a * (d - 1) * (d - 2) ** 2, True))


def _contest(_: str, call: Call, training: bool) -> Contest:
    from rtkernels import lab

    contenders = {
        "rtkernels": call.runner(training, lab.Sampler(cubic, 2).ms_deform_attn),
        "grid_sample": call.runner(training, partial(grid_sample_attention, mode="bicubic")),
        "rtkernels, bilinear": call.runner(training),
    }
    # In bfloat16, grid_sample rounds the coordinates and so samples other pixels.
    unlike = ("rtkernels, bilinear",) + ("grid_sample",) * (call.args[0].dtype != torch.float32)
    return Contest(contenders, 1e-4, unlike)


def contests(device: str) -> rows.Rows:
    workloads = {f"cubic {name}": partial(workload, name) for name in ("encoder", "decoder")}
    return rows.each_pass(workloads, _contest, device) if rows.optional("sympy") else {}
