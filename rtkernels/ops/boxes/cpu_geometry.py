"""The overlap of rotated boxes as traced float64 vector code, one pair to a lane.

The second box is seen from the first, which is then upright and centred. Clamping its outline into the
first box leaves the outline of their intersection, whose area is the integral of x dy along it. That is
continuous in every input, so shared edges and equal boxes need no tolerance and no special case.

cuda_src/boxes/box.cuh does the same operations in the same order, so that both give the same bits.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from typing import NamedTuple

from rtkernels.ops.boxes.rules import BOUNDS_SLACK, OWN_ANGLES, QUARTER_TURN
from rtkernels.runtime.cpu import simd
from rtkernels.runtime.cpu.simd import Value, clamp, maximum, minimum, select


class Box(NamedTuple):
    """Its width runs along (cos, sin). A box that overlaps nothing has both sizes 0."""

    x: Value
    y: Value
    half_width: Value
    half_height: Value
    cos: Value
    sin: Value

    @property
    def area(self) -> Value:
        return 4.0 * self.half_width * self.half_height

    def reach(self, cos: Value, sin: Value) -> tuple[Value, Value]:
        """Half its extent along x and y, were it turned so."""
        along, across = abs(cos), abs(sin)
        width, height = self.half_width, self.half_height
        return width * along + height * across, width * across + height * along


def _series(square: Value, first_power: int) -> Value:
    """Taylor's series of cos(x) for power 0, and of sin(x) / x for power 1, in x²."""
    total = simd.constant(1 / math.factorial(first_power + 16), "float64")
    for power in range(first_power + 14, -1, -2):
        total = 1 / math.factorial(power) - square * total
    return total


def _cos_sin(angle: Value) -> tuple[Value, Value]:
    quarters = simd.floor(angle * (2 / math.pi) + 0.5)
    rest = angle
    for part in QUARTER_TURN:
        rest = rest - quarters * part
    even, odd = _series(rest * rest, 0), rest * _series(rest * rest, 1)
    quadrant = quarters - 4.0 * simd.floor(quarters * 0.25)
    swapped = (quadrant == 1.0) | (quadrant == 3.0)
    cos, sin = select(swapped, -odd, even), select(swapped, even, odd)
    results = [simd.Variable(select(quadrant >= 2.0, -value, value)) for value in (cos, sin)]
    huge = abs(angle) > OWN_ANGLES
    with simd.when(simd.fold(huge, operator.or_)):
        for result, name in zip(results, ("cos", "sin"), strict=True):
            result.value = select(huge, simd.intrinsic(name, angle), result.value)
    return results[0].value, results[1].value


def make_box(numbers: Sequence[Value], turn: Value) -> Box:
    """`turn` is 1 for clockwise angles, else -1."""
    x, y, width, height, angle = (number.to("float64") for number in numbers)
    sound = (width > 0.0) & (height > 0.0) & (width * height > 0.0)
    for number in (x, y, width * height, angle):
        sound = sound & simd.is_finite(number)
    x, y, width, height, angle = (select(sound, number, 0.0) for number in (x, y, width, height, angle))
    return Box(x, y, width * 0.5, height * 0.5, *_cos_sin(angle * turn))


def bounds(box: Box) -> list[Value]:
    """Left, top, right and bottom in float32; NaN, which meets nothing, for a box with no area.

    Rounding keeps the order of numbers, so bounds that met before it still touch.
    """
    x, y = (select(box.half_width > 0.0, r * BOUNDS_SLACK, math.nan) for r in box.reach(box.cos, box.sin))
    return [side.to("float32") for side in (box.x - x, box.y - y, box.x + x, box.y + y)]


def _seen_from(frame: Box, box: Box) -> Box:
    dx, dy = box.x - frame.x, box.y - frame.y
    cos, sin = box.cos * frame.cos + box.sin * frame.sin, box.sin * frame.cos - box.cos * frame.sin
    cos = select(sin == 0.0, select(cos < 0.0, -1.0, 1.0), cos)  # so that a box matches itself exactly
    x, y = dx * frame.cos + dy * frame.sin, dy * frame.cos - dx * frame.sin
    return box._replace(x=x, y=y, cos=cos, sin=sin)


def _straddles(us: Sequence[Value], vs: Sequence[Value], limit: Value) -> Value:
    """Whether the range of the four sums u + v overlaps (-limit, limit)."""
    return (minimum(*us) + minimum(*vs) < limit) & (maximum(*us) + maximum(*vs) > -limit)


def _edge_integral(frame: Box, x: Value, y: Value, slope: Value, start: Value, end: Value) -> Value:
    """Twice the integral of clamped x dy, between two clamped heights, on the line through (x, y)."""
    first, last = x + (start - y) * slope, x + (end - y) * slope
    first_inside, last_inside = (clamp(at, -frame.half_width, frame.half_width) for at in (first, last))
    share_inside = (last_inside - first_inside) / (last - first)
    excess = (first - first_inside) + (last - last_inside)
    twice_mean = first_inside + last_inside + select(share_inside > 0.0, share_inside * excess, 0.0)
    return (end - start) * twice_mean


