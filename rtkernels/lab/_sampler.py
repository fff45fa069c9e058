"""The sampling operators, with an interpolation filter that is given as one formula."""

from __future__ import annotations

import functools
import inspect
import numbers
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

import rtkernels
from rtkernels import _api
from rtkernels.lab._display import require
from rtkernels.lab._formula import Formula
from rtkernels.lab._profile import Profile
from rtkernels.lab._scope import Scope
from rtkernels.ops.sample import CORRELATE, GATHER, SPLAT, CorrelateArgs, GatherArgs, Where
from rtkernels.ops.sample.rules import BORDERS, MAX_TAPS, make_splat
from rtkernels.ops.sampling.filters import Filter
from rtkernels.verify.calls import Call
from rtkernels.verify.records import record_of, records

_POINTS_AT = {"sample": 1, "splat": 1, "correlate": 2}  # the position of that argument
_MOST_RADIUS = 8


class _NoTensors(TorchFunctionMode):
    """SymPy would take a tensor for the number that it holds now. It also swallows errors, hence the flag."""

    met = False

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.met |= any(isinstance(argument, Tensor) for argument in args)
        return function(*args, **(kwargs or {}))

    def __exit__(self, *exception: Any) -> None:
        super().__exit__(*exception)
        if self.met:
            raise TypeError(
                "weight uses a tensor, which would be frozen at its present value and get no gradient. "
                "Make it a further argument, as in `lambda d, s: ...`, and give it to "
                "sampler.sample(..., parameters=[tensor])"
            ) from None


def _symbols(weight: Callable[..., Any]) -> list[Any]:
    """The distance, and one for each further argument that has no default."""
    sympy = require("sympy")
    if not callable(weight):
        raise TypeError(f"weight is {weight!r}; expected a function, such as `lambda d: 1 - d`")
    try:
        taken = inspect.signature(weight).parameters.values()
        names = [p.name for p in taken if p.default is p.empty and p.kind <= p.POSITIONAL_OR_KEYWORD]
    except ValueError:
        names = []
    names = [*map(str, weight.variables)] if isinstance(weight, sympy.Lambda) else names
    return [sympy.Symbol("d", nonnegative=True), *[sympy.Symbol(name, real=True) for name in names[1:]]]


def _expression(weight: Callable[..., Any], symbols: Sequence[Any]) -> Any:
    sympy = require("sympy")
    with _NoTensors():
        try:
            # Strict, so that text is refused rather than evaluated.
            expression = sympy.sympify(weight(*symbols), strict=True)
        except (TypeError, sympy.SympifyError) as error:
            raise TypeError(
                f"weight must turn a SymPy symbol into an expression ({error}). Use SymPy's functions, "
                "and Piecewise or Max in place of `if`."
            ) from error
    if not isinstance(expression, sympy.Expr):
        raise TypeError(f"weight gave {expression!r}; expected a SymPy expression")
    unknown = expression.free_symbols - {*symbols} | expression.atoms(sympy.core.function.AppliedUndef)
    if unknown:
        raise ValueError(f"weight depends on {sorted(map(str, unknown))}; expected its arguments alone")
    return expression


