"""Rotated RoIAlign beside its peers, which always get NCHW."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from rtkernels._bench import peers, rows
from rtkernels._bench.floors import floor_notes
from rtkernels._measure.timing import Contest
from rtkernels._measure.workloads import WORKLOADS


def _with_boxes(peer: peers.Peer, boxes: Tensor, features: Tensor, _: Tensor, *settings: Any) -> Tensor:
    return peer(features, boxes, *settings)


def _contest(workload: str, device: str, dtype: torch.dtype, training: bool) -> Contest:
    call = rows.placed(WORKLOADS[workload](), device, dtype)
    planar, found = call.map(torch.Tensor.contiguous), peers.roi_peers(pyramid="fpn" in workload)
    contenders = {"rtkernels": rows.runner(call, training)}
    if dtype == torch.bfloat16:  # the peers have no such kernels, so they get float16
        planar = planar.map(torch.Tensor.half, (0,) if "fpn" in workload else None)
    for name, peer in found.items():
        if name == peers.UPRIGHT and "fpn" not in workload:  # converting the boxes is not its work
            peer = partial(_with_boxes, peer, peers.corners_of(planar.args[1]))
        contenders[name] = rows.runner(planar, training, peer)
    unlike = (peers.UPRIGHT,) if dtype == torch.float32 else tuple(found)
    return Contest(contenders, 1e-4, unlike, floor_notes(call, 16, training, device))


def contests(device: str) -> dict[str, Callable[[], Contest]]:
    return dict(rows.each_pass(("roi", "roi-nchw", "roi-fpn", "roi-fpn-nchw"), device, _contest))
