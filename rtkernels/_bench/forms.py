"""rtkernels against itself: the fused form, dtypes, head sizes, scaling, determinism and call overhead."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

import rtkernels
from rtkernels._bench import rows
from rtkernels._measure.timing import Contest, Run
from rtkernels._measure.workloads import DETR_LEVELS, WORKLOADS, Call, attention, roi


def _compare(calls: dict[str, Call], device: str, training: bool) -> Contest:
    """For calls whose results differ by design."""
    runs = {name: rows.runner(call.map(lambda x: x.to(device)), training) for name, call in calls.items()}
    return Contest(runs, unlike=tuple(runs))


def _fused(device: str, training: bool) -> Contest:
    call = rows.placed(WORKLOADS["encoder-fused"](), device)
    extents = torch.tensor([(w, h) for h, w in DETR_LEVELS], dtype=torch.float32, device=device)[:, None]

    def unfused(value: Tensor, levels: Any, reference: Tensor, offsets: Tensor, logits: Tensor) -> Tensor:
        locations = reference[:, :, None, :, None] + offsets / extents
        return rtkernels.ms_deform_attn(value, levels, locations, logits.softmax(-1).view(offsets.shape[:5]))

    runs = {"fused": rows.runner(call, training), "plain, after torch": rows.runner(call, training, unfused)}
    return Contest(runs, rows.tolerance(training))


def _dtypes(workload: str, device: str, training: bool) -> Contest:
    call = WORKLOADS[workload]()
    calls = {
        name: rows.placed(call, "cpu", getattr(torch, name)) for name in ("float32", "bfloat16", "float16")
    }
    return _compare(calls, device, training)


def _head_sizes(device: str, training: bool) -> Contest:
    calls = {f"{size} channels": attention(DETR_LEVELS, 2, None, channels=size) for size in (32, 16, 64, 71)}
    return _compare(calls, device, training)


def _queries(device: str, training: bool) -> Contest:
    return _compare(
        {f"{n} queries": attention(DETR_LEVELS, 2, n) for n in (900, 9000, 90000)}, device, training
    )


def _boxes(device: str, training: bool) -> Contest:
    return _compare({f"{n} boxes": roi(n) for n in (1024, 10240)}, device, training)


def _tiny(device: str) -> Contest:
    """On a GPU these are bound by the host, so they give its time per call."""
    small: dict[str, Any] = {"levels": ((4, 4), (2, 2)), "images": 1, "queries": 4, "heads": 2}
    calls = {
        "attention": attention(**small),
        "fused": attention(**small, fused=True),
        "roi": roi(2, channels=8, side=16),
    }
    return _compare(calls, device, False)


def _deterministic(workload: str, device: str, dtype: torch.dtype) -> Contest:
    call = rows.placed(WORKLOADS[workload](), device, dtype)
    call = call.map(lambda x: x.requires_grad_(), call.differentiable)
    output = call.run()
    gradient = torch.randn_like(output)

    def backward(deterministic: bool) -> Run:
        def run() -> Any:
            before = torch.are_deterministic_algorithms_enabled()
            torch.use_deterministic_algorithms(deterministic)
            try:
                return torch.autograd.grad(output, call.leaves(), gradient, retain_graph=True)
            finally:
                torch.use_deterministic_algorithms(before)

        return run

    return Contest(
        {"usual": backward(False), "deterministic": backward(True)}, max(1e-4, torch.finfo(dtype).eps)
    )


def contests(device: str) -> dict[str, Callable[[], Contest]]:
    builders: dict[str, Callable[[str, bool], Contest]] = {
        "fused": _fused,
        **{
            f"dtypes {workload}": partial(_dtypes, workload)
            for workload in ("encoder", "decoder", "roi", "roi-nchw")
        },
        "head-sizes": _head_sizes,
        "scaling queries": _queries,
        "scaling boxes": _boxes,
    }
    found: dict[str, Callable[[], Contest]] = {
        f"{name} {label}": partial(build, device, training)
        for name, build in builders.items()
        for training, label in ((False, "forward"), (True, "forward+backward"))
    }
    found["tiny forward"] = partial(_tiny, device)
    if device != "cpu":
        found |= {
            f"deterministic {name}{suffix} backward": partial(_deterministic, name, device, dtype)
            for name in ("encoder", "decoder", "roi")
            for suffix, dtype in (("", torch.float32), (" bfloat16", torch.bfloat16))
        }
    return found
