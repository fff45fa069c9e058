"""The overlap of polygons as traced float64 vector code, one pair to a lane.

An upright line meets a polygon's edges going left and right in turn. So the area that two polygons share is
a signed sum, over all pairs of their edges, of the area between the two edges where both span the same x.
That holds for concave ones too, and is continuous in every input: shared edges need no special case.
Only differences of coordinates enter it, so the distance from the origin costs no precision.

cuda_src/polygons/polygon.cuh does the same operations in the same order, so that both give the same bits.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Iterator, Sequence
from functools import reduce
from typing import Any, NamedTuple

from rtkernels.ops.polygons.rules import ROUNDING
from rtkernels.runtime.cpu import simd
from rtkernels.runtime.cpu.simd import Value, clamp, maximum, minimum, select


class Point(NamedTuple):
    x: Value
    y: Value

    def __sub__(self, other: Point) -> Point:
        return Point(self.x - other.x, self.y - other.y)

    def cross(self, other: Point) -> Value:
        return self.x * other.y - self.y * other.x

    def dot(self, other: Point) -> Value:
        return self.x * other.x + self.y * other.y


class Polygon(NamedTuple):
    """Corners may repeat. One that overlaps nothing has no area."""

    corners: Sequence[Point]
    signed_area: Value

    @property
    def area(self) -> Value:
        return abs(self.signed_area)

    @property
    def winding(self) -> Value:
        return sign(self.signed_area)

    def edges(self) -> Iterator[tuple[Point, Point]]:
        return zip(self.corners, [*self.corners[1:], self.corners[0]], strict=True)

    def extent(self) -> list[Value]:
        """Left, top, right and bottom."""
        axes = list(zip(*self.corners, strict=True))
        return [reduce(extreme, axis) for extreme in (minimum, maximum) for axis in axes]


def sign(x: Value) -> Value:
    return select(x > 0.0, 1.0, select(x < 0.0, -1.0, 0.0))


def either(condition: Value, one: Sequence[Any], other: Sequence[Any]) -> list[Value]:
    return [select(condition, a, b) for a, b in zip(one, other, strict=True)]


def points_of(numbers: Sequence[Value]) -> list[Point]:
    return [Point(x.to("float64"), y.to("float64")) for x, y in zip(numbers[::2], numbers[1::2], strict=True)]


def all_finite(numbers: Sequence[Value]) -> Value:
    return reduce(operator.and_, map(simd.is_finite, numbers))


def make_polygon(corners: Sequence[Point], sound: Value) -> Polygon:
    spokes = [corner - corners[0] for corner in corners[1:]]
    area = reduce(operator.add, map(Point.cross, spokes, spokes[1:])) * 0.5
    return Polygon(corners, select(sound & simd.is_finite(area), area, 0.0))


def tangles(corners: Sequence[Point]) -> tuple[Value, Value]:
    """Whether a quadrilateral's first and third sides cross, and whether its second and fourth do."""
    a, b, c, d = (sign((corners[i] - corners[i - 1]).cross(corners[i - 3] - corners[i])) for i in range(4))
    return (a * b < 0.0) & (c * d < 0.0), (b * c < 0.0) & (d * a < 0.0)


def untangled(points: Sequence[Point], tangled: tuple[Value, Value]) -> list[Point]:
    """Swaps the two corners that make sides cross. Doing it again undoes it."""
    result = list(points)
    for place, swap in enumerate(tangled, 1):
        one, other = result[place : place + 2]
        result[place : place + 2] = Point(*either(swap, other, one)), Point(*either(swap, one, other))
    return result


def make_quadrilateral(numbers: Sequence[Value]) -> Polygon:
    corners = points_of(numbers)
    return make_polygon(untangled(corners, tangles(corners)), all_finite(numbers))


def make_point(numbers: Sequence[Value]) -> Polygon:
    """With an area of 1, since what has none is passed over."""
    return Polygon(points_of(numbers), select(all_finite(numbers), 1.0, 0.0))


def bounds(polygon: Polygon) -> list[Value]:
    """In float32; NaN, which meets nothing, for a polygon with no area."""
    return [select(polygon.area > 0.0, side, math.nan).to("float32") for side in polygon.extent()]


class _Edge(NamedTuple):
    start: Point
    left: Value
    right: Value
    slope: Value
    heading: Value


def _edge(start: Point, end: Point) -> _Edge:
    step = end - start
    slope = step.y / step.x
    span = minimum(start.x, end.x), maximum(start.x, end.x)
    return _Edge(start, *span, select(simd.is_finite(slope), slope, 0.0), sign(step.x))


