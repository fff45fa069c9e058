"""Telling the user about an operator of mmcv that we lack: when its layer is built, and when it runs."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable, Iterable
from types import ModuleType
from typing import Any, NoReturn

from rtkernels.ext._missing import stand_in

_NEXT_STEP = (
    "Choose a layer or setting that does without it, or replace mmcv-lite with a compiled mmcv, which "
    "install() leaves alone unless force=True. rtkernels' docs/moving-from-mmcv.md lists every operator."
)
# By module of `mmcv.ops`. Their subclasses warn too.
_LAYERS = {
    "bezier_align": ["BezierAlign"],
    "border_align": ["BorderAlign"],
    "correlation": ["Correlation"],
    "fused_bias_leakyrelu": ["FusedBiasLeakyReLU"],
    "group_points": ["QueryAndGroup"],
    "points_sampler": ["PointsSampler"],
    "prroi_pool": ["PrRoIPool"],
    "psa_mask": ["PSAMask"],
    "roiaware_pool3d": ["RoIAwarePool3d"],
    "roipoint_pool3d": ["RoIPointPool3d"],
    "scatter_points": ["DynamicScatter"],
    "sparse_conv": ["SparseConvolution"],
    "sparse_pool": ["SparseMaxPool"],
    "tin_shift": ["TINShift"],
    "voxelize": ["Voxelization"],
}


def missing_function(name: str, available: Iterable[str]) -> Callable[..., NoReturn]:
    operators = {each.split("_forward")[0].split("_backward")[0] for each in available} | {"masked_conv2d"}
    return stand_in("mmcv._ext", name, sorted(operators), f"{_NEXT_STEP} ")


def _warning_first(name: str, initialise: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(initialise)
    def warn_and_initialise(*args: Any, **kwargs: Any) -> None:
        warnings.warn(f"mmcv's {name} needs an operator that rtkernels lacks. {_NEXT_STEP}", stacklevel=2)
        initialise(*args, **kwargs)

    vars(warn_and_initialise)["warns"] = True
    return warn_and_initialise


def warn_when_built(module: ModuleType) -> None:
    for name in _LAYERS.get(module.__name__.removeprefix("mmcv.ops."), ()):
        layer = getattr(module, name, None)  # Older releases have fewer.
        if layer and not hasattr(layer.__init__, "warns"):
            layer.__init__ = _warning_first(name, layer.__init__)
