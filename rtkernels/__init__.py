"""The sampling operators of modern detectors, for CPU and CUDA, with no build step.

Importing this compiles nothing, and loads neither torch, Numba nor CuPy.
"""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from rtkernels._api import (
    backend,
    box_iou_rotated,
    ms_deform_attn,
    ms_deform_attn_fused,
    multi_level_roi_align_rotated,
    nms_rotated,
    roi_align_rotated,
)

if TYPE_CHECKING:
    from rtkernels.torch.modules import (
        MultiLevelRoIAlignRotated,
        MultiScaleDeformableAttention,
        RoIAlignRotated,
    )

__version__ = "0.1.0"
__all__ = [
    "MultiLevelRoIAlignRotated",
    "MultiScaleDeformableAttention",
    "RoIAlignRotated",
    "backend",
    "box_iou_rotated",
    "ms_deform_attn",
    "ms_deform_attn_fused",
    "multi_level_roi_align_rotated",
    "nms_rotated",
    "roi_align_rotated",
]

_SUBPACKAGES = ("compat", "ext", "jax", "lab", "onnx")


def __getattr__(name: str) -> Any:
    if name in _SUBPACKAGES:
        return importlib.import_module(f"rtkernels.{name}")
    if name in __all__:  # the torch modules
        globals()[name] = getattr(importlib.import_module("rtkernels.torch.modules"), name)
        return globals()[name]
    raise AttributeError(f"module 'rtkernels' has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*__all__, *_SUBPACKAGES, "__version__"})
