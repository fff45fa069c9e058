"""A kernel with rules for its outputs and launch shape, declared as an operator."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Annotated, Any, Literal, NamedTuple

from rtkernels.lab._launcher import Arguments, Launcher, dimensions, integers
from rtkernels.lab._reach import blocks_to_cover
from rtkernels.lab._sized import Sized, plain_sizes
from rtkernels.ops.checks import Description
from rtkernels.ops.declaration import Operator
from rtkernels.runtime.arrays import Array
from rtkernels.runtime.host import Host
from rtkernels.torch.registration import register

Rule = tuple[Any, list[str]]  # a constant or a function, and the names of the function's arguments


def _apply(rule: Rule, values: Mapping[str, Any]) -> Any:
    function, seen = rule[0], [values[name] for name in rule[1]]
    if not callable(function):
        return function
    try:
        return plain_sizes(function(*seen))
    except (TypeError, AttributeError):
        # A compiler's symbolic sizes cannot do all that integers can. Using them as such fixes them.
        fixed = [Sized([*map(int, x.shape)]) if isinstance(x, Sized) else x for x in seen]
    return plain_sizes(function(*fixed))


class Ruled:
    """`inputs` are the kernel's parameters that have no rule, then `extras`, which maps names to types.

    `too_few` is what to do with a launch that has fewer threads than an output has elements. A backward
    kernel's was chosen for other arrays, so it grows if the user left it to us, and is else refused.
    """

    def __init__(
        self,
        kernel: Launcher,
        rules: Mapping[str, Rule],
        launch: Sequence[Rule],
        extras: Mapping[str, str],
        too_few: Literal["allow", "grow", "refuse"] = "allow",
    ) -> None:
        self.kernel, self._rules, self._launch, self._too_few = kernel, rules, launch, too_few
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
            name: Sized(x.shape) if kind == "Tensor?" and x is not None else x
            for (name, kind), x in zip(self.kinds.items(), inputs, strict=True)
        }
        for name, rule in self._rules.items():
            values[name] = _apply(rule, values)
            if name in self.kernel._written:
                if (shape := integers(values[name])) is None or any(size < 0 for size in shape):
                    raise ValueError(f"the rule for {name} gave {values[name]!r}; expected a shape")
                values[name] = Sized(shape)
        return values

    def launch_shape(self, values: Mapping[str, Any]) -> tuple[Any, Any, Any]:
        """Blocks, threads and shared bytes."""
        blocks, threads, shared_bytes = (_apply(rule, values) for rule in self._launch)
        if blocks is None:
            blocks = self.kernel._default_blocks(values, threads)
        return blocks, threads, shared_bytes

    def run(self, inputs: Sequence[Any]) -> Arguments:
        """On torch, NumPy or CuPy arrays. The outputs are among the result's `values`."""
        arguments = Arguments(self.kernel, dict(zip(self.inputs, inputs, strict=True)), self._arrays)
        values = self.values([arguments.values[name] for name in self.inputs])
        for parameter in arguments.kernel.parameters:
            if parameter.name in self._rules:
                value, written = values[parameter.name], parameter.name in self.kernel._written
                arguments.values[parameter.name] = (
                    arguments.host.zeros(tuple(value.shape), str(parameter.dtype)) if written else value
                )
        blocks, threads, shared_bytes = self.launch_shape(values)
        if self._too_few != "allow":
            outputs = {name: arguments.values[name] for name in self.kernel._written}
            shape = dimensions("blocks", blocks), dimensions("threads", threads)
            blocks = blocks_to_cover(arguments.kernel, outputs, *shape, may_grow=self._too_few == "grow")
        self.kernel._launch(arguments, blocks, threads, shared_bytes)
        return arguments

    def _infer(self, inputs: Sequence[Any]) -> Any:
        values, given = self.values(inputs), zip(self.inputs, inputs, strict=True)
        dtypes = {name: x.dtype for name, x in given if isinstance(x, Description)}
        device = next(x.device for x in inputs if isinstance(x, Description))
        results = [
            Description(tuple(values[p.name].shape), str(p.dtype), device)
            for p in self.kernel._specialisations.for_arrays(dtypes).parameters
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
            re.sub(r"\W", "_", f"lab_{self.kernel.name}_{os.urandom(8).hex()}", flags=re.ASCII),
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
