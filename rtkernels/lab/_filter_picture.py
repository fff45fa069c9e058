"""A picture of an interpolation filter, measured by sampling single pixels with it."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

import rtkernels
from rtkernels.lab._display import figure
from rtkernels.lab._sampler import Sampler
from rtkernels.ops.checks import expect_choice

_RADII = {"nearest": 0.5, "linear": 1.0, "cubic": 2.0}
_STEPS_PER_PIXEL = 100
_WIDEST_LABELLED = 8  # pixels; in a wider footprint the numbers would not fit


def _weights(sample: Callable[..., Tensor], positions: Tensor, reach: int, groups: int) -> Tensor:
    """[positions, groups, pixels]: the weights of pixels -reach to reach, on a map with no edge near."""
    pixels = torch.eye(4 * reach + 3, dtype=torch.float64)[:, reach + 1 : 3 * reach + 2]
    with rtkernels.backend("reference"):
        value = pixels[None, :, None].expand(1, -1, groups, -1)
        return sample(value, (positions + 2 * reach + 1).view(1, -1, 1, 1, 1))[0]


def _draw_profile(axes: Any, distances: Tensor, curves: Tensor) -> None:
    groups = curves.shape[1]
    axes.axhline(0, color="darkgrey", linewidth=0.8)
    axes.plot(distances, curves, label=[f"group {g}" for g in range(groups)] if groups > 1 else None)
    if 1 < groups <= 10:
        axes.legend(frameon=False)
    axes.set(xlabel="distance from the sample, in pixels", ylabel="weight")
    axes.spines[["top", "right"]].set_visible(False)


def _draw_footprint(axes: Any, weights: Tensor, at: Sequence[float]) -> None:
    side, largest = len(weights), weights.abs().max().item() or 1
    steps = range(1 - side // 2, side // 2 + 1)
    low, high = steps[0] - 0.5, steps[-1] + 0.5
    shown = axes.imshow(weights.numpy(), "RdBu_r", vmin=-largest, vmax=largest, extent=(low, high, high, low))
    axes.figure.colorbar(shown)
    for y, row in zip(steps, weights.tolist(), strict=True) if side <= _WIDEST_LABELLED else ():
        for x, weight in zip(steps, row, strict=True):
            colour = "white" if abs(weight) > 0.6 * largest else "black"
            label = f"{weight:.2f}" if abs(weight) >= 0.005 else ""
            axes.text(x, y, label, color=colour, ha="center", va="center", fontsize="small")
    axes.plot(*at, "o", color="gold", markeredgecolor="black")
    ticks = steps[:: 1 + side // 12]
    axes.set(xticks=ticks, yticks=ticks)


def show_filter(
    filter: Sampler | str, parameters: Sequence[Any] = (), at: tuple[float, float] = (0.3, 0.4)
) -> Any:
    """A Matplotlib figure of a filter's profile, and of its footprint: the weights of one sample's pixels.

    Args:
        filter: a `Sampler`, or one of `sample`'s methods by name.
        parameters: the sampler's. Where groups differ, each has a profile, and the footprint is the first's.
        at: where the sample lies, as x and y from 0 up to 1.
    """
    if len(at) != 2 or not all(0 <= fraction < 1 for fraction in at):
        raise ValueError(f"at is {at!r}; expected x and y, each from 0 up to 1")
    given = [torch.as_tensor(x, dtype=torch.float64).detach().cpu() for x in parameters]
    if isinstance(filter, Sampler):
        name, radius, sample = filter.name, filter._radius, partial(filter.sample, parameters=given)
    elif given:
        raise ValueError(f"parameters are a Sampler's, and filter is {filter!r}")
    else:
        name = expect_choice("filter", filter, _RADII)
        radius, sample = _RADII[name], partial(rtkernels.sample, method=name)
    reach, groups = math.ceil(radius), max([1, *(x.numel() for x in given)])
    edge = reach + 0.5
    distances = torch.linspace(-edge, edge, int(2 * edge * _STEPS_PER_PIXEL) + 1, dtype=torch.float64)
    curves = _weights(sample, -distances, reach, groups)[..., reach]
    across, down = _weights(sample, torch.tensor(at, dtype=torch.float64), reach, groups)[:, 0, 1:]

    picture = figure(9.5, 3.9)
    profile, footprint = picture.subplots(1, 2, width_ratios=(1.15, 1))
    _draw_profile(profile, distances, curves)
    _draw_footprint(footprint, down[:, None] * across, at)
    profile.set_title(f"{name}: profile", fontsize="medium", parse_math=False)
    whose = "group 0's footprint" if groups > 1 else "footprint"
    total = (across.sum() * down.sum()).item()
    footprint.set_title(f"{whose} at ({at[0]:g}, {at[1]:g}); its sum is {total:.3f}", fontsize="medium")
    return picture
