"""The arguments of `sample`, `splat` and `correlate`: what is valid, and the shapes of the results."""

from __future__ import annotations

from math import prod
from numbers import Integral
from typing import Any, Generic

from typing_extensions import NamedTuple

from rtkernels.ops import checks
from rtkernels.ops.arguments import Sizes, T
from rtkernels.ops.checks import Described, Description, expect_at_most, expect_floats, wrong_shape
from rtkernels.ops.sampling.filters import CUBIC, LINEAR, NEAREST, Filter
from rtkernels.runtime.arrays import compute_dtype

METHODS = {"linear": LINEAR, "nearest": NEAREST, "cubic": CUBIC}
BORDERS = ("zeros", "clamp", "wrap", "reflect")
MAX_OUT_AXES = 7
MAX_TAPS = 512  # pixels that one point reads
MAX_POINTS = 2**24  # of one row and group


class Where(NamedTuple, Generic[T]):
    """The arguments that all these operators end with: where the samples lie, and how they are read."""

    points: T
    weights: T | None = None
    origin: T | None = None
    batch: T | None = None
    parameters: T | None = None  # [G or 1, count], of a `lab.Sampler`'s filter
    method: str = "linear"
    border: str = "zeros"  # one for all axes or one for each, x first, with commas between
    order: tuple[int, ...] = ()  # of the filter's derivative along each axis, x first; empty for none

    @property
    def axes(self) -> int:
        return int(self.points.shape[-1])

    def borders_of(self, axes: int) -> tuple[str, ...]:
        named = tuple(self.border.split(","))
        return named * axes if len(named) == 1 else named

    @property
    def orders(self) -> tuple[int, ...]:
        return tuple(self.order) or (0,) * self.axes

    @property
    def alike(self) -> bool:
        """Whether all groups are read in the same way, so that they can count as one."""
        others = [x for x in (self.weights, self.parameters) if x is not None and len(x.shape) > 1]
        return bool(self.points.shape[-3] == 1 and all(x.shape[-2] == 1 for x in others))

    def real(self, *others: Described) -> str:
        arrays = *others, self.points, self.weights, self.origin, self.parameters
        return compute_dtype(*[x.dtype for x in arrays if x is not None])


class GatherArgs(NamedTuple, Generic[T]):
    value: T
    where: Where[T]


class ScatterArgs(NamedTuple, Generic[T]):
    grad_output: T
    sizes: Sizes  # the value's shape
    where: Where[T]


class ProjectArgs(NamedTuple, Generic[T]):
    grad_output: T
    value: T
    needs: tuple[bool, ...]  # of the points, the weights and the parameters
    where: Where[T]


class SplatArgs(NamedTuple, Generic[T]):
    values: T
    size: Sizes
    batch_size: Sizes  # one number, or none
    where: Where[T]


class CorrelateArgs(NamedTuple, Generic[T]):
    query: T
    value: T
    where: Where[T]  # with no weights


def _sizes(name: str, given: Any) -> tuple[Any, ...]:
    """From an integer or a sequence of them. A tracer's symbols, which have a `node`, stay as they are."""
    sizes = given if isinstance(given, (tuple, list)) else [given]
    for size in sizes:
        if not isinstance(size, Integral) and not hasattr(size, "node"):
            # That tracer hands out sizes as tensors, and would freeze one that we took for a number.
            hint = ". Under torch.jit.trace a size cannot vary, so pass int(size)" * hasattr(size, "grad_fn")
            raise TypeError(f"{name} holds a {type(size).__name__}; expected integers{hint}")
    return tuple([int(n) if type(n) is not int and isinstance(n, Integral) else n for n in sizes])


def make_splat(values: Any, size: Any, batch_size: Any, where: Where[Any]) -> SplatArgs[Any]:
    images = () if batch_size is None else _sizes("batch_size", [batch_size])
    return SplatArgs(values, _sizes("size", size), images, where)


def make_reading(method: Any, border: Any) -> tuple[str, str]:
    return checks.expect_choice("method", method, METHODS), make_border(border)


def make_border(border: Any) -> str:
    """From what users pass."""
    if isinstance(border, (tuple, list)) and border:
        return ",".join([checks.expect_choice("border", side, BORDERS) for side in border])
    return checks.expect_choice("border", border, BORDERS)


def _broadcasts(own: Any, size: Any) -> bool:
    """In this order, so that a size that depends on data is asserted to match, and is not compared with 1."""
    return (isinstance(own, int) and own == 1) or checks.same_sizes([own], [size]) or own == 1


def _expect_broadcast(name: str, array: Described | None, axes: str, shape: Any, device: str) -> None:
    if array is None:
        return
    expect_floats(name, array, device)
    sizes = zip(array.shape[::-1], shape[::-1], strict=False)
    if len(array.shape) > len(shape) or not all(_broadcasts(own, size) for own, size in sizes):
        raise wrong_shape(name, array, f"one that broadcasts to {axes} = {list(shape)}")


def _check_value(value: Described, name: str = "value") -> None:
    if not 4 <= len(value.shape) <= 6:
        raise wrong_shape("value", value, "[B, *space, G, D], with one to three space axes")
    expect_floats("value", value, value.device)
    for side in value.shape[1:-2]:
        expect_at_most(f"a side of {name}", side, checks.MAX_SIDE)
    expect_at_most(f"{name}'s number of pixels", prod(value.shape[1:-2]), checks.MAX_PIXELS)
    expect_at_most(f"{name}'s G*D", value.shape[-2] * value.shape[-1], checks.MAX_CHANNELS)


