"""A weight function with parameters, evaluated as it is written on the CPU, in CUDA and in the reference.

Its parameters change from call to call, so it cannot be fitted with polynomials beforehand (_profile.py).
SymPy gives the derivatives. One walk over an expression serves three kinds of number, each an `_Arithmetic`.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Mapping, Sequence
from functools import reduce
from typing import Any

import torch
from torch import Tensor

from rtkernels.lab._display import require

_FUNCTIONS = "exp", "log", "sin", "cos"
_LEAST_DISTANCE = 1e-18  # added to each, which keeps log(d) and d**s / d finite
# At a corner a pixel takes the piece that the sample is moving into: conditions look this share ahead.
_AHEAD = {"float32": 2.0**-21, "float64": 2.0**-50}
_INFIX = {"+": operator.add, "*": operator.mul, "/": operator.truediv, "&": operator.and_, "|": operator.or_}
_INFIX |= {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}
_INFIX |= {"==": operator.eq, "!=": operator.ne}


class _Arithmetic:
    """Of CUDA C's text."""

    def number(self, x: float) -> Any:
        return f"real({x!r})"

    def infix(self, symbol: str, a: Any, b: Any) -> Any:
        return f"({a} {symbol} {b})"

    def call(self, name: str, *arguments: Any) -> Any:
        return f"{name}({', '.join(arguments)})"

    def select(self, condition: Any, chosen: Any, otherwise: Any) -> Any:
        return f"({condition} ? {chosen} : {otherwise})"

    def only_where(self, condition: Any, x: Any) -> Any:
        """x, as an input of a piece that holds under the condition."""
        return x


class _Traced(_Arithmetic):
    def __init__(self, like: Any) -> None:
        from rtkernels.runtime.cpu import simd

        self.simd, self.like = simd, like

    def number(self, x: float) -> Any:
        return self.simd.constant(x, self.like.dtype, self.like.lanes)

    def infix(self, symbol: str, a: Any, b: Any) -> Any:
        return _INFIX[symbol](a, b)

    def call(self, name: str, *arguments: Any) -> Any:
        if name == "exp" and self.like.dtype == "float32":  # that series holds up to where float32 ends
            return self.select(arguments[0] > 88.0, math.inf, self.simd.exp_of_nonpositive(arguments[0]))
        return self.simd.intrinsic(name, *arguments)

    def select(self, condition: Any, chosen: Any, otherwise: Any) -> Any:
        return self.simd.select(condition, chosen, otherwise)


class _Torch(_Arithmetic):
    def __init__(self, like: Tensor) -> None:
        self.like = like

    def number(self, x: float) -> Any:
        return self.like.new_full((), x)

    def infix(self, symbol: str, a: Any, b: Any) -> Any:
        return _INFIX[symbol](a, b)

    def call(self, name: str, *arguments: Any) -> Any:
        return getattr(torch, name)(*arguments)

    def select(self, condition: Any, chosen: Any, otherwise: Any) -> Any:
        return torch.where(condition, chosen, otherwise)

    def only_where(self, condition: Any, x: Any) -> Any:
        return torch.where(
            condition, x, x.detach()
        )  # or a NaN from outside the piece would reach x's gradient


class _Walk:
    """`symbols` are the inputs, and `ahead` are those that conditions see."""

    def __init__(self, arithmetic: _Arithmetic, symbols: Mapping[Any, Any], ahead: Mapping[Any, Any]) -> None:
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
            return self.ops.infix(
                condition.rel_op, *map(_Walk(self.ops, self.ahead, self.ahead).value, condition.args)
            )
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


class Formula:
    """Has `Profile`'s methods, which here take the parameters too."""

    def __init__(self, expression: Any, symbols: Sequence[Any], radius: float) -> None:
        sympy, weight = require("sympy"), _plain(expression)
        if weight.subs(symbols[0], 0).has(sympy.nan, sympy.zoo, sympy.oo):
            raise ValueError(
                "weight is not a number at distance 0; with parameters, write 0/0 with sinc or Piecewise"
            )
        self.steps, self._symbols, self._radius = (
            range(1 - math.ceil(radius), math.ceil(radius) + 1),
            symbols,
            radius,
        )
        self._terms = [weight, *(weight.diff(symbol) for symbol in symbols)]

    def _evaluate(
        self, ops: _Arithmetic, step: int, ahead: Any, inputs: Sequence[Any], terms: Any
    ) -> list[Any]:
        """`ahead` is the factor that takes a distance to where the sample is moving."""
        distance = ops.infix("+", inputs[0], ops.number(_LEAST_DISTANCE))
        soon = ops.infix("*", distance, ahead)
        own, seen = (dict(zip(self._symbols, (x, *inputs[1:]), strict=True)) for x in (distance, soon))
        if max(step, 1 - step) <= self._radius:
            return [*map(_Walk(ops, own, seen).value, terms)]
        reached = ops.infix("<", soon, ops.number(self._radius))
        walk = _Walk(ops, {symbol: ops.only_where(reached, x) for symbol, x in own.items()}, seen)
        return [ops.select(reached, walk.value(term), ops.number(0.0)) for term in terms]

    @staticmethod
    def _ahead(ops: _Arithmetic, step: int, dtype: str) -> Any:
        return ops.number(1 - _AHEAD[dtype] if step > 0 else 1 + _AHEAD[dtype])

    def traced(self, step: int, distance: Any, *parameters: Any) -> tuple[Any, ...]:
        ops, inputs = _Traced(distance), [x.spread(distance.lanes) for x in (distance, *parameters)]
        return tuple(self._evaluate(ops, step, self._ahead(ops, step, distance.dtype), inputs, self._terms))

    def cuda(self) -> str:
        ops, places, statements = _Arithmetic(), range(len(self._symbols) - 1), []
        inputs = "distance", *[f"parameters[{i}]" for i in places]
        results = "weight", "slope", *[f"by_parameter[{i}]" for i in places]
        for step in self.steps:
            ahead = ops.select("sizeof(real) == 4", *[self._ahead(ops, step, dtype) for dtype in _AHEAD])
            texts = self._evaluate(ops, step, ahead, inputs, self._terms)
            assignments = ", ".join(f"{name} = {text}" for name, text in zip(results, texts, strict=True))
            statements.append(f"if (step == {step}) {assignments};")
        return " ".join(statements)

    def in_torch(self, step: int, distance: Tensor, *parameters: Tensor) -> Tensor:
        """The weight. Its derivatives are autograd's, which makes them a check on SymPy's."""
        ops, dtype = _Torch(distance), str(distance.dtype).removeprefix("torch.")
        (weight,) = self._evaluate(
            ops, step, self._ahead(ops, step, dtype), (distance, *parameters), self._terms[:1]
        )
        return 0 * distance + weight
