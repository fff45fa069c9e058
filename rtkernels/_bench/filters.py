"""The lab's sampler with a cubic filter, beside `grid_sample`'s bicubic mode."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from rtkernels._bench import peers, rows
from rtkernels._measure.timing import Contest
from rtkernels._measure.workloads import WORKLOADS


def cubic(d: Any) -> Any:
    """Keys' cubic convolution with a = -3/4, which is torch's."""
    import sympy

    a = sympy.Rational(-3, 4)
    return sympy.Piecewise(((a + 2) * d**3 - (a + 3) * d**2 + 1, d < 1), (a * (d - 1) * (d - 2) ** 2, True))


def _contest(workload: str, device: str, dtype: torch.dtype, training: bool) -> Contest:
    from rtkernels import lab

    call = rows.placed(WORKLOADS[workload](), device, dtype)
    contenders = {
        "rtkernels": rows.runner(call, training, lab.Sampler(cubic, 2).ms_deform_attn),
        "grid_sample": rows.runner(call, training, partial(peers.grid_sample_attention, mode="bicubic")),
        "rtkernels, bilinear": rows.runner(call, training),
    }
    # In bfloat16, grid_sample rounds the coordinates and so samples other pixels.
    unlike = ("rtkernels, bilinear",) + ("grid_sample",) * (dtype != torch.float32)
    return Contest(contenders, 1e-4, unlike)


def contests(device: str) -> dict[str, Callable[[], Contest]]:
    if not peers.optional("sympy"):
        return {}
    return {
        f"cubic {name}": build for name, build in rows.each_pass(("encoder", "decoder"), device, _contest)
    }
