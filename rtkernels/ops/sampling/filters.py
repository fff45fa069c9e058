"""How a position becomes pixels and weights. cuda_src/common/filter.cuh is the CUDA side of this file."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from math import perm
from typing import Any


@dataclass(frozen=True, eq=False)
class Filter:
    """A separable filter over `taps` pixels per axis: an even number, or 1 for the discrete read.

    Without a `profile` it is the tent. `profile(step, distance, *parameters)` gives the traced weight of
    the pixel `step` past the one below the sample, then its derivatives by the distance and by each
    parameter; `cuda_profile` is the body of filter.cuh's `profile`.
    The latter also identifies the former in the disk cache, so the two must describe one function.
    `reference(fraction, *parameters)` gives an axis's weights in plain PyTorch.
    The border "skirt" is RoIAlign's: it clamps within one pixel of the map, and is zero beyond.
    """

    taps: int = 2
    border_x: str = "zeros"
    border_y: str = "zeros"
    cuda_profile: str = ""
    profile: Callable[..., tuple[Any, ...]] | None = field(default=None, repr=False, compare=False)
    reference: Any = field(default=None, repr=False, compare=False)
    normalized: bool = False  # an axis's weights are divided by their sum
    # The rest serve `sample` alone.
    border_z: str = ""  # empty if there is none
    parameters: int = 0
    # In place of a profile: each tap's weight in powers of the fraction, lowest first.
    polynomials: tuple[tuple[float, ...], ...] = ()

    @property
    def is_tent(self) -> bool:
        return self.taps == 2 and self.profile is None

    def expect_parameters(self, count: int) -> None:
        if count != self.parameters:
            raise ValueError(
                f"this call has {count} parameters; expected {self.parameters}, one for each further "
                "argument of the Sampler's weight. Only Sampler.sample, .splat and .correlate take them."
            )

    def derivative(self, order: int) -> list[float]:
        """The `polynomials` of that derivative by the position, flat."""
        return [
            terms[power] * perm(power, order) if power < self.taps else 0.0
            for terms in self.polynomials
            for power in range(order, order + self.taps)
        ]

    def reach(self, border: str) -> float:
        """How far past the outer pixel centres a sample can still be non-zero."""
        return self.taps // 2 if border in ("zeros", "skirt") else float("inf")

    def macros(self) -> dict[str, object]:
        macros: dict[str, object] = {
            "FILTER_TAPS": self.taps,
            "BORDER_X": f"Border::{self.border_x}",
            "BORDER_Y": f"Border::{self.border_y}",
        }
        if self.normalized:
            macros["FILTER_NORMALIZED"] = 1
        return macros | {"FILTER_PROFILE": self.cuda_profile} if self.cuda_profile else macros


BILINEAR = Filter()
DISCRETE = Filter(1, "clamp", "clamp")
ROI_BILINEAR = Filter(2, "skirt", "skirt")
NEAREST = Filter(1, polynomials=((1,),))
LINEAR = Filter(2, polynomials=((1, -1), (0, 1)))
CUBIC = Filter(  # Keys' convolution, with a = -3/4
    4, polynomials=((0, -0.75, 1.5, -0.75), (1, 0, -2.25, 1.25), (0, 0.75, 1.5, -1.25), (0, 0, -0.75, 0.75))
)
