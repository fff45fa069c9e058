"""How a position becomes pixels and weights. cuda_src/filter.cuh is the CUDA side of this file."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True, eq=False)
class Filter:
    """A separable filter over `taps` pixels per axis: an even number, or 1 for the discrete read.

    Without a `profile` it is the tent. `profile(step, distance)` gives the traced weight and derivative
    of the pixel `step` past the one below the sample; `cuda_profile` is the body of filter.cuh's `profile`.
    The latter also identifies the former in the disk cache, so the two must describe one function.
    `reference(maps, x, y)` reads the same way in plain PyTorch.
    The border "skirt" is RoIAlign's: it clamps within one pixel of the map, and is zero beyond.
    """

    taps: int = 2
    border_x: str = "zeros"
    border_y: str = "zeros"
    cuda_profile: str = ""
    profile: Callable[[int, Any], tuple[Any, Any]] | None = field(default=None, repr=False, compare=False)
    reference: Any = field(default=None, repr=False, compare=False)

    def reach(self, border: str) -> float:
        """How far past the outer pixel centres a sample can still be non-zero."""
        return self.taps // 2 if border in ("zeros", "skirt") else float("inf")

    def macros(self) -> dict[str, object]:
        macros: dict[str, object] = {
            "FILTER_TAPS": self.taps,
            "BORDER_X": f"Border::{self.border_x}",
            "BORDER_Y": f"Border::{self.border_y}",
        }
        return macros | {"FILTER_PROFILE": self.cuda_profile} if self.cuda_profile else macros


BILINEAR = Filter()
DISCRETE = Filter(1, "clamp", "clamp")
ROI_BILINEAR = Filter(2, "skirt", "skirt")
