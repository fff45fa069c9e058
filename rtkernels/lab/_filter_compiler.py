"""Turns a filter's weight function into CPU vector code, CUDA C and plain PyTorch.

A weight function says once how it is computed, in terms of an `Arithmetic`, and each target is one such
arithmetic. There are two kinds of weight function: `Profile` (_profile.py) and `Formula` (_formula.py).
"""

from __future__ import annotations

import math
import operator
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

_INFIX = {"+": operator.add, "-": operator.sub, "*": operator.mul, "/": operator.truediv}
_INFIX |= {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}
_INFIX |= {"==": operator.eq, "!=": operator.ne, "&": operator.and_, "|": operator.or_}


class Arithmetic(ABC):
    """On numbers of one dtype, "float32" or "float64". Functions have their names in C."""

    def __init__(self, dtype: str) -> None:
        self.dtype = dtype

    @abstractmethod
    def number(self, x: float) -> Any: ...

    @abstractmethod
    def call(self, name: str, *arguments: Any) -> Any: ...

    @abstractmethod
    def select(self, condition: Any, chosen: Any, otherwise: Any) -> Any: ...

    def infix(self, symbol: str, a: Any, b: Any) -> Any:
        return _INFIX[symbol](a, b)

    def only_where(self, condition: Any, x: Any) -> Any:
        """x, as an input of a piece that holds under the condition."""
        return x


class _CudaText(Arithmetic):
    def number(self, x: float) -> str:
        return f"real({x!r})"

    def call(self, name: str, *arguments: str) -> str:
        return f"{name}({', '.join(arguments)})"

    def select(self, condition: str, chosen: str, otherwise: str) -> str:
        return f"({condition} ? {chosen} : {otherwise})"

    def infix(self, symbol: str, a: str, b: str) -> str:
        return f"({a} {symbol} {b})"


class _CpuVectors(Arithmetic):
    def __init__(self, like: Any) -> None:
        from rtkernels.runtime.cpu import simd  # which loads Numba

        super().__init__(like.dtype)
        self.simd, self.lanes = simd, like.lanes

    def number(self, x: float) -> Any:
        return self.simd.constant(x, self.dtype, self.lanes)

    def call(self, name: str, *arguments: Any) -> Any:
        if name == "exp" and self.dtype == "float32":  # that series holds up to where float32 ends
            return self.select(arguments[0] > 88.0, math.inf, self.simd.exp_of_nonpositive(arguments[0]))
        return self.simd.fma(*arguments) if name == "fma" else self.simd.intrinsic(name, *arguments)

    def select(self, condition: Any, chosen: Any, otherwise: Any) -> Any:
        return self.simd.select(condition, chosen, otherwise)


class _Torch(Arithmetic):
    def __init__(self, like: Tensor) -> None:
        super().__init__(str(like.dtype).removeprefix("torch."))
        self.like = like

    def number(self, x: float) -> Tensor:
        return self.like.new_full((), x)

    def call(self, name: str, *arguments: Tensor) -> Tensor:
        if name == "fma":
            return arguments[0] * arguments[1] + arguments[2]
        return getattr(torch, name)(*arguments)

    def select(self, condition: Tensor, chosen: Tensor, otherwise: Tensor) -> Tensor:
        return torch.where(condition, chosen, otherwise)

    def only_where(self, condition: Tensor, x: Tensor) -> Tensor:
        """Otherwise a NaN from outside the piece would reach x's gradient."""
        return torch.where(condition, x, x.detach())


class WeightFunction(ABC):
    """At a corner a pixel takes the piece that the sample is moving into, as the built-in kernels do.

    So the pixel `step` past the one below the sample has a distance in (step - 1, step] if step > 0,
    and else in [-step, 1 - step).
    """

    def __init__(self, radius: float, parameters: int = 0) -> None:
        self.radius, self.parameters = radius, parameters
        self.steps = range(1 - math.ceil(radius), math.ceil(radius) + 1)

    @abstractmethod
    def evaluate(self, ops: Arithmetic, step: int, inputs: Sequence[Any], derivatives: bool) -> list[Any]:
        """From the distance and the parameters: the weight and, if wanted, its derivative by each."""

    def traced(self, step: int, distance: Any, *parameters: Any) -> tuple[Any, ...]:
        """For the CPU kernels."""
        inputs = [x.spread(distance.lanes) for x in (distance, *parameters)]
        return tuple(self.evaluate(_CpuVectors(distance), step, inputs, True))

    def cuda(self) -> str:
        """The body of filter.cuh's `profile`, on one line."""
        inputs = "distance", *[f"parameters[{i}]" for i in range(self.parameters)]
        results = "weight", "slope", *[f"by_parameter[{i}]" for i in range(self.parameters)]
        statements = []
        for dtype, size in (("float32", 4), ("float64", 8)):
            for step in self.steps:
                texts = self.evaluate(_CudaText(dtype), step, inputs, True)
                assigned = ", ".join(f"{name} = {text}" for name, text in zip(results, texts, strict=True))
                statements.append(f"if (sizeof(real) == {size} && step == {step}) {assigned};")
        return " ".join(statements)

    def in_torch(self, step: int, distance: Tensor, *parameters: Tensor) -> Tensor:
        """The weight. Its derivatives are autograd's, which makes them a check on the other targets'."""
        (weight,) = self.evaluate(_Torch(distance), step, (distance, *parameters), False)
        return 0 * distance + weight  # a constant too must have the distances' shape, and a gradient