def _table(value: Any, parameters: Sequence[Any]) -> Any:
    """[G or 1, count], by the arrays' own library, so that a tensor keeps its gradient."""
    if not isinstance(parameters, (list, tuple)):
        raise TypeError(f"parameters is a {type(parameters).__name__}; expected a list, such as [width]")
    library: Any = torch if isinstance(value, Tensor) else np  # NumPy's functions hand CuPy's arrays to CuPy
    columns, groups = [], tuple(value.shape[-2:-1])
    for i, given in enumerate(parameters):
        if isinstance(given, numbers.Real):
            dtype = library.promote_types(value.dtype, library.float32)
            given = (
                value.new_full((), given, dtype=dtype)
                if library is torch
                else np.full_like(value, given, dtype, shape=())
            )
        if isinstance(given, Tensor) != (library is torch) or not hasattr(given, "shape"):
            raise TypeError(
                f"parameters[{i}] is a {type(given).__name__}; expected a number, or an array like value"
            )
        if tuple(given.shape) not in ((), (1,), groups):
            raise ValueError(
                f"parameters[{i}] has shape {list(given.shape)}; expected a scalar, or [G] = {list(groups)}"
            )
        if library is torch and given.device != value.device:
            raise ValueError(
                f"parameters[{i}] is on {given.device}; expected it on {value.device}, with value"
            )
        columns.append(given.reshape(-1))
    broadcast = torch.broadcast_tensors if library is torch else np.broadcast_arrays
    return library.stack(broadcast(*columns), -1) if columns else None


