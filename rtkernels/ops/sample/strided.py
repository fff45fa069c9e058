"""`sample`'s arguments as the kernels take them: what they are specialised on, and a stride for each axis.

A broadcast axis has the stride 0, so nothing is expanded in memory.
"""

from __future__ import annotations

from math import prod
from typing import NamedTuple

from rtkernels.ops.checks import Described
from rtkernels.ops.sample import rules
from rtkernels.ops.sample.rules import Where
from rtkernels.ops.sampling.filters import Filter
from rtkernels.runtime.arrays import CPU, Array, Shape
from rtkernels.runtime.host import Host


class Form(NamedTuple):
    """What all kernels are specialised on. The dtype of an absent array is empty."""

    channels: int
    filter: Filter
    borders: tuple[str, ...]  # x first
    value_dtype: str
    dtypes: tuple[str, ...]  # of the points, weights and origin
    real: str
    shared_points: bool  # several groups have the same points

    @property
    def taps(self) -> int:
        return int(self.filter.taps ** len(self.borders))


class StridedSamples(NamedTuple):
    form: Form
    images: int
    sides: Shape  # x first
    groups: int  # 1 where all are read alike: their channels then count as one group's
    points: int
    # The points, weights and origin, each as [first axis, *rows, G, P, N or 1].
    operands: tuple[Array | None, ...]
    # The sizes of those leading axes. Neighbouring out axes are merged wherever all strides allow.
    rows: Shape
    batch: Array | None  # int64
    parameters: Array | None  # [G, count], of the type `real`
    polynomials: tuple[float, ...]  # [axis, tap, power], with the order of derivative applied

    def strides(self, axis: int) -> list[int]:
        return [operand.strides[axis] if operand else 0 for operand in self.operands]

    def dense(self, host: Host, value: Array) -> Array:
        """Contiguous within each image. One image that was expanded to many stays one."""
        if value.strides[0] or not self.images:
            return host.dense(value)
        one = host.dense(value.view((1, *value.shape[1:]), value.strides))
        return one.view(value.shape, (0, *one.strides[1:]))


def _broadcast(array: Array, shape: Shape) -> Array:
    strides = [stride * (size != 1) for size, stride in zip(array.shape, array.strides, strict=True)]
    return array.view(shape, (0,) * (len(shape) - len(strides)) + tuple(strides))


def _with_dense_rows(host: Host, array: Array) -> Array:
    """The CPU loads a row's P x N numbers as vectors. A copy leaves out the axes that are broadcast."""
    *_, per_point, per_axis = array.strides
    if per_axis in (0, 1) and per_point in (0, array.shape[-1] if per_axis else 1):
        return array
    shape = tuple([size if stride else 1 for size, stride in zip(array.shape, array.strides, strict=True)])
    return _broadcast(host.dense(array.view(shape, array.strides)), array.shape)


def _merge_rows(rows: Shape, arrays: list[Array | None]) -> tuple[Shape, tuple[Array | None, ...]]:
    kept, sizes = [0], [rows[0]]  # for each merged axis, its innermost part
    for axis in [axis for axis in range(1, len(rows)) if rows[axis] != 1]:
        if kept[-1] and all(x.strides[kept[-1]] == x.strides[axis] * rows[axis] for x in arrays if x):
            kept[-1], sizes[-1] = axis, sizes[-1] * rows[axis]
        else:
            kept, sizes = [*kept, axis], [*sizes, rows[axis]]
    if len(kept) == 1:
        kept, sizes = [0, 0], [*sizes, 1]
    return tuple(sizes), tuple(
        [
            x and x.view((*sizes, *x.shape[-3:]), (*[x.strides[a] for a in kept], *x.strides[-3:]))
            for x in arrays
        ]
    )


def make_strided(host: Host, value: Described, where: Where[Array], merge: bool = True) -> StridedSamples:
    """With `merge`, groups that are read alike count as one."""
    images, *space, groups, channels = value.shape
    *rows, point_groups, points, axes = where.points.shape
    if merge and where.alike:
        groups, channels = 1, groups * channels
    weights = where.weights and where.weights.view((*where.weights.shape, 1), (*where.weights.strides, 0))
    given = where.points, weights, where.origin
    arrays = [
        x and _broadcast(x, (*rows, groups, points, n)) for x, n in zip(given, (axes, 1, axes), strict=True)
    ]
    if host.backend == CPU and prod(rows) * points:
        arrays = [x and _with_dense_rows(host, x) for x in arrays]
    merged, operands = _merge_rows(tuple(rows), arrays)

    (filter, borders), real = rules.filter_for(where, host.variant.filter), where.real(value)
    dtypes = tuple([x.dtype if x else "" for x in given])
    form = Form(channels, filter, borders, value.dtype, dtypes, real, point_groups < groups)
    table = where.parameters and _broadcast(host.dense(where.parameters, real), (groups, filter.parameters))
    polynomials = tuple([term for order in where.orders for term in filter.derivative(order)])
    batch = where.batch and host.dense(where.batch, "int64")
    return StridedSamples(
        form, images, tuple(space[::-1]), groups, points, operands, merged, batch, table, polynomials
    )
