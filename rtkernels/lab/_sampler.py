"""Both sampling operators, with an interpolation filter that is given as one formula."""

from __future__ import annotations

import numbers
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

import rtkernels
from rtkernels.lab._display import require
from rtkernels.lab._profile import Profile
from rtkernels.lab._scope import Scope
from rtkernels.ops.sampling.filters import Filter
from rtkernels.testing.operators import records

_MOST_RADIUS = 8
_BORDERS = ("zeros", "clamp", "wrap")


def _expression(weight: Callable[[Any], Any], distance: Any) -> Any:
    sympy = require("sympy")
    if not callable(weight):
        raise TypeError(f"weight is {weight!r}; expected a function, such as `lambda d: 1 - d`")
    try:
        # Strict, so that text is refused rather than evaluated.
        expression = sympy.sympify(weight(distance), strict=True)
    except (TypeError, sympy.SympifyError) as error:
        raise TypeError(
            f"weight must turn a SymPy symbol into an expression ({error}). Use SymPy's functions, "
            "and Piecewise or Max in place of `if`."
        ) from error
    if not isinstance(expression, sympy.Expr):
        raise TypeError(f"weight gave {expression!r}; expected a SymPy expression")
    unknown = expression.free_symbols - {distance} | expression.atoms(sympy.core.function.AppliedUndef)
    if unknown:
        raise ValueError(f"weight depends on {sorted(map(str, unknown))}; expected the distance alone")
    return expression


class Sampler(Scope):
    """Deformable attention and rotated RoIAlign with your own separable filter, gradients included.

    Call its methods as you would the operators, or put a model in `with sampler:`.

    Args:
        weight: maps a SymPy symbol, a pixel's distance from the sample along one axis (≥ 0, in pixels),
            to an expression. Weights are not normalised.
        radius: the weight is zero from here on.
        border: what lies outside the map: "zeros", "clamp" or "wrap"; or a pair of them, for x and y.
        name: what tables call it.
    """

    _kind = "Sampler"

    def __init__(
        self,
        weight: Callable[[Any], Any],
        radius: float,
        border: str | tuple[str, str] = "zeros",
        *,
        name: str | None = None,
    ) -> None:
        if not isinstance(radius, numbers.Real) or not 0 < float(radius) <= _MOST_RADIUS:
            raise ValueError(
                f"radius is {radius!r}; expected a number above 0, and the limit is {_MOST_RADIUS}"
            )
        borders = tuple(border) if isinstance(border, (list, tuple)) else (border, border)
        if len(borders) != 2 or not all(side in _BORDERS for side in borders):
            raise ValueError(
                f"border is {border!r}; expected one of {_BORDERS}, or a pair of them for x and y"
            )
        self._distance: Any = require("sympy").Symbol("d", nonnegative=True)
        self._expression: Any = _expression(weight, self._distance)
        self._radius: float = float(radius)
        self._borders: tuple[Any, ...] = borders
        profile = Profile(self._expression, self._distance, self._radius)
        self._profile: Profile = profile
        filter = Filter(
            len(profile.steps), borders[0], borders[1], profile.cuda(), profile.traced, self._read
        )
        own_name = getattr(weight, "__name__", "<lambda>").replace("<lambda>", "sampler")
        filtered = [record for record in records().values() if record.kernels.takes_filter]
        formula = require("sympy").Lambda(self._distance, self._expression)
        arguments = {"weight": formula, "radius": self._radius, "border": borders}
        super().__init__(name or own_name, filtered, {}, filter, arguments=arguments)

    def ms_deform_attn(
        self,
        value: Any,
        spatial_shapes: Any,
        sampling_locations: Any,
        attention_weights: Any,
        *,
        points_per_level: Sequence[int] | None = None,
    ) -> Any:
        """`rtkernels.ms_deform_attn` with this filter."""
        with self._block():
            return rtkernels.ms_deform_attn(
                value,
                spatial_shapes,
                sampling_locations,
                attention_weights,
                points_per_level=points_per_level,
            )

    def roi_align_rotated(
        self,
        input: Any,
        rois: Any,
        output_size: int | Sequence[int],
        spatial_scale: float = 1.0,
        sampling_ratio: int = 0,
        aligned: bool = True,
        clockwise: bool = False,
        *,
        box_grad: bool = False,
    ) -> Any:
        """`rtkernels.roi_align_rotated` with this filter, and this border in place of that operator's."""
        settings = output_size, spatial_scale, sampling_ratio, aligned, clockwise
        with self._block():
            return rtkernels.roi_align_rotated(input, rois, *settings, box_grad=box_grad)

    def _taps(self, position: Tensor, size: int, border: str) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
        """Each pixel along one axis: its index, whether it counts, and its weight."""
        finite = position.isfinite() & (size > 0)
        position = torch.where(finite, position, 0)
        below = position.detach().floor()
        fraction = position - below
        for step in self._profile.steps:
            index = below.remainder(max(size, 1)) if border == "wrap" else below.clamp(-99, size + 99)
            index = (index.long() + step) % max(size, 1) if border == "wrap" else index.long() + step
            inside = finite & (index >= 0) & (index < size) if border == "zeros" else finite
            distance = step - fraction if step > 0 else fraction - step
            yield index.clamp(0, size - 1), inside, self._profile.in_torch(step, distance)

    def _read(self, maps: Tensor, x: Tensor, y: Tensor) -> Tensor:
        """The filter in plain PyTorch, for `backend("reference")`."""
        from rtkernels.torch.reference.pixels import read_pixels

        columns = list(self._taps(x, maps.shape[2], self._borders[0]))
        terms = (
            read_pixels(maps, row, column, down & across) * (row_weight * weight)[..., None]
            for row, down, row_weight in self._taps(y, maps.shape[1], self._borders[1])
            for column, across, weight in columns
        )
        return sum(terms, next(terms))

    def __reduce__(self) -> tuple[Any, ...]:
        weight = require("sympy").Lambda(self._distance, self._expression)
        return Sampler, (weight, self._radius, self._borders), {"name": self.name}

    def __repr__(self) -> str:
        border = " and ".join(dict.fromkeys(self._borders))
        return f"<Sampler {self.name}: {self._expression} for d < {self._radius:g}, border {border}>"
