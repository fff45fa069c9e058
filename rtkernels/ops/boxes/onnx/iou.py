"""The overlap of rotated boxes as standard nodes, by the method of `ops/boxes/cpu_geometry.py`.

The second box is seen from the first. Clamping its outline into the first box leaves the outline of their
intersection, whose area is the integral of x dy along it. Like the kernels this works in float64, except for
TensorRT, which has none.
"""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, NamedTuple

from rtkernels.ops.boxes.rules import BOUNDS_SLACK, IouArgs
from rtkernels.ops.sampling.onnx import in_pieces, working_dtype

if TYPE_CHECKING:
    from rtkernels.onnx._graph import Value

_ELEMENTS_PER_PAIR = 8  # against a piece's budget: most pairs take only the test of their bounds


class Boxes(NamedTuple):
    """Their widths run along (cos, sin). A box that overlaps nothing has both sizes 0."""

    x: Value
    y: Value
    half_width: Value
    half_height: Value
    cos: Value
    sin: Value

    def take(self, indices: Value) -> Boxes:
        return Boxes(*(field.take(indices) for field in self))

    def unsqueeze(self, axis: int) -> Boxes:
        return Boxes(*(field.unsqueeze(axis) for field in self))

    def area(self) -> Value:
        return self.half_width * self.half_height * 4

    def reach(self, cos: Value, sin: Value) -> tuple[Value, Value]:
        """Half their extent along x and y, were they turned so."""
        along, across = cos.apply("Abs"), sin.apply("Abs")
        width, height = self.half_width, self.half_height
        return width * along + height * across, width * across + height * along

    def bounds(self) -> list[Value]:
        """Left, top, right and bottom in float32. Rounding keeps order, so bounds that met still touch."""
        x, y = (reach * BOUNDS_SLACK for reach in self.reach(self.cos, self.sin))
        return [side.cast("float32") for side in (self.x - x, self.y - y, self.x + x, self.y + y)]


def read_boxes(rows: Value, clockwise: bool) -> Boxes:
    working_dtype(rows)
    rows = rows.cast("float32" if rows.graph.form == "tensorrt" else "float64")
    x, y, width, height, angle = (rows.take(column, axis=1) for column in range(5))
    # In float32 the area is never formed, since after a conversion to float16 it would overflow.
    measure = width * height if rows.dtype == "float64" else height
    sound = (width > 0) & (measure > 0)
    for number in (x, y, width, measure, angle):
        sound = sound & number.is_finite()
    x, y, width, height, angle = (number.where(sound, 0) for number in (x, y, width, height, angle))
    sin = angle.apply("Sin")
    # Older releases of ONNX Runtime have Sin for float64, but not Cos.
    cos = (math.pi / 2 - angle).apply("Sin") if angle.dtype == "float64" else angle.apply("Cos")
    return Boxes(x, y, width * 0.5, height * 0.5, cos, sin if clockwise else 0 - sin)


def bounds_meet(rows: list[Value], columns: list[Value]) -> Value:
    """`[rows, columns]`, from two results of `Boxes.bounds`."""
    left, top, right, bottom = (side.unsqueeze(1) for side in rows)
    return ~((left > columns[2]) | (top > columns[3]) | (right < columns[0]) | (bottom < columns[1]))


def _clamp(value: Value, limit: Value) -> Value:
    return value.at_most(limit).at_least(0 - limit)


def _quotient(top: Value, bottom: Value) -> Value:
    """For a `top` that is 0, or does not matter, where `bottom` is 0."""
    return top / (bottom + bottom.equals(0).cast(bottom.dtype))


