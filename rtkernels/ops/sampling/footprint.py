"""Traced: the pixels and weights that a vector of positions reads, with no branch."""

from __future__ import annotations

from typing import Any, NamedTuple

from rtkernels.ops.sampling.filters import Filter
from rtkernels.runtime.cpu.simd import Value, clamp, floor, fma, is_finite, maximum, minimum, select


class AxisTap(NamedTuple):
    pixel: Value
    inside: Value
    weight: Any
    slope: Any  # of the weight, by the position


def _axis_taps(filter: Filter, border: str, position: Value, size: Value) -> list[AxisTap]:
    extent, radius = size.to(position.dtype), filter.taps // 2
    counts = is_finite(position) & (size > 0)
    if filter.taps == 1:
        return [AxisTap(clamp(position, 0.0, extent - 1).to("int32"), counts, 1.0, 0.0)]
    if border == "skirt":
        counts = (position >= -1.0) & (position <= extent) & (size > 0)
    elif border == "wrap":
        position = position - floor(position / extent) * extent
    unclamped = position
    # Far enough out to miss the map or reach only its edge. It also makes NaN and huge values safe.
    position = clamp(position, -radius - 1.0, extent + float(radius))
    whole = floor(position)
    fraction, nearest_below = position - whole, whole.to("int32")
    if border == "clamp":  # however far out, since a filter's weights need not add up to a constant
        fraction = maximum(unclamped - floor(unclamped), 0.0)
    taps = []
    for step in range(1 - radius, radius + 1):
        index = nearest_below + step
        if border == "wrap":
            index = index - floor((index.to(position.dtype) + 0.5) / extent).to("int32") * size
        inside = index.below(size) if border == "zeros" else counts
        if border != "zeros":
            index = minimum(maximum(index, 0), size - 1)
        if filter.profile is None:
            weight, slope = (fraction, 1.0) if step else (1.0 - fraction, -1.0)
        else:
            distance = float(step) - fraction if step > 0 else fraction - float(step)
            weight, slope = filter.profile(step, distance)
            slope = -slope if step > 0 else slope
        taps.append(AxisTap(index, inside, weight, slope))
    return taps


class Footprint:
    """Positions are in pixels. Taps are numbered row by row."""

    def __init__(self, filter: Filter, x: Value, y: Value, width: Value, height: Value) -> None:
        self.columns = _axis_taps(filter, filter.border_x, x, width)
        self.rows = _axis_taps(filter, filter.border_y, y, height)
        self.width = width

    def keep_rows(self, first: Any, count: Any, lanes: Value) -> None:
        """Drops other rows and lanes, and numbers the rows from `first`."""
        self.rows = [
            row._replace(
                pixel=row.pixel - first, inside=row.inside & lanes & (row.pixel - first).below(count)
            )
            for row in self.rows
        ]

    def pixels(self, start: Any = 0) -> list[Value]:
        """Each tap's pixel index, or -1 outside."""
        return [
            select(row.inside & column.inside, row.pixel * self.width + start + column.pixel, -1)
            for row in self.rows
            for column in self.columns
        ]

    def weights(self, scale: Value) -> list[Value]:
        return [scale * row.weight * column.weight for row in self.rows for column in self.columns]

    def interpolate(self, values: list[Value]) -> tuple[Value, Value, Value]:
        """From one number per tap: the filtered value and its derivatives by x and y."""

        def weighted(terms: list[Value], factors: list[Any]) -> Value:
            total = terms[0] * factors[0]
            for term, factor in zip(terms[1:], factors[1:], strict=True):
                total = fma(term, factor, total)
            return total

        taps = len(self.columns)
        rows = [
            [
                select(row.inside & column.inside, values[j * taps + i], 0.0)
                for i, column in enumerate(self.columns)
            ]
            for j, row in enumerate(self.rows)
        ]
        along = [weighted(row, [column.weight for column in self.columns]) for row in rows]
        slopes = [weighted(row, [column.slope for column in self.columns]) for row in rows]
        row_weights, row_slopes = [row.weight for row in self.rows], [row.slope for row in self.rows]
        return weighted(along, row_weights), weighted(slopes, row_weights), weighted(along, row_slopes)
