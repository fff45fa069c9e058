"""A kernel as a function: it allocates and returns its outputs, and takes part in autograd."""

from __future__ import annotations

import inspect
import keyword
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

from rtkernels.runtime.arrays import FLOATS, Array

if TYPE_CHECKING:
    from rtkernels.lab._kernel import Kernel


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


class Function:
    """See `Kernel.function`."""

    def __init__(
        self, kernel: Kernel, rules: Mapping[str, Any], launch: Sequence[Any], backward: Any
    ) -> None:
        self.name = self.__name__ = kernel.name
        self._kernel, self._backward = kernel, backward
        parameters = {parameter.name: parameter for parameter in kernel._parameters}
        _expect_known(f"a rule of {self.name}", list(rules), list(parameters))
        self._inputs = [name for name in parameters if name not in rules]
        self._outputs = kernel._written
        for name in kernel._pointers:
            if name in self._outputs and (name not in rules or parameters[name].dtype is None):
                raise TypeError(
                    f"{self.name} writes {name}, which needs a type and a shape: {name}=lambda ...: shape. "
                    "An input's pointer must be const."
                )
            if name in rules and name not in self._outputs:
                raise TypeError(
                    f"{name} is a const pointer, so {self.name} takes it as an input, with no rule"
                )
        self._rules = {name: (rule, _needs(rule)) for name, rule in rules.items()}
        self._launch = [(rule, _needs(rule)) for rule in launch]
        known = list(self._inputs)
        for name, (_, needs) in self._rules.items():
            _expect_known(f"the rule for {name}", needs, known)
            known.append(name)
        _expect_known("the launch shape", [name for _, needs in self._launch for name in needs], known)
        self._floats = [n for n in self._inputs if parameters[n].pointer and parameters[n].dtype in FLOATS]
        self._backward_needs, self._differentiable = self._read_backward(list(parameters))
        kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
        names = [f"{name}_" if keyword.iskeyword(name) else name for name in self._inputs]
        self.__signature__ = inspect.Signature([inspect.Parameter(name, kind) for name in names])

    def _read_backward(self, parameters: list[str]) -> tuple[list[str], list[str]]:
        """The names that it takes, and the inputs that it gives a gradient."""
        backward = self._backward
        if backward is None:
            return [], []
        written = getattr(backward, "_written", None) or getattr(backward, "_outputs", None)
        if hasattr(backward, "_parameters"):
            needs = [p.name for p in backward._parameters if p.name not in backward._written]
        else:
            needs = backward._inputs if isinstance(backward, Function) else _needs(backward)
        _expect_known("backward", needs, [*parameters, *(f"grad_{name}" for name in self._outputs)])
        if written is None:
            return needs, self._floats
        _expect_known("backward's output", written, [f"grad_{name}" for name in self._floats])
        return needs, [name.removeprefix("grad_") for name in written]

    def _run(self, inputs: Sequence[Any]) -> tuple[dict[str, Any], list[Any]]:
        """Every parameter's value, and the launch shape."""
        given = dict(zip(self._inputs, inputs, strict=True))
        arguments = self._kernel._arguments(given)
        values, dtypes = arguments.values, {p.name: p.dtype for p in arguments.kernel.parameters}

        def apply(rule: Any, needs: list[str]) -> Any:
            seen = [_Sized(x.shape, x.size) if isinstance(x, Array) else x for x in map(values.get, needs)]
            return rule(*seen) if callable(rule) else rule

        for name, rule in self._rules.items():
            given[name] = values[name] = apply(*rule)
            if name in self._outputs:
                values[name] = arguments.host.zeros(_shape(name, values[name]), str(dtypes[name]))
                given[name] = arguments.native(name)
        launch = [apply(*rule) for rule in self._launch]
        if launch[0] is None:
            launch[0] = self._kernel._default_blocks(arguments, launch[1])
        self._kernel._launch(arguments, *launch)
        return given, launch

    def _gradients(
        self, known: dict[str, Any], shapes: Mapping[str, Any], launch: list[Any]
    ) -> dict[str, Any]:
        backward = self._backward
        if backward is None:
            raise NotImplementedError(f"{self.name} has no backward; give .function() one")
        if hasattr(backward, "_parameters"):
            outputs = {f"grad_{name}": shapes[name] for name in self._differentiable}
            backward = Function(backward, outputs, launch, None)
        found = backward(*[known[name] for name in self._backward_needs])
        found = found if isinstance(found, (list, tuple)) else [found]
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


def _shape(name: str, value: Any) -> tuple[int, ...]:
    try:
        shape = tuple(map(operator.index, value if isinstance(value, (tuple, list)) else [value]))
    except TypeError:
        shape = (-1,)
    if min(shape, default=0) < 0:
        raise ValueError(f"the rule for {name} gave {value!r}; expected a shape")
    return shape


class _Apply(torch.autograd.Function):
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
        for name in wanted:
            if name not in gradients:
                raise NotImplementedError(f"the backward of {function.name} gives no grad_{name}")
        return None, *(gradients[name] if name in wanted else None for name in function._inputs)


def differentiable_positions(function: Callable[..., Any], candidates: Sequence[int]) -> tuple[int, ...]:
    """Which of these arguments the function has a gradient for."""
    if not isinstance(function, Function):
        return tuple(candidates)
    return tuple(i for i, name in enumerate(function._inputs) if name in function._differentiable)


def generic_positions(function: Callable[..., Any]) -> tuple[int, ...]:
    """The arguments that may be of any floating-point dtype."""
    if not isinstance(function, Function):
        return ()
    return tuple(i for i, name in enumerate(function._inputs) if name in function._kernel._generic)
