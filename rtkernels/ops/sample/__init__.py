"""`sample`, its transposes `splat` and `correlate`, and their derivatives of any order.

Take the sum, over all samples, of gradient · weight · (the value, filtered at the point). Gather is its
derivative by the gradient, scatter that by the value, and projection that by the weights and the points.
Differentiating by a point once more only raises the order of the filter's derivative along that axis. So
each of the three has the three as its gradients.
A fourth does the last two in one walk, which is quicker on the CPU.

`splat` is the scatter, and `correlate` the projection onto the weights. They are declared apart, since users
give them other arguments, and since each has a reference and an ONNX form.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from functools import partial
from itertools import compress
from math import prod
from types import SimpleNamespace
from typing import Any

from rtkernels.ops import checks
from rtkernels.ops.checks import Described, Description
from rtkernels.ops.declaration import Backward, Operator, in_cuda, kernel_pass
from rtkernels.ops.sample import rules
from rtkernels.ops.sample.rules import CorrelateArgs, GatherArgs, ProjectArgs, ScatterArgs, SplatArgs, Where
from rtkernels.ops.sample.strided import make_strided
from rtkernels.runtime.arrays import CPU, Array, compute_dtype
from rtkernels.runtime.host import Host
from rtkernels.runtime.route import DEFAULT

_PLACING = "points", "weights", "origin", "parameters"


def _may_walk_once(backward: Backward, value: Any) -> bool:
    """Only the built-in CPU kernels can scatter and project in one walk over the taps."""
    return backward.final and backward.route == DEFAULT and backward.describe(value).device == CPU


def _partials(backward: Backward, needs: Collection[str], gradient: Any, value: Any, where: Where) -> Any:
    """The sum's derivatives by name. Those by the weights and the origin are not yet summed or cast."""
    found = {}
    if "grad_output" in needs:
        found["grad_output"] = backward.call(GATHER, GatherArgs(value, where))
    wanted = "points" in needs or "origin" in needs, "weights" in needs, "parameters" in needs
    names, projecting = (
        [*compress(("points", "weights", "parameters"), wanted)],
        ProjectArgs(gradient, value, wanted, where),
    )
    if names and "value" in needs and _may_walk_once(backward, value):
        return found | dict(zip(["value", *names], backward.call(BOTH, projecting), strict=True))
    if "value" in needs:
        found["value"] = backward.call(SCATTER, ScatterArgs(gradient, tuple(value.shape), where))
    if names:
        found.update(zip(names, backward.call(PROJECT, projecting), strict=True))
    return found


def _fitted(backward: Backward, found: dict[str, Any], where: Where, **others: Any) -> dict[str, Any]:
    found["origin"], arrays = found.get("points"), where._asdict() | others
    needs = _needs(backward, where)
    return {
        name: backward.fit(gradient, arrays[name]) if name in arrays else gradient
        for name, gradient in found.items()
        if name in needs and gradient is not None
    }


def _needs(backward: Backward, where: Where) -> set[str]:
    """JAX asks for every gradient, even that of an array that is absent."""
    return {name for name in backward.needs if getattr(where, name, True) is not None}


def _gather_gradients(backward: Backward, grad_output: Any, args: GatherArgs[Any]) -> dict[str, Any]:
    found = _partials(backward, _needs(backward, args.where), grad_output, args.value, args.where)
    return _fitted(backward, found, args.where)


def _scatter_gradients(backward: Backward, incoming: Any, args: ScatterArgs[Any]) -> dict[str, Any]:
    backward.expect_built_in()
    return _gather_gradients(backward, args.grad_output, GatherArgs(incoming, args.where))


