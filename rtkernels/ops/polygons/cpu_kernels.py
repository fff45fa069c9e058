"""Polygons as `Shapes` for the kernels of ops/boxes, and the kernels that take one point set at a time."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from rtkernels.ops.boxes.cpu_kernels import Entry, Shapes, vectors
from rtkernels.ops.boxes.cpu_table import gather, scatter
from rtkernels.ops.polygons import cpu_geometry as geometry
from rtkernels.ops.polygons import cpu_hulls as hulls
from rtkernels.ops.polygons.cpu_geometry import Polygon
from rtkernels.ops.polygons.rules import POINT, POINT_SET, QUADRILATERAL
from rtkernels.runtime.cpu.kernel import Body, cpu_kernel
from rtkernels.runtime.cpu.memory import Pointer
from rtkernels.runtime.cpu.simd import Value


def _polygon(fields: Sequence[Value]) -> Polygon:
    return Polygon(geometry.points_of(fields[:-1]), fields[-1])


class _Polygons(Shapes):
    """Their fields are the corners, then the signed area."""

    make: Callable[[Sequence[Value]], Polygon]

    @classmethod
    def entry(cls, numbers: Sequence[Value], turn: Value) -> Entry:
        polygon = cls.make(numbers)
        fields = [*(x for corner in polygon.corners for x in corner), polygon.signed_area]
        return Entry(fields, geometry.bounds(polygon), polygon.area)

    @staticmethod
    def ratio(first: Sequence[Value], second: Sequence[Value], over_first: Value) -> Value:
        return geometry.overlap(_polygon(first), _polygon(second), over_first)[0]


class Quadrilaterals(_Polygons):
    width, fields = QUADRILATERAL.width, QUADRILATERAL.width + 1
    make = staticmethod(geometry.make_quadrilateral)

    @staticmethod
    def gradients(
        first: Sequence[Value], second: Sequence[Value], over_first: Value, turn: Value, incoming: Value
    ) -> list[list[Value]]:
        return geometry.overlap_gradients(first, second, over_first, incoming)


class Hulls(_Polygons):
    width, fields = POINT_SET.width, POINT_SET.width + 1
    make = staticmethod(hulls.make_hull)


class Points(_Polygons):
    width, fields = POINT.width, POINT.width + 1
    make = staticmethod(geometry.make_point)

    @staticmethod
    def ratio(first: Sequence[Value], second: Sequence[Value], over_first: Value) -> Value:
        return geometry.is_inside(_polygon(first).corners[0], _polygon(second)).to("float64")


class Sets(NamedTuple):
    sets: int
    length: int
    results: int
    targets: int = 0


@cpu_kernel(Sets)
def giou(dtype: str, target_dtype: str) -> Body:
    def body(task: Value, _: Value, given: Any) -> None:
        for indices in vectors(task, given.length):
            numbers = gather(Pointer(given.sets, dtype), indices, POINT_SET.width)
            target = gather(Pointer(given.targets, target_dtype), indices, QUADRILATERAL.width)
            scatter(Pointer(given.results, dtype), indices, hulls.giou(numbers, target))

    return body


@cpu_kernel(Sets)
def rectangles(dtype: str) -> Body:
    def body(task: Value, _: Value, given: Any) -> None:
        for indices in vectors(task, given.length):
            numbers = gather(Pointer(given.sets, dtype), indices, POINT_SET.width)
            scatter(Pointer(given.results, dtype), indices, hulls.smallest_rectangle(numbers))

    return body
