"""`sample` and its derivatives of any order, as three operators.

Take the sum, over all samples, of gradient · weight · (the value, filtered at the point). Gather is its
derivative by the gradient, scatter that by the value, and projection that by the weights and the points.
Differentiating by a point once more only raises the order of the filter's derivative along that axis. So
each of the three has the three as its gradients.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from itertools import compress
from math import prod
from typing import Any

from rtkernels.ops import checks
from rtkernels.ops.checks import Description
from rtkernels.ops.declaration import Backward, Operator, in_cuda, kernel_pass
from rtkernels.ops.sample import rules
from rtkernels.ops.sample.call import make_call
from rtkernels.ops.sample.rules import Where
from rtkernels.runtime.arrays import Array, Shape
from rtkernels.runtime.host import Host

_WHERE = (  # the fields of `Where`
    "Tensor points, Tensor? weights, Tensor? origin, Tensor? batch, Tensor? parameters, "
    "str method, str border, int[] order"
)
_PLACING = "points", "weights", "origin", "parameters"


def _partials(backward: Backward, needs: Collection[str], gradient: Any, value: Any, where: Where) -> Any:
    """The sum's derivatives by name. Those by the weights and the origin are not yet summed or cast."""
    found = {}
    if "grad_output" in needs:
        found["grad_output"] = backward.call(GATHER, value, *where)
    if "value" in needs:
        found["value"] = backward.call(SCATTER, gradient, tuple(value.shape), *where)
    wanted = "points" in needs or "origin" in needs, "weights" in needs, "parameters" in needs
    if any(wanted):
        projections = backward.call(PROJECT, gradient, value, wanted, *where)
        found.update(zip(compress(("points", "weights", "parameters"), wanted), projections, strict=True))
    return found


def _fitted(backward: Backward, found: dict[str, Any], where: Where, **others: Any) -> dict[str, Any]:
    found["origin"], arrays = found.get("points"), where._asdict() | others
    return {
        name: backward.fit(gradient, arrays[name]) if name in arrays else gradient
        for name, gradient in found.items()
        if name in backward.needs and gradient is not None
    }


def _needs(backward: Backward, where: Where) -> set[str]:
    return {name for name in backward.needs if getattr(where, name, True) is not None}


def _gather_gradients(backward: Backward, grad_output: Any, value: Any, *arguments: Any) -> Any:
    where = Where(*arguments)
    return _fitted(backward, _partials(backward, _needs(backward, where), grad_output, value, where), where)


def _scatter_gradients(backward: Backward, incoming: Any, grad_output: Any, _: Any, *arguments: Any) -> Any:
    backward.expect_built_in()
    where = Where(*arguments)
    return _fitted(
        backward, _partials(backward, _needs(backward, where), grad_output, incoming, where), where
    )


def _project_gradients(
    backward: Backward, incoming: Sequence[Any], grad_output: Any, value: Any, wanted: Any, *arguments: Any
) -> Any:
    """Each projection is that sum again, with its incoming gradient among the weights."""
    backward.expect_built_in()
    where, given, terms = Where(*arguments), iter(incoming), []
    needs = _needs(backward, where)
    by_points: Any = next(given) if wanted[0] else None
    by_weights = next(given) if wanted[1] else None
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


def _gather(host: Host, out: Array, value: Array, *where: Any) -> None:
    call = make_call(host, value, Where(*where))
    kernel_pass(host, __name__, "gather", "sample_")(host, call, call.dense(host, value), out)


def _value_like(grad_output: Any, sizes: Sequence[int]) -> Description:
    return Description(tuple(sizes), grad_output.dtype, grad_output.device)


def _infer_scatter(grad_output: Any, sizes: Sequence[int], *where: Any) -> Description:
    value = _value_like(grad_output, sizes)
    checks.expect_gradient_of(rules.check(value, Where(*where)), grad_output)
    return value


def _scatter(host: Host, grad_output: Array, sizes: Shape, *arguments: Any) -> Array:
    where = Where(*arguments)
    if not grad_output.size or not where.points.size or not prod(sizes):
        return host.zeros(sizes, grad_output.dtype)
    call = make_call(host, _value_like(grad_output, sizes), where)
    sums = kernel_pass(host, __name__, "scatter", "sample_")(host, call, host.dense(grad_output))
    return host.dense(sums.view(sizes), grad_output.dtype)


def _infer_projections(grad_output: Any, value: Any, needs: Sequence[bool], *where: Any) -> list[Description]:
    checks.expect_gradient_of(rules.check(value, Where(*where)), grad_output)
    return [*compress(rules.projections(value, Where(*where)), needs)]


def _project(host: Host, grad_output: Array, value: Array, needs: Sequence[bool], *arguments: Any) -> Any:
    where = Where(*arguments)
    shapes, real = [x.shape for x in rules.projections(value, where)], where.real(value)
    if not grad_output.size or not where.points.size:
        return [host.zeros(shape, real) for shape in compress(shapes, needs)]
    call = make_call(host, value, where)
    # The kernels add up the gradient of shared points, and that of the parameters.
    makers = host.zeros if call.form.shared_points else host.empty, host.empty, host.zeros
    results = [
        make(shape, real) if need else None for make, shape, need in zip(makers, shapes, needs, strict=True)
    ]
    arrays = call.dense(host, value), host.dense(grad_output, value.dtype)
    kernel_pass(host, __name__, "project", "sample_")(host, call, *arrays, *results)
    return [*compress(results, needs)]


def _replays(host: Host, *arguments: Any) -> bool:
    """The CPU looks at the batch indices first."""
    return in_cuda(host) or Where(*arguments[-len(Where._fields) :]).batch is None


def _kind(sizes: Sequence[int], *arguments: Any) -> str:
    where = Where(*arguments)
    points = f"{where.points.shape[-2]} points, {where.method}"
    return f"{where.axes}-D, {sizes[-2]} groups of {sizes[-1]} channels, {points}"


GATHER = Operator(
    "sample",
    f"Tensor value, {_WHERE}",
    lambda value, *where: rules.check(value, Where(*where)),
    fill=_gather,
    tuned_by=lambda value, *where: _kind(value.shape, *where),
    gradients=_gather_gradients,
    differentiable=("value", *_PLACING),
    unread=lambda needs: () if any(name in needs for name in _PLACING) else ("value",),
    replays=_replays,
)
SCATTER = Operator(
    "sample_scatter",
    f"Tensor grad_output, SymInt[] sizes, {_WHERE}",
    _infer_scatter,
    compute=_scatter,
    tuned_by=lambda _, *arguments: _kind(*arguments),
    gradients=_scatter_gradients,
    differentiable=("grad_output", *_PLACING),
    replays=_replays,
)
PROJECT = Operator(
    "sample_project",
    f"Tensor grad_output, Tensor value, bool[] needs, {_WHERE}",
    _infer_projections,
    returns="Tensor[]",
    compute=_project,
    tuned_by=lambda _, value, needs, *where: _kind(value.shape, *where),
    gradients=_project_gradients,
    differentiable=("grad_output", "value", *_PLACING),
    replays=_replays,
)