def _project_gradients(backward: Backward, incoming: Sequence[Any], args: ProjectArgs[Any]) -> dict[str, Any]:
    """Each projection is that sum again, with its incoming gradient among the weights."""
    backward.expect_built_in()
    grad_output, value, where = args.grad_output, args.value, args.where
    needs, given, terms = _needs(backward, where), iter(incoming), []
    by_points: Any = next(given) if args.needs[0] else None
    by_weights = next(given) if args.needs[1] else None
    if by_weights is not None:
        terms.append(
            _partials(backward, needs - {"weights"}, grad_output, value, where._replace(weights=by_weights))
        )
    for axis in range(where.axes) if by_points is not None else ():
        factor, order = by_points[..., axis], tuple([n + (i == axis) for i, n in enumerate(where.orders)])
        weights = factor / (where.points.shape[-2] or 1) if where.weights is None else factor * where.weights
        terms.append(
            _partials(backward, needs, grad_output, value, where._replace(weights=weights, order=order))
        )
        if "weights" in needs:
            terms[-1]["weights"] = terms[-1]["weights"] * factor
    found: dict[str, Any] = {}
    for name, term in [item for partials in terms for item in partials.items()]:
        found[name] = found[name] + term if name in found else term
    return _fitted(backward, found, where, grad_output=grad_output, value=value)


def _both_gradients(backward: Backward, incoming: Sequence[Any], args: ProjectArgs[Any]) -> dict[str, Any]:
    found = _project_gradients(backward, incoming[1:], args)
    others = backward._replace(needs={*backward.needs} - {"value"})
    scattering = ScatterArgs(args.grad_output, tuple(args.value.shape), args.where)
    for name, term in _scatter_gradients(others, incoming[0], scattering).items():
        found[name] = found[name] + term if name in found else term
    return found


def _splat_gradients(backward: Backward, incoming: Any, args: SplatArgs[Any]) -> dict[str, Any]:
    needs = {"grad_output" if name == "values" else name for name in _needs(backward, args.where)}
    found = _partials(backward, needs, args.values, incoming, args.where)
    return _fitted(backward, found | {"values": found.get("grad_output")}, args.where)


def _at_least_as_wide(backward: Backward, array: Any, other: Any) -> Any:
    if array.dtype.itemsize >= other.dtype.itemsize:
        return array
    return backward.fit(array, SimpleNamespace(shape=array.shape, ndim=array.ndim, dtype=other.dtype))


def _correlate_gradients(backward: Backward, incoming: Any, args: CorrelateArgs[Any]) -> dict[str, Any]:
    """The incoming gradient is the weights. A gather or scatter rounds to the dtype of what it is given."""
    needs = {"grad_output" if name == "query" else name for name in _needs(backward, args.where)}
    query = _at_least_as_wide(backward, args.query, args.value)
    value = _at_least_as_wide(backward, args.value, args.query)
    found = _partials(backward, needs, query, value, args.where._replace(weights=incoming))
    found["query"] = found.get("grad_output")
    return _fitted(backward, found, args.where, query=args.query, value=args.value)


def _gather(host: Host, args: GatherArgs[Array], out: Array) -> None:
    call = make_strided(host, args.value, args.where)
    kernel_pass(host, __name__, "gather")(host, call, call.dense(host, args.value), out)


def _scattered(args: ScatterArgs[Described]) -> Description:
    return Description(tuple(args.sizes), args.grad_output.dtype, args.grad_output.device)


def _infer_scatter(args: ScatterArgs[Described]) -> Description:
    checks.expect_gradient_of(rules.check(_scattered(args), args.where), args.grad_output)
    return _scattered(args)


def _scatter(host: Host, args: ScatterArgs[Array]) -> Array:
    if not args.grad_output.size or not args.where.points.size or not prod(args.sizes):
        return host.zeros(args.sizes, args.grad_output.dtype)
    call = make_strided(host, _scattered(args), args.where)
    sums = kernel_pass(host, __name__, "scatter")(host, call, host.dense(args.grad_output))
    return host.dense(sums.view(args.sizes), args.grad_output.dtype)


def _infer_projections(args: ProjectArgs[Described]) -> list[Description]:
    checks.expect_gradient_of(rules.check(args.value, args.where), args.grad_output)
    return [*compress(rules.projections(args.value, args.where), args.needs)]


