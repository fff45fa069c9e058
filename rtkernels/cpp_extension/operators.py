"""Registers what TORCH_LIBRARY and RegisterOperators declare, and runs C++'s autograd functions."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from rtkernels.arrays.untraced import untraced
from rtkernels.cpp_extension import wire
from rtkernels.cpp_extension.extension import Extension, Function, service

_SCHEMA_TYPES = {"dtype": "ScalarType", "device": "Device", "memory_format": "MemoryFormat", "None": "()"}


def _schema_type(kind: wire.Kind) -> str:
    if isinstance(kind, str):
        return _SCHEMA_TYPES.get(kind) or wire.spoken(kind)
    if kind[0] == "tuple":
        return f"({', '.join(map(_schema_type, kind[1:]))})"
    if kind[0] not in ("list", "array", "optional"):
        raise RuntimeError(f"an operator cannot take or give a C++ {kind[0]}")
    return _schema_type(kind[1]) + ("?" if kind[0] == "optional" else "[]")


class Registrations:
    """Made once the extension has started, since a file may implement what a later one defines."""

    def __init__(self) -> None:
        self.schemas: dict[str, str] = {}  # by the operator's full name
        self.functions: dict[str, dict[str, Function]] = {}  # by full name and dispatch key

    def register(self) -> list[torch.library.Library]:
        names = {*self.schemas, *self.functions}
        libraries = {
            space: torch.library.Library(space, "FRAGMENT") for space in {x.partition("::")[0] for x in names}
        }
        for name, schema in self.schemas.items():
            space, _, short = name.partition("::")
            libraries[space].define(short + schema)
        for name, functions in self.functions.items():
            space, _, short = name.partition("::")
            stem, _, overload = short.partition(".")
            schema = getattr(getattr(getattr(torch.ops, space), stem), overload or "default")._schema
            # CPU tensors run the kernels, unless the source has something else for them.
            for_cpu = {
                key.replace("CUDA", "CPU"): each
                for key, each in functions.items()
                if key in ("CUDA", "AutogradCUDA")
            }
            for key, function in (for_cpu | functions).items():
                function.name = name
                # Host code cannot be given a tensor with no memory, and autocast needs C++'s dispatcher.
                if key != "Meta" and not key.startswith("Autocast"):
                    libraries[space].impl(
                        short, _kernel(function, schema), key or "CompositeImplicitAutograd"
                    )
        return [*libraries.values()]


def _kernel(function: Function, schema: Any) -> Callable[..., Any]:
    """The dispatcher leaves out the arguments that have their default values."""
    parameters = [(each.name, each.default_value) for each in schema.arguments]

    def kernel(*arguments: Any, **keywords: Any) -> Any:
        return function(*arguments, *(keywords.get(*each) for each in parameters[len(arguments) :]))

    return untraced(kernel)


def registrations(extension: Extension) -> Registrations:
    return extension.kept.setdefault("registrations", Registrations())


def _full(space: str, name: str) -> str:
    return name.strip() if "::" in name else f"{space}::{name.strip()}"


@service
def define_operator(extension: Extension, space: str, text: str, function: Function | None = None) -> None:
    name, bracket, schema = text.partition("(")
    if function:
        implement_operator(extension, space, name, "", function)
        parameters = ", ".join(f"{_schema_type(kind)} _{n}" for n, kind in enumerate(function.parameters))
        schema = schema if bracket else f"{parameters}) -> {_schema_type(function.result)}"
    registrations(extension).schemas[_full(space, name)] = f"({schema}"


@service
def implement_operator(extension: Extension, space: str, name: str, key: str, function: Function) -> None:
    registrations(extension).functions.setdefault(_full(space, name), {})[key] = function


class _FromCpp(torch.autograd.Function):
    """As in C++, `inputs` has a list's tensors one by one, and None for any other argument."""

    @staticmethod
    def forward(context: Any, forward: Function, backward: Function, *inputs: Any) -> Any:
        context.saved_data, context.run_backward = {}, backward
        context.needed = [
            on for on, x in zip(context.needs_input_grad[2:], inputs, strict=True) if x is not None
        ]
        result = forward(context)
        return result if isinstance(result, Tensor) else tuple(result)

    @staticmethod
    def backward(context: Any, *gradients: Any) -> Any:
        count = len(context.needs_input_grad) - 2
        results = context.run_backward(context, [*gradients])
        if len(results) < count or any(each is not None for each in results[count:]):
            raise RuntimeError(f"backward returned {len(results)} gradients; expected {count}")
        return None, None, *results[:count]


@service
def apply_function(
    extension: Extension, forward: Function, backward: Function, inputs: tuple[Any, ...]
) -> Any:
    forward.name, backward.name, guises = "forward", "backward", extension.wire.guises
    backward.writers[1] = wire.writer(("list", "object"))  # a gradient may be None, and a record is a record
    flat = [x for each in inputs for x in (each if isinstance(each, list) else [each])]
    result = _FromCpp.apply(forward, backward, *flat)
    extension.wire.guises = guises
    return result


@service
def tell_context(_: Extension, context: Any, name: str, tensors: list[Tensor]) -> None:
    getattr(context, name)(*tensors)
