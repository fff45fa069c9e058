"""A weight function with parameters, evaluated as it is written on the CPU, in CUDA and in the reference.

Its parameters change from call to call, so it cannot be fitted with polynomials beforehand (_profile.py).
SymPy gives the derivatives.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping, Sequence
from functools import reduce
from typing import Any

from rtkernels.lab._display import require
from rtkernels.lab._filter_compiler import Arithmetic, WeightFunction

_FUNCTIONS = "exp", "log", "sin", "cos"
_LEAST_DISTANCE = 1e-18  # added to each, which keeps log(d) and d**s / d finite
# At a corner a pixel takes the piece that the sample is moving into: conditions look this share ahead.
_AHEAD = {"float32": 2.0**-21, "float64": 2.0**-50}


class _Walk:
    """`symbols` are the inputs, and `ahead` are those that conditions see."""

    def __init__(self, arithmetic: Arithmetic, symbols: Mapping[Any, Any], ahead: Mapping[Any, Any]) -> None:
        self.ops, self.symbols, self.ahead = arithmetic, symbols, ahead
        self.known = dict(symbols)

    def value(self, node: Any) -> Any:
        if node not in self.known:
            self.known[node] = self._compute(node)
        return self.known[node]

    def _all(self, symbol: str, terms: Any) -> Any:
        return reduce(lambda a, b: self.ops.infix(symbol, a, b), terms)

    def _compute(self, node: Any) -> Any:
        name, ops = type(node).__name__, self.ops
        if node.is_number and node.is_real:
            return ops.number(float(node))
        if node.is_Add or node.is_Mul:
            return self._all("+" if node.is_Add else "*", map(self.value, node.args))
        if node.is_Pow:
            return self._power(*node.args)
        if node.is_Piecewise and node.args[-1].cond == True:  # noqa: E712
            return self._pieces(node.args)
        if name in _FUNCTIONS:
            return ops.call(name, self.value(node.args[0]))
        raise ValueError(
            f"weight holds {node}; with parameters, expected real numbers, powers, {', '.join(_FUNCTIONS)}, "
            "tanh, sinc, Abs, Max, Min, Heaviside, and Piecewise whose last condition is True"
        )

    def _power(self, base: Any, exponent: Any) -> Any:
        if exponent.is_number and exponent < 0:
            return self.ops.infix("/", self.ops.number(1.0), self._power(base, -exponent))
        if exponent.is_number and float(exponent) in range(1, 9):
            return self._all("*", [self.value(base)] * int(exponent))
        if exponent.is_number and float(exponent) == 0.5:
            return self.ops.call("sqrt", self.value(base))
        return self.ops.call("pow", self.value(base), self.value(exponent))

    def _holds(self, condition: Any) -> Any:
        if condition.is_Relational:
            sides = map(_Walk(self.ops, self.ahead, self.ahead).value, condition.args)
            return self.ops.infix(condition.rel_op, *sides)
        condition = condition.to_nnf(simplify=False)
        return self._all("&" if type(condition).__name__ == "And" else "|", map(self._holds, condition.args))

    def _pieces(self, pieces: Sequence[Any]) -> Any:
        (expression, condition), *rest = pieces
        if not rest:
            return self.value(expression)
        holds = self._holds(condition)
        within, beyond = (
            _Walk(self.ops, {s: self.ops.only_where(mask, x) for s, x in self.symbols.items()}, self.ahead)
            for mask in (holds, self._holds(~condition))
        )
        return self.ops.select(holds, within.value(expression), beyond._pieces(rest))


def _plain(expression: Any) -> Any:
    """In the few functions that `_Walk` knows, and in forms that stay finite."""
    sympy = require("sympy")

    def sinc(x: Any) -> Any:
        series = sum((-(x**2)) ** n / sympy.factorial(2 * n + 1) for n in range(6))
        return sympy.Piecewise((series, 16 * x**2 < 1), (sympy.sin(x) / x, True))

    def tanh(x: Any) -> Any:
        return sympy.Piecewise(
            (2 / (1 + sympy.exp(-2 * x)) - 1, x >= 0), (1 - 2 / (1 + sympy.exp(2 * x)), True)
        )

    def size(x: Any) -> Any:
        return sympy.Piecewise((x, x >= 0), (-x, True))

    def step(x: Any, *_: Any) -> Any:
        return sympy.Piecewise((1, x >= 0), (0, True))

    def extreme(better: Callable[[Any, Any], Any]) -> Callable[..., Any]:
        return lambda *terms: reduce(lambda a, b: sympy.Piecewise((a, better(a, b)), (b, True)), terms)

    forms = {sympy.sinc: sinc, sympy.tanh: tanh, sympy.Abs: size, sympy.Heaviside: step}
    forms |= {sympy.Max: extreme(operator.ge), sympy.Min: extreme(operator.le)}
    return expression.replace(lambda node: type(node) in forms, lambda node: forms[type(node)](*node.args))


class Formula(WeightFunction):
    def __init__(self, expression: Any, symbols: Sequence[Any], radius: float) -> None:
        sympy, weight = require("sympy"), _plain(expression)
        if weight.subs(symbols[0], 0).has(sympy.nan, sympy.zoo, sympy.oo):
            raise ValueError(
                "weight is not a number at distance 0; with parameters, write 0/0 with sinc or Piecewise"
            )
        super().__init__(radius, len(symbols) - 1)
        self._symbols = symbols
        self._terms = [weight, *(weight.diff(symbol) for symbol in symbols)]

    def evaluate(self, ops: Arithmetic, step: int, inputs: Sequence[Any], derivatives: bool) -> list[Any]:
        terms = self._terms if derivatives else self._terms[:1]
        distance = ops.infix("+", inputs[0], ops.number(_LEAST_DISTANCE))
        ahead = 1 - _AHEAD[ops.dtype] if step > 0 else 1 + _AHEAD[ops.dtype]
        soon = ops.infix("*", distance, ops.number(ahead))
        own, seen = (dict(zip(self._symbols, (x, *inputs[1:]), strict=True)) for x in (distance, soon))
        if max(step, 1 - step) <= self.radius:
            return [*map(_Walk(ops, own, seen).value, terms)]
        reached = ops.infix("<", soon, ops.number(self.radius))
        walk = _Walk(ops, {symbol: ops.only_where(reached, x) for symbol, x in own.items()}, seen)
        return [ops.select(reached, walk.value(term), ops.number(0.0)) for term in terms]
