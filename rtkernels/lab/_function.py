"""A kernel as a function: it allocates and returns its outputs, and takes part in autograd."""

from __future__ import annotations

import inspect
import keyword
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from rtkernels.lab._launcher import Arguments, Launcher, integers
from rtkernels.runtime.arrays import FLOATS, Array
from rtkernels.testing.calls import listed


class _Sized(NamedTuple):
    """What a rule sees of an array, whichever library it is from."""

    shape: tuple[int, ...]
    size: int


def _needs(rule: Any) -> list[str]:
    """The names that a rule or a backward function asks for."""
    parameters = inspect.signature(rule).parameters.values() if callable(rule) else ()
    return [p.name for p in parameters if p.default is p.empty]


def _expect_known(what: str, names: Sequence[str], known: Sequence[str]) -> None:
    for name in names:
        if name not in known:
            raise TypeError(f"{what} asks for {name!r}; expected some of {', '.join(known)}")


def _check_rules(kernel: Launcher, rules: Mapping[str, Any], launch: Sequence[Any]) -> None:
    """Each output has a rule and no input array has. A rule sees the inputs and the rules before it."""
    names = [parameter.name for parameter in kernel._parameters]
    _expect_known(f"a rule of {kernel.name}", list(rules), names)
    for name, parameter in zip(names, kernel._parameters, strict=True):
        if name in kernel._written and (name not in rules or parameter.dtype is None):
            raise TypeError(
                f"{kernel.name} writes {name}, which needs a type and a shape: {name}=lambda ...: shape. "
                "An input's pointer must be const."
            )
        if parameter.pointer and parameter.const and name in rules:
            raise TypeError(f"{name} is a const pointer, so {kernel.name} takes it as an input, with no rule")
    known = [name for name in names if name not in rules]
    for name, rule in rules.items():
        _expect_known(f"the rule for {name}", _needs(rule), known)
        known.append(name)
    _expect_known("the launch shape", [name for rule in launch for name in _needs(rule)], known)


