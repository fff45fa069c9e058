"""What the lab knows of each built-in operator. Public functions that share kernels are one family."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import rtkernels
from rtkernels._measure.verify_cases import CASES, Attention, Case, Overlap, RoIAlign, Suppression


@dataclass(frozen=True, eq=False)
class Family:
    name: str
    functions: tuple[str, ...]
    package: str  # in rtkernels.ops
    passes: dict[str, str]  # the key in a route's variant -> the function in the package's cpu.py and cuda.py
    files: str  # its kernels in cuda_src
    launch_prefixes: tuple[str, ...]
    workload: str  # what `bench` times by default
    typical: tuple[Case, ...]  # small, but compiled as the usual workload is

    @property
    def cases(self) -> list[Case]:
        return CASES[self.name]


FAMILIES = (
    Family(
        "attention",
        ("ms_deform_attn", "ms_deform_attn_fused"),
        "attention",
        {f"attention_{name}": name for name in ("forward", "backward")},
        "attention_*.cu",
        ("attention_",),
        "decoder",
        (Attention(levels=((2, 2),) * 4, points=(4,) * 4),),
    ),
    Family(
        "roi_align",
        ("roi_align_rotated", "multi_level_roi_align_rotated"),
        "roi_align",
        {f"roi_align_{name}": name for name in ("forward", "backward", "box_backward")},
        "roi_*.cu",
        ("roi_",),
        "roi",
        (RoIAlign(channels=256),),
    ),
    Family(
        "iou",
        ("box_iou_rotated",),
        "boxes",
        {name: name for name in ("box_iou", "box_iou_backward")},
        "box_iou_*.cu",
        ("box_",),
        "iou",
        (Overlap(), Overlap(aligned=True)),
    ),
    Family(
        "nms",
        ("nms_rotated",),
        "boxes",
        {"nms": "nms"},
        "nms_*.cu",
        ("box_", "nms_"),
        "nms",
        (Suppression(),),
    ),
)
FAMILY_OF = {function: family for family in FAMILIES for function in family.functions}


def built_in_name(function: Any) -> str | None:
    """The name of a public operator, given as itself or by name."""
    return next((name for name in FAMILY_OF if function in (name, getattr(rtkernels, name))), None)
