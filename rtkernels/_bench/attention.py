"""Deformable attention beside its peers."""

from __future__ import annotations

from collections.abc import Callable

import torch

from rtkernels._bench import peers, rows
from rtkernels._bench.floors import floor_notes
from rtkernels._measure.timing import Contest
from rtkernels._measure.workloads import WORKLOADS


def _contest(workload: str, device: str, dtype: torch.dtype, training: bool) -> Contest:
    call = rows.placed(WORKLOADS[workload](), device, dtype)
    contenders = {"rtkernels": rows.runner(call, training)}
    # Compiling the fallback takes half a minute, so one workload stands for all. On a CPU it is a small
    # one: the compiled encoder needs over 10 GB.
    compiled = dtype == torch.float32 and workload == ("rt-detr" if device == "cpu" else "encoder")
    found = peers.attention_peers(device, even_points=not call.kwargs, compiled=compiled)
    alike = call.map(lambda x: x.to(dtype))  # the peers take one dtype for all
    contenders |= {name: rows.runner(alike, training, peer) for name, peer in found.items()}
    taps = 4 * call.args[3][0, 0, 0].numel()
    # With coordinates rounded to bfloat16 they sample other pixels; the float32 rows check agreement.
    unlike = () if dtype == torch.float32 else tuple(found)
    return Contest(contenders, rows.tolerance(training), unlike, floor_notes(call, taps, training, device))


def contests(device: str) -> dict[str, Callable[[], Contest]]:
    return dict(rows.each_pass(("encoder", "decoder", "rt-detr", "d-fine", "rf-detr"), device, _contest))
