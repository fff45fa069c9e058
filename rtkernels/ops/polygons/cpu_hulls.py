"""Convex hulls of small point sets, and what is measured on them, as traced vector code: one set to a lane.

cuda_src/polygons/polygon_hull.cuh follows the same steps.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from functools import reduce

from rtkernels.ops.polygons import cpu_geometry as geometry
from rtkernels.ops.polygons.cpu_geometry import Point, Polygon, all_finite, either, points_of
from rtkernels.ops.polygons.rules import CLEARLY_LESS
from rtkernels.runtime.cpu import simd
from rtkernels.runtime.cpu.memory import on_stack
from rtkernels.runtime.cpu.simd import Value, Variable, loop, maximum, minimum, select


def _rise(step: Point) -> Value:
    """Positive if the step leads later in the order of y, then x."""
    return select(step.y == 0.0, step.x, step.y)


def _hull(points: Sequence[Point]) -> list[Point]:
    """As many corners as there are points: from the earliest, with positive area, then that one repeated.

    It is gift wrapping, up one side and down the other. Each step must advance, so that rounding among
    points in line can never turn it round.
    """
    first = last = points[0]
    for point in points[1:]:
        first = Point(*either(_rise(point - first) < 0.0, point, first))
        last = Point(*either(_rise(point - last) > 0.0, point, last))
    lanes = first.x.lanes
    corners = on_stack(2 * lanes * len(points), "float64")
    x, y, heading = Variable(first.x), Variable(first.y), Variable(simd.constant(1, "float64", lanes))
    for place in loop(0, len(points)):
        here = best = Point(x.value, y.value)
        for axis, value in enumerate(here):
            (corners + (2 * place + axis) * lanes).store(value)
        heading.value = select(_rise(last - here) == 0.0, -1.0, heading.value)
        for point in points:
            step = point - here
            turn = step.cross(best - here)
            better = (turn > 0.0) | ((turn == 0.0) & (_rise(point - best) * heading.value > 0.0))
            best = Point(*either(better & (_rise(step) * heading.value > 0.0), point, best))
        x.value, y.value = best
    return points_of([(corners + i * lanes).load(lanes) for i in range(2 * len(points))])


def make_hull(numbers: Sequence[Value]) -> Polygon:
    return geometry.make_polygon(_hull(points_of(numbers)), all_finite(numbers))


def giou(numbers: Sequence[Value], target: Sequence[Value]) -> list[Value]:
    """The gradient by the set's numbers, then the generalised IoU of its hull with a quadrilateral."""
    hull, quadrilateral = make_hull(numbers), geometry.make_quadrilateral(target)
    cover = make_hull([*numbers, *target])
    shared = geometry.intersection(hull, quadrilateral)
    union = hull.area + (quadrilateral.area - shared)
    per_union, per_cover = (select(area > 0.0, 1.0 / area, 0.0) for area in (union, cover.area))
    iou, filled = shared * per_union, union * per_cover
    by_union = per_cover - iou * per_union
    by_shared = select(shared > 0.0, per_union - by_union, 0.0)
    slopes = [
        *geometry.corner_gradients(hull, by_union, quadrilateral, by_shared),
        *geometry.corner_gradients(cover, -filled * per_cover),
    ]
    points, results = points_of(numbers), []
    for index, point in enumerate(points):
        # Of equal points, the first is the corner.
        owned = [_rise(corner - point) == 0.0 for corner in (*hull.corners, *cover.corners)]
        is_first = reduce(
            operator.and_, [_rise(other - point) != 0.0 for other in points[:index]], point.x == point.x
        )
        for axis in range(2):
            parts = (select(own, slope[axis], 0.0) for own, slope in zip(owned, slopes, strict=True))
            results.append(select(is_first, reduce(operator.add, parts), 0.0))
    sound = all_finite([*numbers, *target])
    return [select(sound, x, math.nan) for x in (*results, iou + filled - 1.0)]


def smallest_rectangle(numbers: Sequence[Value]) -> list[Value]:
    """Its corners. One of its sides lies along an edge of the hull."""
    hull = make_hull(numbers)
    origin = hull.corners[0]
    spokes = [corner - origin for corner in hull.corners]
    best = [simd.constant(x, "float64", origin.x.lanes) for x in (math.inf, 1, 0, 0, 0, 0, 0)]
    for step in (end - start for start, end in hull.edges()):
        # Turned by quarters into [0, 90) degrees.
        keeps = (step.y == 0.0) | (geometry.sign(step.x) == geometry.sign(step.y))
        length = simd.intrinsic("sqrt", step.dot(step))
        axis = Point(*(abs(x) / length for x in either(keeps, step, step[::-1])))
        along, across = [axis.dot(spoke) for spoke in spokes], [axis.cross(spoke) for spoke in spokes]
        left, top, right, bottom = (reduce(f, x) for f in (minimum, maximum) for x in (along, across))
        area = (right - left) * (bottom - top)  # NaN for an edge of no length
        best = either(area < best[0] * CLEARLY_LESS, (area, *axis, left, top, right, bottom), best)
    _, cos, sin, left, top, right, bottom = best
    corners = [
        (origin.x + (u * cos - v * sin), origin.y + (u * sin + v * cos))
        for u, v in ((right, top), (left, top), (left, bottom), (right, bottom))
    ]
    return [select(all_finite(numbers), x, math.nan) for corner in corners for x in corner]
