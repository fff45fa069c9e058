"""Checks a gradient with no reference, against finite differences of the function itself.

The step is large enough for float32, so it may straddle a kink, as of a ReLU or a bilinear read. A gradient
is therefore wrong only if it lies outside all the slopes that are seen on both sides, at several steps.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

_SAMPLED = 8  # elements of an input, besides the one that a search points to
_SHORTER = 8  # the second step is this many times shorter
_FURTHER_SHARES = (2.3, 0.61, 0.29, 0.17, 0.11, 0.093, 0.071)  # of the step, each rounded differently
_ROUNDINGS = 4  # of each output, in units of its last place


class Mismatch(NamedTuple):
    position: tuple[int, ...]
    found: float
    expected: float


class Differences:
    """The slopes of the sum of `weights * outputs(x)`. `outputs` gives flat float64, as `weights` is.

    `epsilon` is that of the least precise dtype on the way.
    """

    def __init__(
        self, outputs: Callable[[Tensor], Tensor], x: Tensor, weights: Tensor, epsilon: float
    ) -> None:
        self._outputs, self._x, self._weights, self._epsilon = outputs, x, weights, epsilon
        self._here = outputs(x)
        self._flat = x.flatten().double()
        sizes = self._flat.abs().nan_to_num(0, 0, 0)
        # Large coordinates do not mean large features, so a step grows only once it would be rounded away.
        usual = min(1.0, sizes.median().item() or sizes.mean().item() or 1.0) * epsilon ** (1 / 3)
        self._steps = (sizes * 4 * _SHORTER * torch.finfo(x.dtype).eps).clamp(min=usual)

    def _change(self, steps: Tensor) -> tuple[Tensor, Tensor]:
        """The steps as x's dtype lets them be taken, and the change in each weighted output."""
        moved = (self._flat + steps).to(self._x.dtype)
        there = self._outputs(torch.empty_like(self._x).copy_(moved.view(self._x.shape)))
        same = (there == self._here) | (there.isnan() & self._here.isnan())
        return (moved - self._flat).nan_to_num(0), ((there - self._here) * self._weights).masked_fill(same, 0)

    def _slope(self, at: int, share: float) -> tuple[float, Tensor]:
        """Along one element, over a share of its step. Also the change in each weighted output."""
        steps = torch.zeros_like(self._flat)
        steps[at] = share * self._steps[at]
        taken, change = self._change(steps)
        return (change.sum() / taken[at]).item(), change

    def _other_slope(self, at: int, claimed: float, slack: float) -> float | None:
        """The slope that is seen, if the claimed one cannot be right."""
        (right, change), (left, _) = self._slope(at, 1), self._slope(at, -1)
        terms = (self._here * self._weights).abs().nan_to_num(0, 0, 0)
        rounded = torch.maximum(terms[change != 0].norm(), terms.max())
        slack += _ROUNDINGS * self._epsilon * (rounded / self._steps[at]).item()
        slopes, seen = [right, left], (right + left) / 2

        def fits() -> bool:
            at_the_domains_edge = not all(map(math.isfinite, slopes))
            return at_the_domains_edge or min(slopes) - slack <= claimed <= max(slopes) + slack

        if fits():
            return None
        for side, far in ((1, right), (-1, left)):
            near = self._slope(at, side / _SHORTER)[0]
            slopes += [near, 2 * near - far]  # the second is beyond where they tend as the step shrinks
            slopes += [self._slope(at, side * share)[0] for share in _FURTHER_SHARES]
        if fits():
            return None
        # Beside a pole or a tie, only a far shorter step shows the slope.
        tiny = [self._slope(at, side / _SHORTER**power)[0] for power in range(2, 7) for side in (1, -1)]
        return None if any(abs(x) > 0 and abs(x - claimed) < abs(seen - claimed) / 16 for x in tiny) else seen

    def _disagreement(self, gradient: Tensor, chosen: Tensor, signs: Tensor) -> float:
        steps = torch.zeros_like(self._flat)
        steps[chosen] = (signs * self._steps)[chosen] / _SHORTER
        (up, rise), (down, fall) = self._change(steps), self._change(-steps)
        return abs((rise.nansum() - fall.nansum() - (gradient * (up - down)).nansum()).item())

    def _suspect(self, gradient: Tensor, random: torch.Generator) -> int:
        """Moves many elements at once, and follows the half that agrees less, to find one among thousands."""
        signs = torch.randint(2, gradient.shape, generator=random) * 2 - 1
        chosen = torch.arange(len(gradient))
        while len(chosen) > 1:
            chosen = max(chosen.chunk(2), key=lambda half: self._disagreement(gradient, half, signs))
        return int(chosen)

    def _places(self, gradient: Tensor) -> Sequence[int]:
        if (count := len(gradient)) <= 2 * _SAMPLED:
            return range(count)
        random = torch.Generator().manual_seed(0)
        sampled = torch.randint(count, (_SAMPLED - 2,), generator=random).tolist()
        not_finite = (~gradient.isfinite()).nonzero()[:1, 0].tolist()
        return [0, count - 1, *sampled, *not_finite, self._suspect(gradient, random)]

    def mismatch(self, gradient: Tensor, tolerance: float | None = None) -> Mismatch | None:
        """The first wrong element found. `tolerance` is a share of the largest gradient."""
        flat = gradient.flatten().double()
        slack = (tolerance or 4 * self._epsilon**0.5) * flat.abs().nan_to_num(0, 0, 0).max().item()
        for at in self._places(flat):
            if (seen := self._other_slope(at, flat[at].item(), slack)) is not None:
                position = tuple(int(i) for i in torch.unravel_index(torch.tensor(at), gradient.shape))
                return Mismatch(position, flat[at].item(), seen)
        return None