class Sampler(Scope):
    """`sample`, `splat`, `correlate`, attention and RoIAlign with your own separable filter.

    Call its methods as you would the operators, or put a model in `with sampler:`. Gradients come with it.

    Args:
        weight: maps a SymPy symbol, a pixel's distance from the sample along one axis (≥ 0, in pixels),
            to an expression. Further arguments are parameters, whose values the first three take.
        radius: the weight is zero from here on.
        border: what lies outside the map: "zeros", "clamp", "wrap" or "reflect"; or one per axis, x first.
        name: what tables call it.
        normalize: divide a sample's weights by their sum, in which pixels outside the map count too.
    """

    __module__ = "rtkernels.lab"  # the name that pickles store
    _kind = "Sampler"

    def __init__(
        self,
        weight: Callable[..., Any],
        radius: float,
        border: str | tuple[str, ...] = "zeros",
        *,
        name: str | None = None,
        normalize: bool = False,
    ) -> None:
        if not isinstance(radius, numbers.Real) or not 0 < float(radius) <= _MOST_RADIUS:
            raise ValueError(
                f"radius is {radius!r}; expected a number above 0, and the limit is {_MOST_RADIUS}"
            )
        borders = tuple(border) if isinstance(border, (list, tuple)) else (border,) * 3
        if len(borders) not in (2, 3) or not all(side in BORDERS for side in borders):
            raise ValueError(
                f"border is {border!r}; expected one of {BORDERS}, or two or three of them, x first"
            )
        if len({*borders}) == 1:
            borders = borders[:1] * 3
        sympy, symbols = require("sympy"), _symbols(weight)
        expression = _expression(weight, symbols)
        self._radius: float = float(radius)
        kind = Formula if symbols[1:] else Profile
        self._profile: Formula | Profile = kind(expression, symbols, self._radius)
        filter = Filter(
            len(self._profile.steps),
            *borders[:2],
            cuda_profile=self._profile.cuda(),
            profile=self._profile.traced,
            reference=self._weights,
            normalized=bool(normalize),
            border_z="".join(borders[2:]),
            parameters=len(symbols) - 1,
        )
        own_name = getattr(weight, "__name__", "<lambda>").replace("<lambda>", "sampler")
        filtered = [record for record in records().values() if record.kernels.takes_filter]
        self._arguments: dict[str, Any] = {
            "weight": sympy.Lambda(tuple(symbols), expression),
            "radius": self._radius,
            "border": borders,
            "normalize": filter.normalized,
        }
        super().__init__(name or own_name, filtered, {}, filter, arguments=self._arguments)
        if filter.parameters:
            self._records = [record_of("sample")]

    def sample(
        self,
        value: Any,
        points: Any,
        weights: Any = None,
        *,
        origin: Any = None,
        batch: Any = None,
        parameters: Sequence[Any] = (),
    ) -> Any:
        """`rtkernels.sample` with this filter and border.

        Args:
            parameters: one for each further argument of the weight: a number, or an array that is a scalar
                or has one entry for each group. A tensor gets a gradient. New values compile nothing.
        """
        where = Where(points, weights, origin, batch, _table(value, parameters))
        with self._block():
            return _api._binding(value).call(GATHER, GatherArgs(value, where))

    def splat(
        self,
        values: Any,
        points: Any,
        size: int | Sequence[int],
        weights: Any = None,
        *,
        origin: Any = None,
        batch: Any = None,
        batch_size: int | None = None,
        parameters: Sequence[Any] = (),
    ) -> Any:
        """`rtkernels.splat` with this filter and border. `parameters` are as for `sample`."""
        where = Where(points, weights, origin, batch, _table(values, parameters))
        with self._block():
            return _api._binding(values).call(SPLAT, make_splat(values, size, batch_size, where))

    def correlate(
        self,
        query: Any,
        value: Any,
        points: Any,
        *,
        origin: Any = None,
        batch: Any = None,
        parameters: Sequence[Any] = (),
    ) -> Any:
        """`rtkernels.correlate` with this filter and border. `parameters` are as for `sample`."""
        where = Where(points, None, origin, batch, _table(value, parameters))
        with self._block():
            return _api._binding(query).call(CORRELATE, CorrelateArgs(query, value, where))

    def ms_deform_attn(
        self,
        value: Any,
        spatial_shapes: Any,
        sampling_locations: Any,
        attention_weights: Any,
        *,
        points_per_level: Sequence[int] | None = None,
    ) -> Any:
        """`rtkernels.ms_deform_attn` with this filter."""
        inputs = value, spatial_shapes, sampling_locations, attention_weights
        with self._block():
            return rtkernels.ms_deform_attn(*inputs, points_per_level=points_per_level)

    def roi_align_rotated(
        self,
        input: Any,
        rois: Any,
        output_size: int | Sequence[int],
        spatial_scale: float = 1.0,
        sampling_ratio: int = 0,
        aligned: bool = True,
        clockwise: bool = False,
        *,
        box_grad: bool = False,
    ) -> Any:
        """`rtkernels.roi_align_rotated` with this filter, and this border in place of that operator's."""
        settings = output_size, spatial_scale, sampling_ratio, aligned, clockwise
        with self._block():
            return rtkernels.roi_align_rotated(input, rois, *settings, box_grad=box_grad)

    def _weights(self, fraction: Tensor, *parameters: Tensor) -> list[Tensor]:
        """Along one axis, in plain PyTorch, for `backend("reference")`."""
        weights = [
            self._profile.in_torch(step, step - fraction if step > 0 else fraction - step, *parameters)
            for step in self._profile.steps
        ]
        if not self._filter.normalized:
            return weights
        total = sum(weights[1:], weights[0])
        return [weight / torch.where(total == 0, torch.inf, total) for weight in weights]

    def _takes(self, call: Call) -> bool:
        flat = call.function not in _POINTS_AT or call.args[_POINTS_AT[call.function]].shape[-1] < 3
        return flat or (bool(self._filter.border_z) and self._filter.taps**3 <= MAX_TAPS)

    def _bound(self, function: str) -> Callable[..., Any]:
        """For `check`, `bench` and `resources`, whose own inputs have no parameters: each is then 1."""
        if function not in _POINTS_AT or not self._filter.parameters:
            return super()._bound(function)

        def bound(*args: Any, method: str = "", border: Any = "", **kwargs: Any) -> Any:
            return getattr(self, function)(*args, **{"parameters": [1.0] * self._filter.parameters} | kwargs)

        return bound

    def __reduce__(self) -> tuple[Any, ...]:
        return functools.partial(Sampler, **self._arguments), (), {"name": self.name}

    def __repr__(self) -> str:
        formula, borders = self._arguments["weight"].expr, self._arguments["border"]
        border = ", ".join(borders) if len({*borders}) > 1 else borders[0]
        normalized = ", normalised" * self._filter.normalized
        return f"<Sampler {self.name}: {formula} for d < {self._radius:g}{normalized}, border {border}>"