def _between(one: _Edge, other: _Edge) -> Value:
    """Twice the area between two edges, negative if they head the same way."""
    left, right = maximum(one.left, other.left), minimum(one.right, other.right)
    first, last = (
        (one.start.y - other.start.y) + ((x - one.start.x) * one.slope - (x - other.start.x) * other.slope)
        for x in (left, right)
    )
    gaps = abs(first) + abs(last)
    spared = select(first * last < 0.0, abs(first) * (abs(last) / gaps), 0.0)  # where they cross
    return select(
        right > left, (left - right) * (gaps - (spared + spared)) * (one.heading * other.heading), 0.0
    )


def intersection(first: Polygon, second: Polygon) -> Value:
    others = [_edge(*ends) for ends in second.edges()]
    total: Any = 0.0
    for edge in (_edge(*ends) for ends in first.edges()):
        for other in others:
            total = total + _between(edge, other)
    shared, most = total * 0.25 * (first.winding * second.winding), minimum(first.area, second.area)
    # What is within rounding of nothing, or of everything, is exactly that.
    one, two = first.extent(), second.extent()
    width, height = (minimum(one[i + 2], two[i + 2]) - maximum(one[i], two[i]) for i in range(2))
    noise = width * ((one[3] - one[1]) + (two[3] - two[1])) * ROUNDING
    meet = (width > 0.0) & (height > 0.0) & (shared > noise)
    return select(meet, select(shared < most - noise, shared, most), 0.0)


def overlap(first: Polygon, second: Polygon, over_first: Value) -> tuple[Value, Value]:
    """The IoU, or the IoF if `over_first`, and its denominator."""
    shared = intersection(first, second)
    whole = select(over_first, first.area, first.area + (second.area - shared))
    return select(shared > 0.0, shared / whole, 0.0), whole


def is_inside(point: Point, polygon: Polygon) -> Value:
    """Strictly: a point on the outline is not."""
    inside = on_outline = simd.constant(0, "bool", point.x.lanes)
    for start, end in polygon.edges():
        a, b = start - point, end - point
        side = a.cross(b)
        inside = inside != select(a.y > 0.0, (b.y <= 0.0) & (side < 0.0), (b.y > 0.0) & (side > 0.0))
        on_outline = on_outline | ((side == 0.0) & (a.dot(b) <= 0.0))
    return inside & ~on_outline


def _part_inside(start: Point, step: Point, other: Polygon) -> tuple[Value, Value]:
    """The share of an edge that lies inside `other`, and that share's moment about the edge's start.

    An edge on the other's own counts half: the mean of the two one-sided derivatives.
    """
    share: Any = 0.0
    moment: Any = 0.0
    for a, b in ((a - start, b - start) for a, b in other.edges()):
        before, after = step.cross(a), step.cross(b)
        leaves = (sign(after) - sign(before)) * 0.5
        along = step.dot(a) + (step.dot(b) - step.dot(a)) * (before / (before - after))
        at = clamp(along / step.dot(step), 0.0, 1.0)
        share, moment = share + leaves * at, moment + leaves * at * at
    return share * other.winding, moment * 0.5 * other.winding


def corner_gradients(
    polygon: Polygon, by_area: Value, other: Polygon | None = None, by_shared: Any = None
) -> list[Point]:
    """Of by_area * its area + by_shared * the area that it shares with `other`: what its edges sweep."""
    at_starts, at_ends = [], []
    for start, end in polygon.edges():
        step, at_start, at_end = end - start, by_area * 0.5, by_area * 0.5
        if other is not None:
            share, moment = _part_inside(start, step, other)
            at_start, at_end = at_start + by_shared * (share - moment), at_end + by_shared * moment
        outwards = step.y * polygon.winding, -step.x * polygon.winding
        at_starts.append([at_start * x for x in outwards])
        at_ends.append([at_end * x for x in outwards])
    return [Point(*map(operator.add, own, at_ends[i - 1])) for i, own in enumerate(at_starts)]


def overlap_gradients(
    first: Sequence[Value], second: Sequence[Value], over_first: Value, incoming: Value
) -> list[list[Value]]:
    """From each quadrilateral's eight numbers, their gradients."""
    one, two = make_quadrilateral(first), make_quadrilateral(second)
    ratio, whole = overlap(one, two, over_first)
    by_shared = select(over_first, 1.0, 1.0 + ratio)
    gradients = []
    for numbers, own, by_area, other in (
        (first, one, -ratio, two),
        (second, two, select(over_first, 0.0, -ratio), one),
    ):
        slopes = untangled(corner_gradients(own, by_area, other, by_shared), tangles(points_of(numbers)))
        gradients.append([select(ratio > 0.0, x / whole * incoming, 0.0) for xy in slopes for x in xy])
    return gradients
