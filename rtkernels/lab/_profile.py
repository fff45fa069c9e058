"""A filter's weight function as polynomial pieces, from which the CPU, CUDA and reference code all come.

A polynomial vectorises where sin or exp would not, serves any function that SymPy can evaluate, and is
finite where the formula is 0/0. The pieces match the formula to the rounding of the type in use.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from numpy.polynomial import chebyshev

from rtkernels.lab._display import require
from rtkernels.lab._filter_compiler import Arithmetic, WeightFunction

_NODES = 28
_DIGITS = 40
_NEGLIGIBLE = {"float32": 1e-8, "float64": 2e-17}  # of the largest weight
_NARROWEST = 2.0**-24  # float32 places a sample no finer
_MOST_PIECES = 64
_MOST_CANCELLATION = 16

Coefficients = tuple[float, ...]  # of distance - middle, lowest power first


class Piece(NamedTuple):
    start: float
    end: float
    weight: dict[str, Coefficients]  # by dtype
    slope: dict[str, Coefficients]

    @property
    def middle(self) -> float:
        return (self.start + self.end) / 2


def _corners(expression: Any, distance: Any, radius: float) -> list[float]:
    """Where the formula may change. Others are found by halving, at the cost of more pieces."""
    sympy = require("sympy")
    switches = [
        relation.lhs - relation.rhs for relation in expression.atoms(sympy.core.relational.Relational)
    ]
    switches += [call.args[0] for call in expression.atoms(sympy.Abs, sympy.Heaviside, sympy.sign)]
    switches += [a - b for call in expression.atoms(sympy.Max, sympy.Min) for a, b in pairwise(call.args)]
    corners = {0.0, radius, *map(float, range(math.ceil(radius) + 1))}
    for switch in switches:
        if switch.is_polynomial(distance) and switch.has(distance):
            roots = map(complex, sympy.Poly(switch, distance).sqf_part().nroots(n=20))
            corners |= {round(root.real, 14) for root in roots if not root.imag and 0 < root.real < radius}
    return sorted(corners)


def _monomials(series: Any, half_width: Any, negligible: float) -> Coefficients:
    kept = [term if abs(term) > negligible else 0 * term for term in series]
    return tuple(float(c / half_width**n) for n, c in enumerate(chebyshev.cheb2poly(np.array(kept, object))))


class _Fitter:
    """Works in mpmath, so that a formula that is a polynomial comes back with its exact coefficients."""

    def __init__(self, function: Callable[[Any], Any], radius: float) -> None:
        self.function, self.mp = function, require("mpmath")
        angles = [self.mp.pi * (node + 0.5) / _NODES for node in range(_NODES)]
        self.cosines = [[self.mp.cos(degree * angle) for angle in angles] for degree in range(_NODES)]
        probes = [self.mp.mpf(radius) * (i + 0.37) / 64 for i in range(64)]
        self.largest = float(max(abs(self.at(x)) for x in probes)) or 1.0
        self.count = 0

    def at(self, distance: Any) -> Any:
        try:
            weight = self.mp.mpmathify(self.function(distance))
        except (ArithmeticError, TypeError, ValueError):
            weight = self.mp.nan
        if not self.mp.isfinite(weight) or self.mp.im(weight):
            raise ValueError(f"weight is not a real number at distance {float(distance):.6g}")
        return self.mp.re(weight)

    def pieces(self, start: float, end: float) -> Iterator[Piece]:
        middle, half = self.mp.mpf((start + end) / 2), self.mp.mpf(end - start) / 2
        weights = [self.at(middle + half * x) for x in self.cosines[1]]
        series = np.array([self.mp.fdot(row, weights) * 2 / _NODES for row in self.cosines], object)
        series[0] /= 2
        converged = max(map(abs, series[-4:])) <= _NEGLIGIBLE["float64"] * self.largest
        cancellation = sum(map(abs, chebyshev.cheb2poly(series))) / self.largest
        if not converged or cancellation > _MOST_CANCELLATION:
            if end - start > _NARROWEST:
                yield from self.pieces(start, float(middle))
                yield from self.pieces(float(middle), end)
                return
            if max(map(abs, weights)) > 100 * self.largest:
                raise ValueError(f"weight grows without bound near distance {start:.6g}")
            series = series[:1]  # a jump, or an infinite slope
        self.count += 1
        if self.count > _MOST_PIECES:
            raise ValueError(
                f"weight is too rough near distance {start:.6g}; write its corners with Piecewise"
            )
        slopes = chebyshev.chebder(series) / half
        by_dtype = (
            {dtype: _monomials(terms, half, share * self.largest) for dtype, share in _NEGLIGIBLE.items()}
            for terms in (series, slopes)
        )
        yield Piece(start, end, *by_dtype)


def _horner(ops: Arithmetic, coefficients: Coefficients, x: Any) -> Any:
    total = ops.number(coefficients[-1])
    for coefficient in coefficients[-2::-1]:
        total = ops.call("fma", x, total, ops.number(coefficient))
    return total


class Profile(WeightFunction):
    def __init__(self, expression: Any, symbols: Sequence[Any], radius: float) -> None:
        super().__init__(radius)
        (distance,) = symbols
        self._pieces: list[Piece] = []
        nothing: dict[str, Coefficients] = dict.fromkeys(_NEGLIGIBLE, (0.0,))
        with require("mpmath").workdps(_DIGITS):
            fitter = _Fitter(require("sympy").lambdify(distance, expression, "mpmath"), radius)
            for start, end in pairwise(_corners(expression, distance, radius)):
                self._pieces += (
                    fitter.pieces(start, end) if start < radius else [Piece(start, end, nothing, nothing)]
                )

    def evaluate(self, ops: Arithmetic, step: int, inputs: Sequence[Any], derivatives: bool) -> list[Any]:
        """Only the pieces that this pixel's distance can lie in are compiled for it."""
        (distance,), whole = inputs, step - 1 if step > 0 else -step
        found: list[Any] = []
        for piece in (piece for piece in self._pieces if whole <= piece.start < whole + 1):
            offset = ops.infix("-", distance, ops.number(piece.middle))
            polynomials = (piece.weight, piece.slope) if derivatives else (piece.weight,)
            own = [_horner(ops, by_dtype[ops.dtype], offset) for by_dtype in polynomials]
            if found:
                reached = ops.infix(">" if step > 0 else ">=", distance, ops.number(piece.start))
                own = [ops.select(reached, *both) for both in zip(own, found, strict=True)]
            found = own
        return found
