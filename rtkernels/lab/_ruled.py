"""A kernel with rules for its outputs and launch shape, declared as an operator."""

from __future__ import annotations

import math
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Annotated, Any, NamedTuple

from rtkernels.lab._launcher import Arguments, Launcher, integers
from rtkernels.ops.checks import Description
from rtkernels.ops.declaration import Operator
from rtkernels.runtime.arrays import Array
from rtkernels.runtime.host import Host
from rtkernels.torch.registration import register

Rule = tuple[Any, list[str]]  # a constant or a function, and the names of the function's arguments


class _Sized(NamedTuple):
    """What a rule sees of an array, whichever library it is from."""

    shape: tuple[int, ...]
    size: int


def _sized(shape: Sequence[int]) -> _Sized:
    return _Sized(tuple(shape), math.prod(shape))


def _apply(rule: Rule, values: Mapping[str, Any]) -> Any:
    function, seen = rule[0], [values[name] for name in rule[1]]
    if not callable(function):
        return function
    try:
        return function(*seen)
    except (TypeError, AttributeError):
        # A compiler's symbolic sizes cannot do all that integers can. Using them as such fixes them.
        return function(*[_sized([*map(int, x.shape)]) if isinstance(x, _Sized) else x for x in seen])


class Ruled:
    """`inputs` are the kernel's parameters that have no rule, then `extras`, which maps names to types."""

    def __init__(
        self, kernel: Launcher, rules: Mapping[str, Rule], launch: Sequence[Rule], extras: Mapping[str, str]
    ) -> None:
        self.kernel, self._rules, self._launch = kernel, rules, launch
        self.kinds = {
            p.name: "Tensor?" if p.pointer else "Scalar[]" if p.length else "Scalar"
            for p in kernel._parameters
            if p.name not in rules
        } | dict(extras)
        self.inputs = list(self.kinds)
        self._arrays = [name for name, kind in self.kinds.items() if kind == "Tensor?"]
        # What the schema calls them, since a C name may be a keyword there.
        self.labels = {name: f"a{place}" for place, name in enumerate(self.inputs)}

    def values(self, inputs: Sequence[Any]) -> dict[str, Any]:
        """Of every parameter, as rules see them. The inputs' arrays need only a shape."""
        values = {
            name: _sized(x.shape) if kind == "Tensor?" and x is not None else x
            for (name, kind), x in zip(self.kinds.items(), inputs, strict=True)
        }
        for name, rule in self._rules.items():
            values[name] = _apply(rule, values)
            if name in self.kernel._written:
                if (shape := integers(values[name])) is None or any(size < 0 for size in shape):
                    raise ValueError(f"the rule for {name} gave {values[name]!r}; expected a shape")
                values[name] = _sized(shape)
        return values

    def launch_shape(self, values: Mapping[str, Any]) -> tuple[Any, Any, Any]:
        """Blocks, threads and shared bytes."""
        blocks, threads, shared_bytes = (_apply(rule, values) for rule in self._launch)
        return (
            self.kernel._default_blocks(values, threads) if blocks is None else blocks,
            threads,
            shared_bytes,
        )

    def run(self, inputs: Sequence[Any]) -> Arguments:
        """On torch, NumPy or CuPy arrays. The outputs are among the result's `values`."""
        arguments = Arguments(self.kernel, dict(zip(self.inputs, inputs, strict=True)), self._arrays)
        values = self.values([arguments.values[name] for name in self.inputs])
        for parameter in arguments.kernel.parameters:
            if parameter.name in self._rules:
                value, written = values[parameter.name], parameter.name in self.kernel._written
                arguments.values[parameter.name] = (
                    arguments.host.zeros(value.shape, str(parameter.dtype)) if written else value
                )
        self.kernel._launch(arguments, *self.launch_shape(values))
        return arguments

    def _infer(self, inputs: Sequence[Any]) -> Any:
        values, given = self.values(inputs), dict(zip(self.inputs, inputs, strict=True))
        device = next(x.device for x in inputs if isinstance(x, Description))
        results = [
            Description(values[p.name].shape, str(p.dtype), device)
            for p in self.kernel._specialised_for(given).parameters
            if p.name in self.kernel._written
        ]
        return results[0] if len(results) == 1 else results

    def _compute(self, host: Host, inputs: Sequence[Any]) -> Any:
        values = self.run([x.owner if isinstance(x, Array) else x for x in inputs]).values
        results = [values[name] for name in self.kernel._written]
        return results[0] if len(results) == 1 else results

    def declare(self, gradients: Callable[..., Any], **options: Any) -> Operator | None:
        """Registers it with torch, if it has arrays to take and give."""
        arrays = tuple(self.labels[name] for name in self._arrays)
        if not arrays or not (count := len(self.kernel._written)):
            return None
        # Rules are Python, which no program can carry. With a random name, none finds another kernel.
        fields = [(self.labels[name], Annotated[Any, kind]) for name, kind in self.kinds.items()]
        operator = Operator(
            f"lab_{self.kernel.name}_{os.urandom(8).hex()}",
            NamedTuple("Inputs", fields),  # type: ignore[arg-type]
            self._infer,
            returns="Tensor" if count == 1 else f"({', '.join(['Tensor'] * count)})",
            compute=self._compute,
            gradients=gradients,
            differentiable=arrays,
            transposable=False,  # a backward that works behind autograd would give zeros
            known_as={label: f"{self.kernel.name}'s argument {name}" for name, label in self.labels.items()},
            **options,
        )
        register(operator)
        return operator
