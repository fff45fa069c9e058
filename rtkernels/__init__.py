"""The sampling operators of modern detectors, for CPU and CUDA, with no build step.

Importing this compiles nothing, and loads neither torch, NumPy, Numba nor CuPy.
"""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from rtkernels import _old_names  # noqa: F401  (from here on, old pickles find their classes)

if TYPE_CHECKING:
    from rtkernels._api import *  # noqa: F403
    from rtkernels.torch.modules import *  # type: ignore[no-redef]  # noqa: F403

__version__ = "0.3.0"
# ruff: noqa: F405
__all__ = [
    "DeformConv2d",
    "MultiLevelRoIAlignRotated",
    "MultiScaleDeformableAttention",
    "RoIAlignRotated",
    "backend",
    "box_iou_quadri",
    "box_iou_rotated",
    "correlate",
    "deform_conv2d",
    "ms_deform_attn",
    "ms_deform_attn_fused",
    "multi_level_roi_align_rotated",
    "nms_quadri",
    "nms_rotated",
    "roi_align_rotated",
    "sample",
    "splat",
]

# Reached as the public functions are, so that their records can check them.
_PRIVATE_OPERATORS = ("_convex_giou", "_convex_iou", "_min_area_polygons", "_points_in_polygons")
_SUBPACKAGES = ("compat", "cpp_extension", "ext", "jax", "lab", "onnx")


def __getattr__(name: str) -> Any:
    if name in _SUBPACKAGES:
        return importlib.import_module(f"rtkernels.{name}")
    if name in __all__ or name in _PRIVATE_OPERATORS:
        home = "rtkernels._api" if name.islower() else "rtkernels.torch.modules"
        globals()[name] = getattr(importlib.import_module(home), name)
        return globals()[name]
    raise AttributeError(f"module 'rtkernels' has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*__all__, *_SUBPACKAGES, "__version__"})