def _intersection(frame: Boxes, box: Boxes) -> Value:
    graph, dx, dy = frame.x.graph, box.x - frame.x, box.y - frame.y
    x, y = dx * frame.cos + dy * frame.sin, dy * frame.cos - dx * frame.sin
    cos, sin = box.cos * frame.cos + box.sin * frame.sin, box.sin * frame.cos - box.cos * frame.sin

    def edges(middle: Value, u: Value, v: Value) -> tuple[Value, Value]:
        """One coordinate of the four edges' starts and ends."""
        corners = [middle + u - v, middle + u + v, middle - u + v, middle - u - v]
        return graph.stack(corners), graph.stack(corners[1:] + corners[:1])

    x0, x1 = edges(x, box.half_width * cos, 0 - box.half_height * sin)
    y0, y1 = edges(y, box.half_width * sin, box.half_height * cos)
    start, end = _clamp(y0, frame.half_height), _clamp(y1, frame.half_height)
    first, last = (x0 + _quotient(at - y0, y1 - y0).at_least(0).at_most(1) * (x1 - x0) for at in (start, end))
    first_inside, last_inside = _clamp(first, frame.half_width), _clamp(last, frame.half_width)
    excess = (first - first_inside) + (last - last_inside)
    twice_mean = first_inside + last_inside + _quotient(last_inside - first_inside, last - first) * excess
    area = ((end - start) * twice_mean).sum(axis=0) * 0.5

    # Where a side of either box separates the two, the integral is only rounding noise.
    (along, across), (back_along, back_across) = box.reach(cos, sin), frame.reach(cos, sin)
    meet = (x.apply("Abs") < frame.half_width + along) & (y.apply("Abs") < frame.half_height + across)
    meet = meet & ((x * cos + y * sin).apply("Abs") < box.half_width + back_along)
    meet = meet & ((y * cos - x * sin).apply("Abs") < box.half_height + back_across)
    return area.at_least(0).at_most(frame.area().at_most(box.area())).where(meet, 0)


def _in_units_of_first(first: Boxes, second: Boxes) -> tuple[Boxes, Boxes]:
    """Moved and scaled alike, so that areas near the first box's fit float16."""
    unit = first.half_width + first.half_height
    unit = unit.where(unit > 0, 1)

    def scaled(boxes: Boxes) -> Boxes:
        lengths = boxes.x - first.x, boxes.y - first.y, boxes.half_width, boxes.half_height
        x, y, half_width, half_height = (length / unit for length in lengths)
        return Boxes(x, y, half_width, half_height, boxes.cos, boxes.sin)

    return scaled(first), scaled(second)


def overlap(first: Boxes, second: Boxes, mode: str = "iou") -> Value:
    """Of boxes that broadcast."""
    if first.x.dtype == "float32":
        first, second = _in_units_of_first(first, second)
    shared = _intersection(first, second)
    return _quotient(shared, first.area() if mode == "iof" else first.area() + (second.area() - shared))


def near_overlaps(first: Boxes, second: Boxes, near: Value, mode: str = "iou") -> tuple[Value, Value]:
    """The flat places in the matrix `near` that are set, and the overlaps of those pairs alone."""
    places, width = near.ravel().nonzero(), near.size(1).at_least(1)
    rows = places / width
    return places, overlap(first.take(rows), second.take(places - rows * width), mode)


def box_iou_rotated(args: IouArgs[Value]) -> Value:
    bboxes1, bboxes2, mode, clockwise = args.bboxes1, args.bboxes2, args.mode, args.clockwise
    graph, first, second = bboxes1.graph, read_boxes(bboxes1, clockwise), read_boxes(bboxes2, clockwise)
    if args.aligned:
        return overlap(first, second, mode).cast(bboxes1.dtype)
    if graph.form == "tensorrt":
        return overlap(first.unsqueeze(1), second.unsqueeze(0), mode).cast(bboxes1.dtype)
    bounds, columns, count = first.bounds(), second.bounds(), bboxes2.size(0)

    def band(rows: Value) -> Value:
        near = bounds_meet([side.take(rows) for side in bounds], columns)
        places, ious = near_overlaps(first.take(rows), second, near, mode)
        return ious.cast(working_dtype(bboxes1)).scattered(places, rows.size(0), count)

    return in_pieces(bboxes1.size(0), count * _ELEMENTS_PER_PAIR, band).cast(bboxes1.dtype)