def _check_points(value: Described, points: Described, batch: Described | None) -> None:
    images, *space, groups, _ = value.shape
    expect_floats("points", points, value.device)
    if (
        len(points.shape) < 4
        or points.shape[-1] != len(space)
        or (points.shape[-3] != groups and points.shape[-3] != 1)
        or (batch is None and not checks.same_sizes(points.shape[:1], [images]))
    ):
        first = f"B = {images}" if batch is None else "K"
        raise wrong_shape("points", points, f"[{first}, *out, G = {groups} or 1, P, N = {len(space)}]")
    expect_at_most("the number of out axes in points", len(points.shape) - 4, MAX_OUT_AXES)
    expect_at_most("the number of points P", points.shape[-2], MAX_POINTS)
    if batch is None:
        return
    if "int" not in batch.dtype:
        raise TypeError(f"batch has dtype {batch.dtype}; expected integers")
    if batch.device != value.device:
        raise ValueError(f"batch is on {batch.device}; expected it on {value.device}, with the other inputs")
    if not checks.same_sizes(batch.shape, points.shape[:1]):
        raise wrong_shape(
            "batch", batch, f"[K], as points of shape {list(points.shape)} are expected to start"
        )


def check(value: Described, where: Where[Described]) -> Description:
    _check_value(value)
    points, device, groups = where.points, value.device, value.shape[-2]
    _check_points(value, points, where.batch)
    rows = tuple(points.shape[:-3])
    _expect_broadcast("weights", where.weights, "[B, *out, G, P]", (*rows, groups, points.shape[-2]), device)
    _expect_broadcast("origin", where.origin, "points", points.shape, device)
    if (table := where.parameters) is not None:
        _expect_broadcast("parameters", table, "[G, their number]", (groups, *table.shape[-1:]), device)
    checks.expect_choice("method", where.method, METHODS)
    borders = where.borders_of(where.axes)
    if len(borders) != where.axes or not all(side in (*BORDERS, "skirt") for side in borders):
        raise ValueError(f"border is {borders}; expected one border, or one for each of {where.axes} axes")
    if len(where.orders) != where.axes or min(where.orders) < 0:
        raise ValueError(f"order is {list(where.order)}; expected {where.axes} counts, none negative")
    return Description((*rows, *value.shape[-2:]), value.dtype, device)


def splatted(args: SplatArgs[Described]) -> Description:
    """The map that `splat` gives, unchecked."""
    values = args.values
    shape = *(args.batch_size or values.shape[:1]), *args.size, *values.shape[-2:]
    return Description(shape, values.dtype, values.device)


def check_splat(args: SplatArgs[Described]) -> Description:
    values, points, batch = args.values, args.where.points, args.where.batch
    expect_floats("values", values, values.device)
    if len(points.shape) < 4 or not checks.same_sizes(values.shape[:-2], points.shape[:-3]):
        raise ValueError(
            f"values has shape {list(values.shape)} and points {list(points.shape)}; "
            "expected [B, *out, G, D] and [B, *out, G or 1, P, N]"
        )
    if not 1 <= len(args.size) <= 3 or len(args.size) != points.shape[-1]:
        raise ValueError(
            f"size is {list(args.size)} and points has shape {list(points.shape)}; "
            "expected one to three sides, one for each of a point's N coordinates"
        )
    for name, sizes in (("size", args.size), ("batch_size", args.batch_size)):
        if not all(checks.holds(size >= 0) for size in sizes):
            raise ValueError(f"{name} is {list(sizes)}; expected nothing negative")
    if batch is not None and len(args.batch_size) != 1:
        raise ValueError("batch comes without one batch_size; expected the number of images in the result")
    if batch is None and args.batch_size and not checks.same_sizes(args.batch_size, values.shape[:1]):
        raise ValueError(f"batch_size is {list(args.batch_size)}; without batch, expected {values.shape[0]}")
    _check_value(result := splatted(args), "the result")
    check(result, args.where)
    return result


def check_correlate(args: CorrelateArgs[Described]) -> Description:
    query, where = args.query, args.where
    expect_floats("query", query, query.device)
    expect_floats("value", args.value, query.device)
    rows = check(args.value, where).shape
    checks.expect_shape("query", query, "[B, *out, G, D]", rows)
    if where.weights is not None:
        raise ValueError("correlate was given weights; expected none")
    return Description((*rows[:-1], where.points.shape[-2]), query.dtype, query.device)


def projections(value: Described, where: Where[Described]) -> list[Description]:
    """By the points, the weights and the parameters, before any sum over rows that they are broadcast to."""
    *rows, _, points, _ = where.points.shape
    groups, table = 1 if where.alike else value.shape[-2], where.parameters
    shapes = (
        tuple(where.points.shape),
        (*rows, groups, points),
        (*rows, groups, 0 if table is None else table.shape[-1]),
    )
    return [Description(shape, where.real(value), value.device) for shape in shapes]


def filter_for(where: Where[Any], custom: Filter | None) -> tuple[Filter, tuple[str, ...]]:
    """And the borders. A `lab.Sampler`'s filter, `custom`, takes the place of "linear" and of its border."""
    if custom is None or where.method != "linear":
        filter, borders = METHODS[where.method], where.borders_of(where.axes)
    else:
        filter, borders = custom, (custom.border_x, custom.border_y, custom.border_z)[: where.axes]
        if not all(borders):
            raise ValueError("value has three space axes; expected a Sampler with one border, or three")
        expect_at_most(
            "the number of pixels that this Sampler reads for a point", filter.taps**where.axes, MAX_TAPS
        )
    filter.expect_parameters(0 if where.parameters is None else where.parameters.shape[-1])
    return filter, borders


def bad_image(row: int, index: int, images: int) -> ValueError:
    return ValueError(f"batch[{row}] is {index}; expected 0 <= index < {images}")
