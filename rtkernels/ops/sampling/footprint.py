"""Traced: the pixels and weights that a vector of positions reads, with no branch."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import reduce
from operator import add
from typing import Any, NamedTuple

from rtkernels.ops.sampling.filters import Filter
from rtkernels.runtime.cpu.simd import Value, clamp, floor, fma, is_finite, maximum, minimum, select

# weigh(step, fraction): the weight of the pixel `step` past the one below the position, then the weight's
# derivatives by the position and by each parameter.
Weigh = Callable[[int, Value], Sequence[Any]]


class AxisTap(NamedTuple):
    pixel: Value
    inside: Value
    weight: Any
    slope: Any  # of the weight, by the position
    by_parameter: Sequence[Any] = ()


def weigh_by_profile(filter: Filter, parameters: Sequence[Value] = ()) -> Weigh:
    def weigh(step: int, fraction: Value) -> Sequence[Any]:
        if filter.profile is None:
            return (1.0, 0.0) if filter.taps == 1 else (fraction, 1.0) if step else (1.0 - fraction, -1.0)
        distance = float(step) - fraction if step > 0 else fraction - float(step)
        weight, slope, *by_parameter = filter.profile(step, distance, *parameters)
        return weight, -slope if step > 0 else slope, *by_parameter

    return weigh


def _normalized(taps: list[Sequence[Any]]) -> list[Sequence[Any]]:
    """Each tap's weight and derivatives, once divided by the weights' sum. A sum of zero gives zeros."""
    total, *changes = (reduce(add, terms) for terms in zip(*taps, strict=True))
    share = select(total == 0.0, 0.0, 1.0 / total)
    return [
        [own * share, *[(d - own * share * change) * share for d, change in zip(rest, changes, strict=True)]]
        for own, *rest in taps
    ]


def axis_taps(filter: Filter, border: str, position: Value, size: Value, weigh: Weigh) -> list[AxisTap]:
    period = size * 2 if border == "reflect" else size
    extent, radius = period.to(position.dtype), filter.taps // 2
    counts, repeats = is_finite(position) & (size > 0), border in ("wrap", "reflect")
    if filter.taps == 1 and border == "clamp":
        return [AxisTap(clamp(position, 0.0, extent - 1).to("int32"), counts, *weigh(0, position))]
    if border == "skirt":
        counts = (position >= -1.0) & (position <= extent) & (size > 0)
    elif repeats:
        position = position - floor(position / extent) * extent
    unclamped = position
    # Far enough out to miss the map or reach only its edge. It also makes NaN and huge values safe.
    position = clamp(position, -radius - 1.0, extent + float(radius))
    whole = floor(position)
    fraction, nearest_below = position - whole, whole.to("int32")
    if border == "clamp":  # however far out, since a filter's weights need not add up to a constant
        fraction = maximum(unclamped - floor(unclamped), 0.0)
    steps, taps = range(radius + 1 - filter.taps, radius + 1), []
    weights = [weigh(step, fraction) for step in steps]
    for step, terms in zip(steps, _normalized(weights) if filter.normalized else weights, strict=True):
        index = nearest_below + step
        if repeats:
            index = index - floor((index.to(position.dtype) + 0.5) / extent).to("int32") * period
        if border == "reflect":
            index = minimum(index, period - 1 - index)
        inside = index.below(size) if border == "zeros" else counts
        if border != "zeros":
            index = minimum(maximum(index, 0), size - 1)
        taps.append(AxisTap(index, inside, terms[0], terms[1], terms[2:]))
    return taps


def _weighted(terms: Sequence[Value], factors: Sequence[Any]) -> Value:
    total = terms[0] * factors[0]
    for term, factor in zip(terms[1:], factors[1:], strict=True):
        total = fma(term, factor, total)
    return total


class Stencil:
    """The product of any number of axes' taps, x first. Taps are numbered as pixels are, row by row."""

    def __init__(self, axes: Sequence[list[AxisTap]], sizes: Sequence[Value]) -> None:
        self.axes, self.sizes = list(axes), sizes

    def keep_rows(self, first: Any, count: Any, lanes: Value) -> None:
        """Drops other rows (along the last axis) and lanes, and numbers the rows from `first`."""
        self.axes[-1] = [
            row._replace(
                pixel=row.pixel - first, inside=row.inside & lanes & (row.pixel - first).below(count)
            )
            for row in self.axes[-1]
        ]

    def _insides(self) -> list[Value]:
        found = [tap.inside for tap in self.axes[-1]]
        for taps in self.axes[-2::-1]:
            found = [outer & tap.inside for outer in found for tap in taps]
        return found

    def pixels(self, start: Any = 0) -> list[Value]:
        """Each tap's pixel index, or -1 outside."""
        rows = [tap.pixel for tap in self.axes[-1]] if len(self.axes) > 1 else [0]
        for taps, size in zip(self.axes[-2:0:-1], self.sizes[-2:0:-1], strict=True):
            rows = [outer * size + tap.pixel for outer in rows for tap in taps]
        found = [row * self.sizes[0] + start + column.pixel for row in rows for column in self.axes[0]]
        return [select(inside, pixel, -1) for inside, pixel in zip(self._insides(), found, strict=True)]

    def weights(self, scale: Value) -> list[Value]:
        found = [scale]
        for taps in self.axes[::-1]:
            found = [outer * tap.weight for outer in found for tap in taps]
        return found

    def interpolate(self, values: list[Value]) -> list[Value]:
        """From one number per tap: the filtered value, and its derivatives by each axis and parameter."""
        # One axis at a time is summed away. A cell holds a value and its derivatives by the axes so far.
        cells = [[select(inside, x, 0.0)] for inside, x in zip(self._insides(), values, strict=True)]
        for done, taps in enumerate(self.axes):
            weights, summed = [tap.weight for tap in taps], []
            for first in range(0, len(cells), len(taps)):
                own, *derivatives = zip(*cells[first : first + len(taps)], strict=True)
                carried = [_weighted(terms, weights) for terms in (own, *derivatives)]
                by_parameter = [_weighted(own, x) for x in zip(*[t.by_parameter for t in taps], strict=True)]
                if done:
                    by_parameter = [*map(add, by_parameter, carried[done + 1 :])]
                summed.append([*carried[: done + 1], _weighted(own, [t.slope for t in taps]), *by_parameter])
            cells = summed
        return cells[0]


class Footprint(Stencil):
    """In two dimensions, with the filter's own borders. Positions are in pixels."""

    def __init__(self, filter: Filter, x: Value, y: Value, width: Value, height: Value) -> None:
        weigh = weigh_by_profile(filter)
        columns = axis_taps(filter, filter.border_x, x, width, weigh)
        super().__init__([columns, axis_taps(filter, filter.border_y, y, height, weigh)], (width, height))
