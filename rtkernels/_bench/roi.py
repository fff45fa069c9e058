"""Rotated RoIAlign beside its peers, which always get NCHW."""

from __future__ import annotations

from collections.abc import Callable

import torch

from rtkernels._bench import peers, rows
from rtkernels._bench.floors import floor_notes
from rtkernels._measure.timing import Contest
from rtkernels._measure.workloads import WORKLOADS


def _contest(workload: str, device: str, dtype: torch.dtype, training: bool) -> Contest:
    call = rows.placed(WORKLOADS[workload](), device, dtype)
    planar, found = call.map(torch.Tensor.contiguous), peers.roi_peers(pyramid="fpn" in workload)
    contenders = {"rtkernels": rows.runner(call, training)}
    contenders |= {name: rows.runner(planar, training, peer) for name, peer in found.items()}
    return Contest(contenders, 1e-4, (peers.UPRIGHT,), floor_notes(call, 16, training, device))


def contests(device: str) -> dict[str, Callable[[], Contest]]:
    return dict(rows.each_pass(("roi", "roi-nchw", "roi-fpn", "roi-fpn-nchw"), device, _contest))