def _intersection(frame: Box, box: Box) -> Value:
    # Each edge is given by its distance from the frame's centre, and by its point nearest to that centre.
    # Taken along the box's own axes, these stay precise beside a frame that is far smaller than the box.
    back = _seen_from(box, frame)
    cos, sin = back.cos, -back.sin
    right, left = box.half_width - back.x, -box.half_width - back.x
    bottom, top = box.half_height - back.y, -box.half_height - back.y
    ux, uy = (right * cos, left * cos), (right * sin, left * sin)
    vx, vy = (bottom * -sin, top * -sin), (bottom * cos, top * cos)

    corners = uy[0] + vy[1], uy[0] + vy[0], uy[1] + vy[0], uy[1] + vy[1]
    a, b, c, d = (clamp(corner, -frame.half_height, frame.half_height) for corner in corners)
    u_slope, v_slope = cos / sin, -sin / cos
    twice = (
        _edge_integral(frame, ux[0], uy[0], v_slope, a, b)
        + _edge_integral(frame, ux[1], uy[1], v_slope, c, d)
    ) + (
        _edge_integral(frame, vx[0], vy[0], u_slope, b, c)
        + _edge_integral(frame, vx[1], vy[1], u_slope, d, a)
    )
    # Where a side of either box separates the two, the integral is only rounding noise.
    along, across = frame.reach(cos, sin)
    meet = (left < along) & (right > -along) & (top < across) & (bottom > -across)
    meet = meet & _straddles(ux, vx, frame.half_width) & _straddles(uy, vy, frame.half_height)
    return select(meet, clamp(twice * 0.5, 0.0, minimum(frame.area, box.area)), 0.0)


def overlap(first: Box, second: Box, over_first: Value) -> tuple[Value, Value]:
    """The IoU, or the IoF if `over_first`, and its denominator."""
    shared = _intersection(first, second)
    whole = select(over_first, first.area, first.area + (second.area - shared))
    return select(shared > 0.0, shared / whole, 0.0), whole


def _edge_inside(frame: Box, middle: Sequence[Value], direction: Sequence[Value], half: Value) -> list[Value]:
    """The length of an edge's part inside the frame, and that part's moment about the edge's middle."""
    low, high, weight = -half, half, simd.constant(1, "float64")
    for at, step, limit in zip(middle, direction, (frame.half_width, frame.half_height), strict=True):
        one, other, parallel = (-limit - at) / step, (limit - at) / step, step == 0.0
        low = select(parallel, low, maximum(minimum(one, other), low))
        high = select(parallel, high, minimum(maximum(one, other), high))
        # An edge on the frame's own counts half: the mean of the two one-sided derivatives.
        share = select(abs(at) < limit, 1.0, select(abs(at) == limit, 0.5, 0.0))
        weight = weight * select(parallel, share, 1.0)
    length = select(high > low, (high - low) * weight, 0.0)
    return [length, select(high > low, length * (high + low) * 0.5, 0.0)]


def _intersection_gradient(frame: Box, box: Box) -> list[Value]:
    """By `box`'s five numbers: the area swept by the parts of its edges that lie inside `frame`."""
    x, y, width, height, cos, sin = _seen_from(frame, box)
    right, right_moment = _edge_inside(frame, (x + width * cos, y + width * sin), (-sin, cos), height)
    left, left_moment = _edge_inside(frame, (x - width * cos, y - width * sin), (-sin, cos), height)
    bottom, bottom_moment = _edge_inside(frame, (x - height * sin, y + height * cos), (cos, sin), width)
    top, top_moment = _edge_inside(frame, (x + height * sin, y - height * cos), (cos, sin), width)
    return [
        (right - left) * box.cos - (bottom - top) * box.sin,
        (right - left) * box.sin + (bottom - top) * box.cos,
        (right + left) * 0.5,
        (bottom + top) * 0.5,
        (left_moment - right_moment) + (bottom_moment - top_moment),
    ]


def overlap_gradients(
    first: Box, second: Box, over_first: Value, turn: Value, incoming: Value
) -> list[list[Value]]:
    """For each box, the gradient of its five numbers."""
    ratio, whole = overlap(first, second, over_first)
    by_shared = select(over_first, 1.0, 1.0 + ratio)
    gradients = []
    for frame, box, by_area in ((second, first, ratio), (first, second, select(over_first, 0.0, ratio))):
        x, y, width, height, angle = (by_shared * slope for slope in _intersection_gradient(frame, box))
        width, height = width - by_area * 2.0 * box.half_height, height - by_area * 2.0 * box.half_width
        slopes = x, y, width, height, angle * turn
        gradients.append([select(ratio > 0.0, slope / whole * incoming, 0.0) for slope in slopes])
    return gradients