class Function:
    """See `Kernel.function`. `launch` holds the rules for blocks, threads and shared bytes."""

    def __init__(
        self, kernel: Launcher, rules: Mapping[str, Any], launch: Sequence[Any], backward: Any
    ) -> None:
        _check_rules(kernel, rules, launch)
        self.name = self.__name__ = kernel.name
        self._kernel, self._backward, self._outputs = kernel, backward, kernel._written
        self._inputs = [parameter.name for parameter in kernel._parameters if parameter.name not in rules]
        self._rules = {name: (rule, _needs(rule)) for name, rule in rules.items()}
        self._launch = [(rule, _needs(rule)) for rule in launch]
        self._backward_needs, self._differentiable = ([], []) if backward is None else self._read_backward()
        kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
        names = [f"{name}_" if keyword.iskeyword(name) else name for name in self._inputs]
        self.__signature__ = inspect.Signature([inspect.Parameter(name, kind) for name in names])

    def _read_backward(self) -> tuple[list[str], list[str]]:
        """The names that it takes, and the inputs that it gives a gradient."""
        backward, parameters = self._backward, self._kernel._parameters
        possible = [
            f"grad_{p.name}" for p in parameters if p.name in self._inputs and p.pointer and p.dtype in FLOATS
        ]
        if isinstance(backward, Launcher):
            gives = backward._written
            needs = [p.name for p in backward._parameters if p.name not in gives]
        elif isinstance(backward, Function):
            needs, gives = backward._inputs, backward._outputs
        else:
            needs, gives = _needs(backward), possible
        _expect_known(
            "backward", needs, [*(p.name for p in parameters), *(f"grad_{n}" for n in self._outputs)]
        )
        _expect_known("backward's output", gives, possible)
        return needs, [name.removeprefix("grad_") for name in gives]

    @property
    def _gradient_positions(self) -> tuple[int, ...]:
        return tuple(i for i, name in enumerate(self._inputs) if name in self._differentiable)

    @property
    def _generic_positions(self) -> tuple[int, ...]:
        """Of the arguments that may be of any floating-point dtype."""
        return tuple(i for i, name in enumerate(self._inputs) if name in self._kernel._generic)

    def _run(self, inputs: Sequence[Any]) -> tuple[dict[str, Any], list[Any]]:
        """Every parameter's value, and the launch shape."""
        given = dict(zip(self._inputs, inputs, strict=True))
        arguments = Arguments(self._kernel, given)
        values, dtypes = arguments.values, {p.name: p.dtype for p in arguments.kernel.parameters}

        def apply(rule: Any, needs: list[str]) -> Any:
            seen = [_Sized(x.shape, x.size) if isinstance(x, Array) else x for x in map(values.get, needs)]
            return rule(*seen) if callable(rule) else rule

        for name, rule in self._rules.items():
            given[name] = values[name] = apply(*rule)
            if name in self._outputs:
                if (shape := integers(values[name])) is None or min(shape, default=0) < 0:
                    raise ValueError(f"the rule for {name} gave {values[name]!r}; expected a shape")
                values[name] = arguments.host.zeros(shape, str(dtypes[name]))
                given[name] = arguments.native(name)
        launch = [apply(*rule) for rule in self._launch]
        if launch[0] is None:
            launch[0] = self._kernel._default_blocks(arguments, launch[1])
        self._kernel._launch(arguments, *launch)
        return given, launch

    def _gradients(self, known: dict[str, Any], shapes: dict[str, Any], launch: list[Any]) -> dict[str, Any]:
        backward = self._backward
        if backward is None:
            raise NotImplementedError(f"{self.name} has no backward; give .function() one")
        if isinstance(backward, Launcher):  # launched as the forward kernel was
            outputs = {f"grad_{name}": shapes[name] for name in self._differentiable}
            backward = Function(backward, outputs, launch, None)
        found = listed(backward(*[known[name] for name in self._backward_needs]))
        if len(found) != len(self._differentiable):
            raise ValueError(
                f"backward gave {len(found)} gradients; expected those of {self._differentiable}"
            )
        return dict(zip(self._differentiable, found, strict=True))

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        try:
            inputs = self.__signature__.bind(*args, **kwargs).args
        except TypeError as error:
            raise TypeError(f"{self.name}{self.__signature__}: {error}") from None
        if any(isinstance(x, Tensor) for x in inputs):
            outputs = _Apply.apply(self, *inputs)
        else:
            values, _ = self._run(inputs)
            outputs = tuple(values[name] for name in self._outputs)
        return outputs[0] if len(outputs) == 1 else outputs

    def __deepcopy__(self, memo: Any) -> Function:
        return self  # it never changes, and models that hold one get copied

    def __repr__(self) -> str:
        return f"<function {self.name}{self.__signature__} -> {', '.join(self._outputs)}>"


class _Apply(torch.autograd.Function):
    """Keeps only what the backward function asks for by name."""

    @staticmethod
    def forward(ctx: Any, function: Function, *inputs: Any) -> tuple[Tensor, ...]:
        values, ctx.launch = function._run(inputs)
        needed = {name: values[name] for name in function._backward_needs if name in values}
        ctx.function, ctx.numbers = function, {n: x for n, x in needed.items() if not isinstance(x, Tensor)}
        ctx.shapes = {name: getattr(values[name], "shape", ()) for name in function._differentiable}
        ctx.saved = [name for name in needed if name not in ctx.numbers]
        ctx.save_for_backward(*[needed[name] for name in ctx.saved])
        return tuple(values[name] for name in function._outputs)

    @staticmethod
    def backward(ctx: Any, *incoming: Tensor) -> tuple[Tensor | None, ...]:
        function: Function = ctx.function
        known = ctx.numbers | dict(zip(ctx.saved, ctx.saved_tensors, strict=True))
        known |= {f"grad_{name}": x for name, x in zip(function._outputs, incoming, strict=True)}
        gradients = function._gradients(known, ctx.shapes, ctx.launch)
        wanted = [name for name, need in zip(function._inputs, ctx.needs_input_grad[1:], strict=True) if need]
        if missing := [name for name in wanted if name not in gradients]:
            raise NotImplementedError(f"the backward of {function.name} gives no grad_{missing[0]}")
        return None, *(gradients[name] if name in wanted else None for name in function._inputs)
