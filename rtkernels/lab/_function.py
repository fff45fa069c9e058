"""A kernel as a function: it allocates and returns its outputs, and takes part in autograd."""

from __future__ import annotations

import inspect
import keyword
from collections.abc import Mapping, Sequence
from typing import Any, Generic, NoReturn

import numpy as np
import torch
from torch import Tensor
from torch.fx import Proxy
from typing_extensions import NamedTuple

from rtkernels.lab._compiled import REAL_OF, dtype_name
from rtkernels.lab._launcher import Launcher, dimensions
from rtkernels.lab._ruled import Rule, Ruled
from rtkernels.ops.arguments import Sizes, T
from rtkernels.ops.checks import Description
from rtkernels.ops.declaration import Backward, Operator
from rtkernels.runtime import route
from rtkernels.runtime.arrays import FLOATS
from rtkernels.torch import binding
from rtkernels.torch.bridge import has_kernels
from rtkernels.torch.registration import register
from rtkernels.verify.calls import listed

_INEXACT = (*FLOATS, *REAL_OF)  # the dtypes that can have a gradient


class _MissingArgs(NamedTuple, Generic[T]):
    incoming: T
    shape: Sizes
    dtype: str
    message: str


def _refuse(host: Any, args: _MissingArgs[Any]) -> NoReturn:
    raise NotImplementedError(args.message)


# Stands for a missing gradient. A compiler traces backward in advance, so the error must wait until it runs.
_NO_GRADIENT = Operator[_MissingArgs[Any]](
    "lab_no_gradient",
    _MissingArgs,
    lambda args: Description(args.shape, args.dtype, args.incoming.device),
    compute=_refuse,
)
register(_NO_GRADIENT)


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


def _plain(argument: Any) -> Any:
    """Python's numbers in place of NumPy's, and a tuple in place of a list."""
    if isinstance(argument, (np.generic, np.ndarray)):
        argument = argument.tolist()
    return tuple([_plain(x) for x in argument]) if isinstance(argument, (list, tuple)) else argument


def _given(name: str) -> Rule:
    return lambda sizes: sizes, [name]


