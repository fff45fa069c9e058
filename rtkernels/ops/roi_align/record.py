"""Rotated RoIAlign, of one map and of a pyramid: its cases, workloads and peers."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from rtkernels.ops.boxes.record import rotated_boxes
from rtkernels.ops.roi_align import plain_form
from rtkernels.ops.roi_align.rules import PoolArgs
from rtkernels.tune import rows
from rtkernels.tune.timing import Contest
from rtkernels.verify.calls import Call, listed
from rtkernels.verify.cases import Case, Levels
from rtkernels.verify.record import Kernels, Record

_UPRIGHT = "torchvision (upright)"


def _call(maps: list[Tensor], rois: Tensor, size: Any, scales: Any, *settings: Any, **kwargs: Any) -> Call:
    if len(maps) > 1:
        return RECORD.call("multi_level_roi_align_rotated", maps, rois, size, scales, *settings, **kwargs)
    kwargs.pop("finest_scale", None)
    return RECORD.call("roi_align_rotated", maps[0], rois, size, scales[0], *settings, **kwargs)


@dataclass(frozen=True, kw_only=True)
class RoIAlign(Case):
    varying = "images", "boxes"
    shrinkable = "height", "width", "sampling_ratio", "levels"

    images: int = 1
    boxes: int = 2
    channels: int = 32
    levels: Levels = ((9, 12),)
    height: int = 2
    width: int = 3
    sampling_ratio: int = 2
    aligned: bool = True
    clockwise: bool = False
    channels_last: bool = True

    def _rois(self, random: torch.Generator) -> Tensor:
        extent = 2 * torch.tensor(self.levels[0][::-1])
        unit = torch.rand(self.boxes, 5, generator=random)
        centres, sizes = 0.4 + unit[:, :2] / 5, 0.1 + unit[:, 2:4] / 4
        if self.placement != "inside":  # some are outside, some tiny and some inside out
            centres, sizes = unit[:, :2] * 1.6 - 0.3, unit[:, 2:4] ** 2 * 1.2 - 0.1
        if self.placement == "huge":
            sizes = sizes * 3000
        images = torch.arange(self.boxes)[:, None] % max(self.images, 1)
        return torch.cat([images, centres * extent, sizes * extent, unit[:, 4:] * 8 - 4], 1).to(self.real)

    def build(self, random: torch.Generator) -> Call:
        layout = torch.channels_last if self.channels_last else torch.contiguous_format
        maps = [torch.randn(self.images, self.channels, *sides, generator=random) for sides in self.levels]
        maps = [x.to(self.dtype, memory_format=layout) for x in maps]
        scales = [0.5 ** (level + 1) for level in range(len(maps))]
        settings = (self.height, self.width), scales, self.sampling_ratio, self.aligned, self.clockwise
        return _call(maps, self._rois(random), *settings, finest_scale=3, box_grad=True)


def _around(base: RoIAlign) -> list[RoIAlign]:
    """Cases that all run the same compiled kernels as `base`."""
    many = replace(base, images=2, boxes=5, height=7, width=5, placement="borders")
    return [
        replace(base, boxes=1, height=1, width=1),
        replace(base, topic="borders", boxes=9, placement="borders", aligned=False, clockwise=True),
        replace(base, topic="borders", boxes=9, placement="borders", sampling_ratio=0),
        replace(base, topic="borders", placement="huge", sampling_ratio=0),
        replace(base, topic="empty inputs", boxes=0),
        replace(many, topic="odd sizes"),
        replace(many, topic="thread order", boxes=3, order=7),
    ]


def _cases() -> list[Case]:
    wide = RoIAlign(boxes=7, placement="borders")
    pyramid = (16, 20), (8, 10), (4, 5)
    return [
        *_around(RoIAlign(quick=True)),
        replace(wide, topic="odd sizes", channels=5, channels_last=False, architecture=75),
        replace(wide, topic="odd sizes", channels=140, boxes=2, misaligned=True),
        replace(wide, topic="other dtypes", dtype=torch.float16, levels=pyramid, quick=True),
        replace(wide, topic="other dtypes", dtype=torch.bfloat16, levels=((24, 30),), channels_last=False),
        replace(wide, topic="other dtypes", dtype=torch.float64, channels=6),
        replace(wide, topic="other forms", deterministic=True),
    ]


def _like(call: Call) -> list[RoIAlign]:
    maps = listed(call.args[0])
    levels = tuple((max(1, 16 >> level), max(1, 20 >> level)) for level in range(len(maps)))
    dtype, channels, channels_last = maps[0].dtype, maps[0].shape[1], maps[0].stride(1) == 1
    return _around(RoIAlign(dtype=dtype, channels=channels, levels=levels, channels_last=channels_last))


def _captured(args: PoolArgs[Tensor]) -> Call:
    pooling, flags = args.pooling, {"box_grad": True} if args.box_grad else {}
    settings = pooling.size, pooling.spatial_scales, *pooling.sampling
    return _call(list(args.features), args.rois, *settings, finest_scale=pooling.finest_scale, **flags)


def realistic(
    boxes: int = 1024, pyramid: bool = False, channels_last: bool = True, channels: int = 256, side: int = 256
) -> Call:
    random = torch.Generator().manual_seed(1)
    layout = torch.channels_last if channels_last else torch.contiguous_format
    sides = [side >> level for level in range(4 if pyramid else 1)]
    maps = [torch.randn(2, channels, n, n, generator=random).contiguous(memory_format=layout) for n in sides]
    images = torch.arange(boxes)[:, None] * 2 // boxes
    rois = torch.cat([images, rotated_boxes(boxes, 512 if pyramid else 112)], 1)
    return _call(maps, rois, 7, [n / 1024 for n in sides], 2)


_WORKLOADS: dict[str, Callable[[], Call]] = {
    "roi": realistic,
    "roi-nchw": partial(realistic, channels_last=False),
    "roi-fpn": partial(realistic, pyramid=True),
    "roi-fpn-nchw": partial(realistic, pyramid=True, channels_last=False),
}


def _small(channels_last: bool) -> Call:
    """A 32nd of one image of "roi", with as many boxes to a pixel."""
    layout = torch.channels_last if channels_last else torch.contiguous_format
    features = torch.randn(1, 256, 32, 64, generator=torch.Generator().manual_seed(1))
    rois = torch.cat([torch.zeros(16, 1), rotated_boxes(16) / torch.tensor([4, 8, 1, 1, 1])], 1)
    return _call([features.contiguous(memory_format=layout)], rois, 7, [0.25], 2)


def _level_by_level(
    pool: Any, features: list[Tensor], rois: Tensor, size: int, scales: Any, ratio: int
) -> Tensor:
    """A pyramid as detectors pool it with a single-level operator."""
    levels = ((rois[:, 3] * rois[:, 4]).sqrt() / 56 + 1e-6).log2().floor().clamp(0, len(features) - 1)
    out = features[0].new_zeros(len(rois), features[0].shape[1], size, size)
    for level, (feature, scale) in enumerate(zip(features, scales, strict=True)):
        chosen = (levels == level).nonzero()[:, 0]
        out[chosen] = pool(feature, rois[chosen], size, scale, ratio)
    return out


def _corners(rois: Tensor) -> Tensor:
    """[K, 5]: the boxes at angle 0, as torchvision takes them."""
    return torch.cat([rois[:, :1], rois[:, 1:3] - rois[:, 3:5] / 2, rois[:, 1:3] + rois[:, 3:5] / 2], 1)


def _peers(call: Call, pyramid: bool) -> dict[str, Callable[..., Tensor]]:
    found: dict[str, Callable[..., Tensor]] = {}
    if mmcv := rows.compiled_mmcv():
        found["mmcv"] = lambda *inputs: mmcv.roi_align_rotated(*inputs, True, False)
    if torchvision := rows.optional("torchvision.ops"):
        ready = _corners(call.args[1])  # where it can be done ahead, converting the boxes is not its work
        found[_UPRIGHT] = lambda input, rois, *settings: torchvision.roi_align(
            input, _corners(rois).to(input.dtype) if pyramid else ready, *settings, aligned=True
        )
    return {name: partial(_level_by_level, pool) for name, pool in found.items()} if pyramid else found


def _contest(workload: str, call: Call, training: bool) -> Contest:
    from rtkernels.tune.floors import floor_notes  # which loads Numba

    planar, pyramid = call.map(Tensor.contiguous), "fpn" in workload  # the peers take NCHW
    if halves := call.tensors()[0].dtype == torch.bfloat16:  # and have no such kernels, so they get float16
        planar = planar.map(Tensor.half, (0,) if pyramid else None)
    peers = {name: planar.runner(training, peer) for name, peer in _peers(planar, pyramid).items()}
    unlike = tuple(peers) if halves else (_UPRIGHT,)
    runs = {"rtkernels": call.runner(training)} | peers
    return Contest(runs, 1e-4, unlike, floor_notes(call, 16, training))


RECORD: Record = Record(
    name="roi_align",
    functions={"roi_align_rotated": ("input",), "multi_level_roi_align_rotated": ("features",)},
    gradient_flags={"box_grad": ("rois",)},
    cases=_cases(),
    examples=[
        RoIAlign(images=2, boxes=5, channels=8, channels_last=False),
        RoIAlign(images=2, boxes=5, channels=8, clockwise=True, sampling_ratio=0),
        RoIAlign(images=2, boxes=5, channels=8, levels=((12, 14), (6, 7))),
    ],
    workloads=_WORKLOADS,
    small_workloads={"roi": partial(_small, True), "roi-nchw": partial(_small, False)},
    suite="roi",
    rows=partial(rows.each_pass, _WORKLOADS, _contest),
    divisible=(0, (1,)),
    any_order=True,
    like=_like,
    captured=_captured,
    kernels=Kernels(
        package="roi_align",
        passes=("forward", "backward", "box_backward"),
        files="roi_*.cu",
        launch_prefixes=("roi_",),
        typical=[RoIAlign(channels=256)],
        contention=[RoIAlign(topic="contention", boxes=300, height=7, width=7)],
        plain_forms=plain_form.FORMS,
        takes_filter=True,
    ),
)
