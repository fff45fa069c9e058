"""Other implementations, behind our own signatures. Each getter gives those that are installed."""

from __future__ import annotations

import importlib
import itertools
import shutil
import warnings
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

Peer = Callable[..., Tensor]

UPRIGHT = "torchvision (upright)"


@cache
def optional(name: str) -> Any:
    """A module, or None if it is missing or was built for another torch."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return importlib.import_module(name)
    except Exception:
        return None


def compiled_mmcv() -> Any:
    """`mmcv.ops`, unless it is mmcv-lite or runs on our stand-in."""
    return optional("mmcv.ops") if getattr(optional("mmcv._ext"), "__file__", None) else None


def grid_sample_attention(
    value: Tensor,
    levels: Any,
    locations: Tensor,
    weights: Tensor,
    points_per_level: Any = None,
    mode: str = "bilinear",
) -> Tensor:
    """The form that libraries fall back to when their extension is not built."""
    images, _, heads, channels = value.shape
    points = points_per_level or [locations.shape[4]] * len(levels)
    grids = (2 * locations.flatten(3, -2) - 1).transpose(1, 2).flatten(0, 1).to(value.dtype).split(points, 2)
    maps = value.permute(0, 2, 3, 1).flatten(0, 1).split([h * w for h, w in levels], 2)
    samples = [
        torch.nn.functional.grid_sample(level.unflatten(2, size), grid, mode, align_corners=False)
        for level, size, grid in zip(maps, levels, grids, strict=True)
    ]
    sums = (torch.cat(samples, 3) * weights.flatten(3).transpose(1, 2).flatten(0, 1)[:, None]).sum(3)
    return sums.view(images, heads * channels, -1).transpose(1, 2).contiguous()


@cache
def _level_tensors(levels: Any, device: torch.device) -> tuple[Tensor, Tensor]:
    starts = [0, *itertools.accumulate(h * w for h, w in levels)][:-1]
    return torch.tensor(levels, device=device), torch.tensor(starts, device=device)


def _with_level_tensors(function: Peer) -> Peer:
    def peer(value: Tensor, levels: Any, locations: Tensor, weights: Tensor) -> Tensor:
        return function(value, *_level_tensors(levels, value.device), locations, weights).flatten(2)

    return peer


def attention_peers(device: str, even_points: bool, compiled: bool) -> dict[str, Peer]:
    found: dict[str, Peer] = {}
    if even_points and (package := optional("torch_ms_deform_attn")):
        found["torch-ms-deform-attn"] = _with_level_tensors(package.ms_deform_attn)
    if even_points and device != "cpu" and (mmcv := compiled_mmcv()):
        apply = mmcv.multi_scale_deform_attn.MultiScaleDeformableAttnFunction.apply
        found["mmcv"] = _with_level_tensors(lambda *inputs: apply(*inputs, 64))
    if even_points and device != "cpu" and (registry := optional("deformops.registry")):
        found["deformops"] = _with_level_tensors(partial(registry.msda, backend=registry.Backend.TRITON))
    found["grid_sample"] = grid_sample_attention
    if compiled and shutil.which("g++"):
        torch.compiler.reset()
        found["grid_sample, compiled"] = torch.compile(grid_sample_attention, dynamic=False)
    return found


def level_by_level(
    pool: Peer, features: list[Tensor], rois: Tensor, size: int, scales: Any, ratio: int
) -> Tensor:
    """A pyramid as detectors pool it with a single-level operator."""
    levels = ((rois[:, 3] * rois[:, 4]).sqrt() / 56 + 1e-6).log2().floor().clamp(0, len(features) - 1)
    out = features[0].new_zeros(len(rois), features[0].shape[1], size, size)
    for level, (feature, scale) in enumerate(zip(features, scales, strict=True)):
        chosen = (levels == level).nonzero()[:, 0]
        out[chosen] = pool(feature, rois[chosen], size, scale, ratio)
    return out


def corners_of(rois: Tensor) -> Tensor:
    """[K, 5]: the boxes at angle 0, as torchvision takes them."""
    return torch.cat([rois[:, :1], rois[:, 1:3] - rois[:, 3:5] / 2, rois[:, 1:3] + rois[:, 3:5] / 2], 1)


def _upright(input: Tensor, rois: Tensor, size: int, scale: float, ratio: int) -> Tensor:
    corners = rois if rois.shape[1] == 5 else corners_of(rois).to(input.dtype)
    return optional("torchvision.ops").roi_align(input, corners, size, scale, ratio, aligned=True)


def roi_peers(pyramid: bool) -> dict[str, Peer]:
    """They all take NCHW."""
    found: dict[str, Peer] = {}
    if mmcv := compiled_mmcv():
        found["mmcv"] = lambda *inputs: mmcv.roi_align_rotated(*inputs, True, False)
    if optional("torchvision.ops"):
        found[UPRIGHT] = _upright
    return {name: partial(level_by_level, pool) for name, pool in found.items()} if pyramid else found
