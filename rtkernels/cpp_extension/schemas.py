"""torch's operators as C++ calls them: everything by position, outputs first, and options as one argument."""

from __future__ import annotations

from functools import cache
from typing import Any, NamedTuple

import torch

from rtkernels.cpp_extension.private import dispatcher_operator_names

OPTIONS = "TensorOptions"
_OPTIONS_AFTER_DTYPE = ("layout", "device", "pin_memory")


class Parameter(NamedTuple):
    name: str
    kind: str  # as the schema has it, such as "List[int]", and without "Optional"
    is_optional: bool
    is_required: bool
    is_keyword: bool


class Overload(NamedTuple):
    operator: Any
    parameters: list[Parameter]
    positional: list[str]  # the names of those that Python passes by position, in the schema's order


@cache
def _overload_names() -> dict[str, list[str]]:
    """The dispatcher's. `torch.ops.aten` also has TorchScript's, such as one that adds two integers."""
    found: dict[str, list[str]] = {}
    for full in sorted(dispatcher_operator_names()):
        if full.startswith("aten::"):
            name, _, overload = full[6:].partition(".")
            found.setdefault(name, []).append(overload or "default")
    return found


def _parameter(argument: Any, has_options: bool) -> Parameter:
    kind = str(argument.real_type).replace("SymInt", "int")
    if is_optional := kind.startswith("Optional["):
        kind = kind[9:-1]
    kind = OPTIONS if has_options and argument.name == "dtype" else kind
    return Parameter(argument.name, kind, is_optional, not argument.has_default_value(), argument.kwarg_only)


@cache
def overloads(name: str, is_method: bool) -> list[Overload]:
    """Empty if torch has no such operator. A method's first parameter is its tensor."""
    stem, found = name.removesuffix("_out"), []
    for overload in _overload_names().get(stem, ()):
        operator = getattr(getattr(torch.ops.aten, stem), overload)
        arguments = operator._schema.arguments
        outputs = [x.name for x in arguments if x.kwarg_only and x.alias_info and x.alias_info.is_write]
        has_options = {x.name for x in arguments} >= {"dtype", *_OPTIONS_AFTER_DTYPE}
        kept = [
            _parameter(x, has_options)
            for x in arguments
            if not (has_options and x.name in _OPTIONS_AFTER_DTYPE)
        ]
        parameters = sorted(kept, key=lambda x: not (x.name in outputs or (is_method and x.name == "self")))
        fits = bool(outputs) == (stem != name) and not any("Dimname" in x.kind for x in kept)
        if fits and parameters and (not is_method or parameters[0].kind == "Tensor"):
            found.append(Overload(operator, parameters, [x.name for x in kept if not x.is_keyword]))
    return found