def _project(host: Host, args: ProjectArgs[Array], scatters: bool = False) -> list[Any]:
    """With `scatters`, the scatter's result comes first. That is for the CPU alone."""
    grad_output, value, needs, where = args.grad_output, args.value, args.needs, args.where
    shapes, real = [x.shape for x in rules.projections(value, where)], where.real(value)
    if not grad_output.size or not where.points.size or not value.size:
        sums = [host.zeros(value.shape, value.dtype)] if scatters else []
        return [*sums, *[host.zeros(shape, real) for shape in compress(shapes, needs)]]
    call = make_strided(host, value, where)
    # The kernels add up the gradient of shared points, and that of the parameters.
    makers = host.zeros if call.form.shared_points else host.empty, host.empty, host.zeros
    results = [
        make(shape, real) if need else None for make, shape, need in zip(makers, shapes, needs, strict=True)
    ]
    arrays = call.dense(host, value), host.dense(grad_output, value.dtype)
    if scatters:
        scattered = kernel_pass(host, __name__, "scatter_and_project")(host, call, *arrays, *results)
        return [host.dense(scattered.view(value.shape), value.dtype), *compress(results, needs)]
    kernel_pass(host, __name__, "project")(host, call, *arrays, *results)
    return [*compress(results, needs)]


def _splat(host: Host, args: SplatArgs[Array]) -> Array:
    return _scatter(host, ScatterArgs(args.values, rules.splatted(args).shape, args.where))


def _correlate(host: Host, args: CorrelateArgs[Array]) -> Array:
    query, value, where = args.query, args.value, args.where
    shape = *query.shape[:-1], where.points.shape[-2]
    if not query.size or not where.points.size:
        return host.zeros(shape, query.dtype)
    if query.dtype != value.dtype:  # the kernels read both in one dtype
        common = compute_dtype(query.dtype, value.dtype)
        query, value = host.dense(query, common), host.dense(value, common)
    call = make_strided(host, value, where, merge=False)
    products = host.empty(shape, call.form.real)
    kernel_pass(host, __name__, "correlate")(host, call, call.dense(host, value), host.dense(query), products)
    return host.dense(products, args.query.dtype)


def _replays(host: Host, args: Any) -> bool:
    """The CPU looks at the batch indices first."""
    return in_cuda(host) or args.where.batch is None


def _kind(sizes: Sequence[int], where: Where[Array]) -> str:
    points = f"{where.points.shape[-2]} points, {where.method}"
    return f"{where.axes}-D, {sizes[-2]} groups of {sizes[-1]} channels, {points}"


GATHER = Operator[GatherArgs[Any]](
    "sample",
    GatherArgs,
    lambda args: rules.check(args.value, args.where),
    fill=_gather,
    tuned_by=lambda args: _kind(args.value.shape, args.where),
    gradients=_gather_gradients,
    differentiable=("value", *_PLACING),
    unread=lambda needs: () if any(name in needs for name in _PLACING) else ("value",),
    replays=_replays,
)
SCATTER = Operator[ScatterArgs[Any]](
    "sample_scatter",
    ScatterArgs,
    _infer_scatter,
    compute=_scatter,
    tuned_by=lambda args: _kind(args.sizes, args.where),
    gradients=_scatter_gradients,
    differentiable=("grad_output", *_PLACING),
    replays=_replays,
)
PROJECT = Operator[ProjectArgs[Any]](
    "sample_project",
    ProjectArgs,
    _infer_projections,
    returns="Tensor[]",
    compute=_project,
    tuned_by=lambda args: _kind(args.value.shape, args.where),
    gradients=_project_gradients,
    differentiable=("grad_output", "value", *_PLACING),
    replays=_replays,
)
BOTH = Operator[ProjectArgs[Any]](
    "sample_scatter_and_project",
    ProjectArgs,
    lambda args: [checks.like(args.value), *_infer_projections(args)],
    returns="Tensor[]",
    compute=partial(_project, scatters=True),
    gradients=_both_gradients,
    differentiable=("grad_output", "value", *_PLACING),
    replays=_replays,
)
SPLAT = Operator[SplatArgs[Any]](
    "splat",
    SplatArgs,
    rules.check_splat,
    compute=_splat,
    tuned_by=lambda args: _kind(args.values.shape, args.where),
    gradients=_splat_gradients,
    differentiable=("values", *_PLACING),
    unread=lambda needs: () if any(name in needs for name in _PLACING) else ("values",),
    replays=_replays,
)
CORRELATE = Operator[CorrelateArgs[Any]](
    "correlate",
    CorrelateArgs,
    rules.check_correlate,
    compute=_correlate,
    tuned_by=lambda args: _kind(args.value.shape, args.where),
    gradients=_correlate_gradients,
    differentiable=("query", "value", "points", "origin", "parameters"),
    replays=_replays,
)
