"""Small seeded inputs that between them reach every branch of an operator, and how to make one smaller."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from torch import Tensor

from rtkernels._measure.workloads import Call

Levels = tuple[tuple[int, int], ...]


@dataclass(frozen=True, kw_only=True)
class Case:
    topic: str = "values and gradients"
    dtype: torch.dtype = torch.float32  # of the values; coordinates are at least float32
    placement: str = "inside"  # or "borders", "not finite", "huge"
    misaligned: bool = False
    deterministic: bool = False
    architecture: int = 90  # these two are the emulator's
    order: int = 0
    tolerance: float | None = None
    quick: bool = False  # one of the few that `rtkernels check` runs by default

    def call(self) -> Call:
        raise NotImplementedError

    def describe(self) -> str:
        raise NotImplementedError

    def smaller(self) -> Iterator[Self]:
        """Simpler cases to try when this one fails. They run the same compiled kernels."""
        return iter(())

    def __str__(self) -> str:
        remarks = {
            f"coordinates: {self.placement}": self.placement != "inside",
            "values not 16-byte aligned": self.misaligned,
            "deterministic": self.deterministic,
            f"sm_{self.architecture}": self.architecture != Case.architecture,
            "threads in another order": self.order != 0,
        }
        return ", ".join([self.describe(), *(remark for remark, holds in remarks.items() if holds)])

    @property
    def _real(self) -> torch.dtype:
        return torch.promote_types(self.dtype, torch.float32)

    @property
    def _dtype_name(self) -> str:
        return str(self.dtype).removeprefix("torch.")

    def _fewer(self, *names: str) -> Iterator[Self]:
        if self.order or self.placement != "inside":
            yield replace(self, order=0, placement="inside")
        for name in names:
            count = getattr(self, name)
            for less in sorted({1, *(count - (count >> shift) for shift in range(1, count.bit_length()))}):
                if 0 < less < count:
                    changes: dict[str, Any] = {name: less}
                    yield replace(self, **changes)


def _halved(levels: Levels) -> Iterator[Levels]:
    for down, across in ((2, 2), (2, 1), (1, 2)):
        smaller = tuple((-(-height // down), -(-width // across)) for height, width in levels)
        if smaller != levels:
            yield smaller


def _sides(levels: Levels) -> str:
    return " + ".join(f"{height}×{width}" for height, width in levels)


@dataclass(frozen=True, kw_only=True)
class Attention(Case):
    images: int = 1
    queries: int = 3
    heads: int = 2
    channels: int = 32
    levels: Levels = ((4, 8), (2, 4))
    points: tuple[int, ...] = (2, 2)
    form: str = "plain"  # or "discrete", "fused points", "fused boxes"

    def _locations(self, shape: tuple[int, ...], random: torch.Generator) -> Tensor:
        locations = torch.rand(*shape, 2, generator=random)
        if self.placement == "inside":
            return 0.25 + locations / 2
        if self.placement == "borders":
            # Sixteenths are exact, so they fall on pixel centres and edges in every precision.
            special = torch.randint(-6, 23, locations.shape, generator=random) / 16
        else:
            odd = [1e30, -1e30, 3e9] if self.placement == "huge" else [math.nan, math.inf, -math.inf]
            special = torch.tensor(odd)[torch.randint(3, locations.shape, generator=random)]
        return torch.where(torch.rand(locations.shape, generator=random) < 0.4, special, locations * 2 - 0.5)

    def call(self) -> Call:
        random = torch.Generator().manual_seed(0)
        pixels = sum(height * width for height, width in self.levels)
        value = torch.randn(self.images, pixels, self.heads, self.channels, generator=random).to(self.dtype)
        shape = self.images, self.queries, self.heads, sum(self.points)
        locations = self._locations(shape, random).to(self._real)
        weights = (0.25 + torch.rand(shape, generator=random)).to(self._real)
        by_level = len(self.levels), self.points[0]
        if self.form.startswith("fused"):
            fields = 2 if self.form == "fused points" else 4
            reference = torch.rand(*shape[:2], len(self.levels), fields, generator=random).to(self._real)
            offsets = (locations.unflatten(3, by_level) - 0.5) * 6
            args = value, self.levels, reference, offsets, weights * 3
            return Call("ms_deform_attn_fused", args, {}, (0, 2, 3, 4))
        kwargs: dict[str, Any] = {"method": "discrete"} if self.form == "discrete" else {}
        if len(set(self.points)) > 1:
            kwargs["points_per_level"] = self.points
        else:
            locations, weights = locations.unflatten(3, by_level), weights.unflatten(3, by_level)
        return Call("ms_deform_attn", (value, self.levels, locations, weights), kwargs, (0, 2, 3))

    def describe(self) -> str:
        form = "" if self.form == "plain" else f", {self.form}"
        return (
            f"B={self.images} Q={self.queries} H={self.heads} D={self.channels}, "
            f"levels {_sides(self.levels)}, points {list(self.points)}, {self._dtype_name}{form}"
        )

    def smaller(self) -> Iterator[Self]:
        yield from self._fewer("images", "heads", "queries")
        yield from (replace(self, levels=levels) for levels in _halved(self.levels))


@dataclass(frozen=True, kw_only=True)
class RoIAlign(Case):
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
        return torch.cat([images, centres * extent, sizes * extent, unit[:, 4:] * 8 - 4], 1).to(self._real)

    def call(self) -> Call:
        random = torch.Generator().manual_seed(0)
        layout = torch.channels_last if self.channels_last else torch.contiguous_format
        maps = [
            torch.randn(self.images, self.channels, *sides, generator=random).to(
                self.dtype, memory_format=layout
            )
            for sides in self.levels
        ]
        rois, size = self._rois(random), (self.height, self.width)
        scales = [0.5 ** (level + 1) for level in range(len(maps))]
        settings = self.sampling_ratio, self.aligned, self.clockwise
        if len(maps) == 1:
            return Call(
                "roi_align_rotated", (maps[0], rois, size, 0.5, *settings), {"box_grad": True}, (0, 1)
            )
        kwargs = {"finest_scale": 3, "box_grad": True}
        return Call("multi_level_roi_align_rotated", (maps, rois, size, scales, *settings), kwargs, (0, 1))

    def describe(self) -> str:
        return (
            f"B={self.images} K={self.boxes} C={self.channels}, maps {_sides(self.levels)}, "
            f"output {self.height}×{self.width}, sampling_ratio={self.sampling_ratio}, "
            f"aligned={self.aligned}, clockwise={self.clockwise}, {self._dtype_name}, "
            f"{'channels-last' if self.channels_last else 'NCHW'}"
        )

    def smaller(self) -> Iterator[Self]:
        yield from self._fewer("boxes", "images", "height", "width", "sampling_ratio")
        yield from (replace(self, levels=levels) for levels in _halved(self.levels))


def _boxes(count: int, case: Case, seed: int) -> Tensor:
    """Crowded enough that many overlap. At the borders: none of a few has an area, and one is not finite."""
    unit = torch.rand(count, 5, generator=torch.Generator().manual_seed(seed))
    field = 4 * math.sqrt(count)
    boxes = unit * torch.tensor([field, field, 12, 8, 8]) + torch.tensor([0, 0, 6, 4, -4])
    if case.placement != "inside":
        boxes[1::7, 2], boxes[3::7, 3], boxes[5::7, 0] = 0, -1, math.nan
    return boxes.to(case.dtype)


@dataclass(frozen=True, kw_only=True)
class Overlap(Case):
    rows: int = 5
    columns: int = 3
    mode: str = "iou"
    aligned: bool = False
    clockwise: bool = True

    def call(self) -> Call:
        boxes = _boxes(self.rows, self, 0), _boxes(self.rows if self.aligned else self.columns, self, 1)
        args = *boxes, self.mode, self.aligned, self.clockwise
        return Call("box_iou_rotated", args, {}, (0, 1) if self.aligned else ())

    def describe(self) -> str:
        pairs = f"{self.rows} aligned pairs" if self.aligned else f"{self.rows} × {self.columns} boxes"
        return f"{pairs}, {self.mode}, clockwise={self.clockwise}, {self._dtype_name}"

    def smaller(self) -> Iterator[Self]:
        return self._fewer("rows", "columns")


@dataclass(frozen=True, kw_only=True)
class Suppression(Case):
    boxes: int = 9
    labels: int = 0
    clockwise: bool = True

    def call(self) -> Call:
        random = torch.Generator().manual_seed(2)
        scores = torch.randint(50, (self.boxes,), generator=random).to(self.dtype) / 64  # some are equal
        labels = torch.randint(self.labels, (self.boxes,), generator=random) if self.labels else None
        return Call("nms_rotated", (_boxes(self.boxes, self, 0), scores, 0.2, labels, self.clockwise))

    def describe(self) -> str:
        return f"{self.boxes} boxes, {self.labels} labels, clockwise={self.clockwise}, {self._dtype_name}"

    def smaller(self) -> Iterator[Self]:
        return self._fewer("boxes")


def _attention_around(base: Attention) -> list[Attention]:
    """Cases that all run the same compiled kernels as `base`."""
    odd = tuple((5 + 2 * level, 7 if level % 2 else 3) for level in range(len(base.levels)))
    many = replace(base, images=2, queries=67, heads=3, levels=odd, placement="borders")
    return [
        replace(base, images=1, queries=1, heads=1),
        replace(base, topic="borders", queries=9, placement="borders"),
        replace(base, topic="borders", placement="not finite"),
        replace(base, topic="borders", placement="huge"),
        replace(base, topic="empty inputs", queries=0),
        replace(base, topic="empty inputs", images=0),
        replace(many, topic="odd sizes"),
        replace(many, topic="thread order", queries=35, order=7),
    ]


def _roi_align_around(base: RoIAlign) -> list[RoIAlign]:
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


def _attention_cases() -> list[Case]:
    wide = Attention(queries=9, placement="borders")
    return [
        *_attention_around(Attention(quick=True)),
        replace(wide, topic="odd sizes", channels=5, levels=((4, 2), (1, 1), (2, 8)), points=(3, 1, 2)),
        replace(wide, topic="odd sizes", channels=268, queries=2, misaligned=True),
        replace(wide, topic="other dtypes", dtype=torch.float16, form="fused boxes", quick=True),
        replace(wide, topic="other dtypes", dtype=torch.bfloat16, architecture=75),
        replace(wide, topic="other dtypes", dtype=torch.float64, form="fused points", channels=6),
        replace(wide, topic="other forms", form="discrete"),
        replace(wide, topic="other forms", deterministic=True),
    ]


def _roi_align_cases() -> list[Case]:
    wide = RoIAlign(boxes=7, placement="borders")
    pyramid = (16, 20), (8, 10), (4, 5)
    return [
        *_roi_align_around(RoIAlign(quick=True)),
        replace(wide, topic="odd sizes", channels=5, channels_last=False, architecture=75),
        replace(wide, topic="odd sizes", channels=140, boxes=2, misaligned=True),
        replace(wide, topic="other dtypes", dtype=torch.float16, levels=pyramid, quick=True),
        replace(wide, topic="other dtypes", dtype=torch.bfloat16, levels=((24, 30),), channels_last=False),
        replace(wide, topic="other dtypes", dtype=torch.float64, channels=6),
        replace(wide, topic="other forms", deterministic=True),
    ]


# By family of operators, simplest first.
CASES: dict[str, list[Case]] = {
    "attention": _attention_cases(),
    "roi_align": _roi_align_cases(),
    "iou": [
        Overlap(quick=True),
        Overlap(aligned=True, rows=40, quick=True),
        Overlap(topic="borders", rows=15, columns=9, placement="borders", quick=True),
        Overlap(topic="borders", rows=15, aligned=True, placement="borders", mode="iof", quick=True),
        Overlap(topic="empty inputs", rows=0, quick=True),
        Overlap(topic="odd sizes", rows=67, columns=131, mode="iof", clockwise=False, quick=True),
        Overlap(topic="thread order", rows=67, columns=35, order=7, quick=True),
        Overlap(topic="other dtypes", dtype=torch.float16),
        Overlap(topic="other dtypes", dtype=torch.float64, aligned=True, rows=40),
    ],
    "nms": [
        Suppression(quick=True),
        Suppression(topic="borders", boxes=30, placement="borders", quick=True),
        Suppression(topic="empty inputs", boxes=0, quick=True),
        Suppression(topic="odd sizes", boxes=301, labels=3, clockwise=False, quick=True),
        Suppression(topic="thread order", boxes=131, order=7, quick=True),
        Suppression(topic="other dtypes", boxes=70, dtype=torch.float16),
    ],
}


def like(call: Call) -> list[Case]:
    """Small cases with the dtype, channels, levels and points of this call, on which kernels specialise."""
    first = call.args[0]
    if call.function.startswith("ms_deform_attn"):
        count, form = len(call.args[1]), call.kwargs.get("method", "plain").replace("bilinear", "plain")
        if call.function.endswith("fused"):
            form = "fused points" if call.args[2].shape[3] == 2 else "fused boxes"
        points = tuple(call.kwargs.get("points_per_level") or [call.args[-2].shape[4]] * count)
        levels = tuple((2, 4) if level % 2 else (4, 8) for level in range(count))
        base = Attention(dtype=first.dtype, channels=first.shape[3], levels=levels, points=points, form=form)
        return [*_attention_around(base)]
    if call.function.endswith("roi_align_rotated"):
        maps = first if isinstance(first, (list, tuple)) else [first]
        levels = tuple((max(1, 16 >> level), max(1, 20 >> level)) for level in range(len(maps)))
        dtype, channels, channels_last = maps[0].dtype, maps[0].shape[1], maps[0].stride(1) == 1
        return [
            *_roi_align_around(
                RoIAlign(dtype=dtype, channels=channels, levels=levels, channels_last=channels_last)
            )
        ]
    cases = CASES["nms" if call.function == "nms_rotated" else "iou"]
    return [replace(case, dtype=first.dtype) for case in cases if case.quick]
