"""rtkernels against itself: the fused form, dtypes, head sizes, scaling, determinism and call overhead."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

import rtkernels
from rtkernels.ops.attention import record as attention
from rtkernels.ops.roi_align import record as roi_align
from rtkernels.tune import rows
from rtkernels.tune.timing import Contest
from rtkernels.verify.calls import Call, incoming_gradient
from rtkernels.verify.records import workload
from rtkernels.verify.torch_modes import deterministic_mode

_detr = partial(attention.realistic, attention.DETR_LEVELS, 2)


def _dtypes(name: str) -> dict[str, Call]:
    call = workload(name)
    return {dtype: call.on("cpu", getattr(torch, dtype)) for dtype in ("float32", "bfloat16", "float16")}


def _tiny() -> dict[str, Call]:
    """On a GPU these are bound by the host, so they give its time per call."""
    small = partial(attention.realistic, ((4, 4), (2, 2)), images=1, queries=4, heads=2)
    return {
        "attention": small(),
        "fused": small(fused=True),
        "roi": roi_align.realistic(2, channels=8, side=16),
    }


# Calls whose results differ by design.
_COMPARISONS: dict[str, Callable[[], dict[str, Call]]] = {
    **{f"dtypes {name}": partial(_dtypes, name) for name in ("encoder", "decoder", "roi", "roi-nchw")},
    "head-sizes": lambda: {f"{n} channels": _detr(None, channels=n) for n in (32, 16, 64, 71)},
    "scaling queries": lambda: {f"{n} queries": _detr(n) for n in (900, 9000, 90000)},
    "scaling boxes": lambda: {f"{n} boxes": roi_align.realistic(n) for n in (1024, 10240)},
}


def _compare(calls: Callable[[], dict[str, Call]], device: str, training: bool) -> Contest:
    runs = {name: call.on(device).runner(training) for name, call in calls().items()}
    return Contest(runs, unlike=tuple(runs))


def _fused(device: str, training: bool) -> Contest:
    call = workload("encoder-fused").on(device)
    extents = call.args[0].new_tensor(attention.DETR_LEVELS).flip(1)[:, None]

    def unfused(value: Tensor, levels: Any, reference: Tensor, offsets: Tensor, logits: Tensor) -> Tensor:
        locations = reference[:, :, None, :, None] + offsets / extents
        return rtkernels.ms_deform_attn(value, levels, locations, logits.softmax(-1).view(offsets.shape[:5]))

    runs = {"fused": call.runner(training), "plain, after torch": call.runner(training, unfused)}
    return Contest(runs, rows.tolerance(training))


def _deterministic(name: str, device: str, dtype: torch.dtype) -> Contest:
    call = workload(name).on(device, dtype).tracked()
    output, leaves = call.run(), call.tensors(call.differentiable)
    gradient = incoming_gradient(output)

    def backward(deterministic: bool) -> Any:
        with deterministic_mode(deterministic):
            return torch.autograd.grad(output, leaves, gradient, retain_graph=True)

    runs = {"usual": partial(backward, False), "deterministic": partial(backward, True)}
    return Contest(runs, max(1e-4, torch.finfo(dtype).eps))


def contests(device: str) -> rows.Rows:
    builders: dict[str, Callable[..., Contest]] = {"fused": _fused}
    builders |= {name: partial(_compare, calls) for name, calls in _COMPARISONS.items()}
    found = {
        f"{name} {label}": partial(build, device, training)
        for name, build in builders.items()
        for label, training in rows.PASSES.items()
    }
    found["tiny forward"] = partial(_compare, _tiny, device, False)
    if device != "cpu":
        found |= {
            f"deterministic {name}{suffix} backward": partial(_deterministic, name, device, dtype)
            for name in ("encoder", "decoder", "roi")
            for suffix, dtype in (("", torch.float32), (" bfloat16", torch.bfloat16))
        }
    return found
