"""Lets CPU tensors through mmcv's Python for point clouds. The kernels are mmcv's own."""

from __future__ import annotations

from types import ModuleType, SimpleNamespace
from typing import Any

import torch
from torch import Tensor


class _TorchWithoutCurrentGpu:
    """For code that makes its input's GPU the current one, if that differs. A CPU tensor's number is -1."""

    cuda = SimpleNamespace(current_device=lambda: -1, set_device=lambda index: torch.cuda.set_device(index))

    def __getattr__(self, name: str) -> Any:
        return getattr(torch, name)


def _ask_for_no_gpu(module: ModuleType) -> None:
    vars(module)["torch"] = _TorchWithoutCurrentGpu()


def _allocate_beside_the_points(module: ModuleType) -> None:
    """mmcv allocates with `torch.cuda.IntTensor`."""

    def forward(ctx: Any, points: Tensor, count: int) -> Tensor:
        batch, total = points.shape[:2]
        chosen = points.new_zeros((batch, count), dtype=torch.int32)
        nearest = points.new_full((batch, total), 1e10, dtype=torch.float32)
        sample = module.ext_module.furthest_point_sampling_forward
        sample(points.contiguous(), nearest, chosen, b=batch, n=total, m=count)
        ctx.mark_non_differentiable(chosen)
        return chosen

    module.FurthestPointSampling.forward = staticmethod(forward)


ADJUSTMENTS = {
    "mmcv.ops.furthest_point_sample": _allocate_beside_the_points,
    "mmcv.ops.knn": _ask_for_no_gpu,
    "mmcv.ops.points_in_boxes": _ask_for_no_gpu,
}