class Function:
    """See `Kernel.function`. `launch` holds the rules for blocks, threads and shared bytes."""

    __module__ = "rtkernels.lab"  # the name that pickles store

    def __init__(
        self,
        kernel: Launcher,
        rules: Mapping[str, Any],
        launch: Sequence[Any],
        backward: Any,
        is_backward: bool = False,
    ) -> None:
        _check_rules(kernel, rules, launch)
        self.name = self.__name__ = kernel.name
        self._kernel, self._backward, self._outputs = kernel, backward, kernel._written
        self._inputs = [parameter.name for parameter in kernel._parameters if parameter.name not in rules]
        self._rules = {name: (rule, _needs(rule)) for name, rule in rules.items()}
        self._launch = [(rule, _needs(rule)) for rule in launch]
        self._backward_needs, self._differentiable = ([], []) if backward is None else self._read_backward()
        self._ruled = Ruled(kernel, self._rules, self._launch, {}, "grow" if is_backward else "allow")
        self._backward_function = backward._as_backward() if isinstance(backward, Function) else backward
        self._operator = self._declare()
        self._backward_operator = self._declare_backward() if isinstance(backward, Launcher) else None
        kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
        names = [f"{name}_" if keyword.iskeyword(name) else name for name in self._inputs]
        self.__signature__ = inspect.Signature([inspect.Parameter(name, kind) for name in names])

    def _as_backward(self) -> Function:
        """The default launch suits only the first output, and a later gradient may be larger."""
        rules, launch = {name: x for name, (x, _) in self._rules.items()}, [x for x, _ in self._launch]
        if launch[0] is not None or len(self._outputs) < 2:
            return self
        return Function(self._kernel, rules, launch, self._backward, is_backward=True)

    def _read_backward(self) -> tuple[list[str], list[str]]:
        """The names that it takes, and the inputs that it gives a gradient."""
        backward, parameters = self._backward, self._kernel._parameters
        generic = self._kernel._generic
        inexact = [p.name for p in parameters if p.pointer and (p.dtype in _INEXACT or p.name in generic)]
        possible = [f"grad_{name}" for name in inexact if name in self._inputs]
        if isinstance(backward, Launcher):
            gives = backward._written
            needs = [p.name for p in backward._parameters if p.name not in gives]
        elif isinstance(backward, Function):
            needs, gives = backward._inputs, backward._outputs
        else:
            needs, gives = _needs(backward), possible
        offered = [*(p.name for p in parameters), *(f"grad_{name}" for name in self._outputs)]
        _expect_known("backward", needs, offered)
        _expect_known("backward's output", gives, possible)
        return needs, [name.removeprefix("grad_") for name in gives]

    def _declare(self) -> Operator | None:
        """Autograd keeps only what the backward function asks for by name."""
        unread = [label for name, label in self._ruled.labels.items() if name not in self._backward_needs]
        read = tuple(place for place, name in enumerate(self._outputs) if name in self._backward_needs)
        return self._ruled.declare(self._gradients, unread=lambda needs: unread, reads_results=read)

    def _declare_backward(self) -> Operator | None:
        """A backward kernel is told its outputs' shapes, and how the forward one was launched."""
        kernel = self._backward
        rules = {name: _given(f"shape of {name}") for name in kernel._written}
        launch = [_given("the blocks"), _given("the threads"), (lambda sizes: sizes[0], ["the shared bytes"])]
        extras = {needs[0]: "SymInt[]" for _, needs in (*rules.values(), *launch)}
        # It may read no array, so an incoming gradient says where it runs.
        extras["the device"] = "Tensor?"
        ruled = Ruled(kernel, rules, launch, extras, "grow" if self._launch[0][0] is None else "refuse")

        def gradients(*_: Any) -> NoReturn:
            raise NotImplementedError(f"{kernel.name} has no backward; give .function() one")

        return ruled.declare(gradients, unread=lambda needs: ruled.labels.values())

    @property
    def _gradient_positions(self) -> tuple[int, ...]:
        return tuple(i for i, name in enumerate(self._inputs) if name in self._differentiable)

    @property
    def _generic_positions(self) -> tuple[int, ...]:
        """Of the arguments that may be of any floating-point dtype."""
        return tuple(i for i, name in enumerate(self._inputs) if name in self._kernel._generic)

    def _is_written_for(self, dtype: torch.dtype) -> bool:
        """`scalar_t` stands for any dtype, but a template may well be meant for float and double alone."""
        backward = self._backward._kernel if isinstance(self._backward, Function) else self._backward
        kernels = [x._specialisations for x in (self._kernel, backward) if isinstance(x, Launcher)]
        return all(x.compiles_for(dtype_name(dtype)) for x in kernels if x.is_template)

    def _run_backward(self, backward: Backward, incoming: Sequence[Any], inputs: Sequence[Any]) -> Any:
        values = self._ruled.values(inputs)
        known = values | dict(zip(self._inputs, inputs, strict=True))
        known |= {self._outputs[place]: result for place, result in backward.results.items()}
        known |= {f"grad_{name}": x for name, x in zip(self._outputs, incoming, strict=True)}
        arguments = [known[name] for name in self._backward_needs]
        if self._backward_operator is None:
            return self._backward_function(*arguments)
        blocks, threads, shared_bytes = self._ruled.launch_shape(values)
        shapes = [tuple(getattr(values[name], "shape", ())) for name in self._differentiable]
        launch = dimensions("blocks", blocks), dimensions("threads", threads), (shared_bytes,)
        plain = [_plain(x) for x in arguments]
        operator = self._backward_operator
        return backward.call(operator, operator.arguments(*plain, *shapes, *launch, incoming[0].detach()))

    def _gradients(self, backward: Backward, incoming: Any, inputs: Sequence[Any]) -> dict[str, Any]:
        incoming, found = listed(incoming), {}
        problem = f"{self.name} has no backward; give .function() one"
        if self._backward is not None:
            given = listed(self._run_backward(backward, incoming, inputs))
            names = self._differentiable
            if len(given) != len(names):  # a template's array may have turned out to hold integers
                arrays = [(name, inputs[self._inputs.index(name)]) for name in names]
                names = [name for name, x in arrays if x is None or backward.describe(x).dtype in _INEXACT]
            if len(given) != len(names):
                raise ValueError(f"backward gave {len(given)} gradients; expected those of {names}")
            found = dict(zip(names, given, strict=True))
        wanted = {}
        for (name, label), x in zip(self._ruled.labels.items(), inputs, strict=True):
            if label in backward.needs and name in found:
                wanted[label] = found[name]
            elif label in backward.needs:
                message = f"the backward of {self.name} gives no grad_{name}" if found else problem
                like = backward.describe(x)
                missing = _MissingArgs(incoming[0], tuple(like.shape), like.dtype, message)
                wanted[label] = backward.call(_NO_GRADIENT, missing)
        return wanted

    def _number(self, name: str, given: Any) -> Any:
        """As an operator takes it."""
        if isinstance(given, Tensor):
            if torch.jit.is_tracing() or (given.requires_grad and torch.is_grad_enabled()):
                raise TypeError(
                    f"{self.name}, argument {name}: a number has no gradient, and a trace would freeze it; "
                    "give it a rule, or make the parameter a pointer"
                )
            return given.item() if self._ruled.kinds[name] == "Scalar" else tuple(given.tolist())
        if isinstance(given := _plain(given), complex) and self._ruled.kinds[name] != "Scalar":
            return given.real, given.imag  # cuComplex is float2
        return given

    def _autocast(self, inputs: list[Any], device_type: str) -> list[Any]:
        """Converts before the operator, where autograd sees it."""
        given = list(zip(self._inputs, inputs, strict=True))
        dtypes = {name: str(x.dtype).removeprefix("torch.") for name, x in given if isinstance(x, Tensor)}
        casts = self._kernel._autocast(dtypes, device_type)
        return [x.to(getattr(torch, casts[name])) if name in casts else x for name, x in given]

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if kwargs or len(args) != len(self._inputs):
            try:
                args = self.__signature__.bind(*args, **kwargs).args
            except TypeError as error:
                raise TypeError(f"{self.name}{self.__signature__}: {error}") from None
        given = list(zip(self._inputs, args, strict=True))
        pointers = self._kernel._pointers
        tensors = [x for name, x in given if name in pointers and isinstance(x, (Tensor, Proxy))]
        if not tensors or self._operator is None:
            arguments = self._ruled.run(args)
            outputs = tuple(arguments.native(name) for name in self._outputs)
            return outputs[0] if len(outputs) == 1 else outputs
        if isinstance(tensors[0], Tensor) and not has_kernels(tensors[0]):
            raise ValueError(f"{self.name} got a tensor on {tensors[0].device}; expected the CPU or CUDA")
        inputs = [x if name in pointers else self._number(name, x) for name, x in given]
        if isinstance(tensors[0], Tensor):
            inputs = self._autocast(inputs, tensors[0].device.type)
        # It has no other backend.
        results = binding.call_on(route.DEFAULT, self._operator, self._operator.arguments(*inputs))
        return results if self._operator.single else tuple(results)

    def __getstate__(self) -> dict[str, Any]:
        return {name: vars(self)[name] for name in ("_kernel", "_rules", "_launch", "_backward")}

    def __setstate__(self, state: Mapping[str, Any]) -> None:
        """Declares it anew, since an operator belongs to its process."""
        rules = {name: rule for name, (rule, _) in state["_rules"].items()}
        launch = [rule for rule, _ in state["_launch"]]
        Function.__init__(self, state["_kernel"], rules, launch, state["_backward"])

    def __deepcopy__(self, memo: Any) -> Function:
        return self  # it never changes, and models that hold one get copied

    def __repr__(self) -> str:
        return f"<function {self.name}{self.__signature__} -> {', '.join(self._outputs)}>"
