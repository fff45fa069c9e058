"""Runs the calls that host code makes of torch's operators."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from rtkernels.cpp_extension import gpu, schemas, wire
from rtkernels.cpp_extension.extension import Extension, service
from rtkernels.cpp_extension.wire import Options

# A call that has done only these to its arguments can be started again.
_REPEATABLE = ("zero_", "fill_", "resize_", "resize_as_", "copy_")
_NO_FIT = object()
# By a schema's type: the Python types that fit it, and then how C++ would convert another number to it.
_FITS: dict[str, tuple[Any, Callable[[Any], Any] | None]] = {
    "Tensor": (Tensor, None),
    "int": (int, int),
    "float": (float, float),
    "bool": (bool, bool),
    "number": (int | float, None),
    "str": (str, None),
    "ScalarType": (torch.dtype, None),
    "MemoryFormat": (torch.memory_format, None),
    "Layout": (torch.layout, None),
    schemas.OPTIONS: (Options | torch.dtype, None),
}


def _fitted(kind: str, value: Any, converts: bool) -> Any:
    if kind.startswith("List["):
        inner = kind[5:-1].removeprefix("Optional[").rstrip("]")
        items = [_fitted(inner, each, converts) for each in (value if isinstance(value, list) else [value])]
        return _NO_FIT if any(each is _NO_FIT for each in items) else items
    types, convert = _FITS.get(kind, ((), None))
    if isinstance(value, types) and not (kind == "int" and isinstance(value, bool)):
        return value
    if kind == "ScalarType" and isinstance(value, Options):
        return value.dtype
    return convert(value) if converts and convert and isinstance(value, int | float) else _NO_FIT


def _bound(overload: schemas.Overload, arguments: tuple[Any, ...], converts: bool) -> dict[str, Any] | None:
    parameters = overload.parameters
    values: dict[str, Any] = {}
    if len(arguments) > len(parameters) or any(each.is_required for each in parameters[len(arguments) :]):
        return None
    for parameter, value in zip(parameters, arguments, strict=False):
        is_braces = isinstance(value, list) and not value and not parameter.kind.startswith("List")
        if (value is None or is_braces) and (parameter.is_optional or parameter.kind == "Tensor"):
            values[parameter.name] = None
        elif (fitted := _fitted(parameter.kind, value, converts)) is _NO_FIT:
            return None
        else:
            values[parameter.name] = fitted
    return values


def device_for(extension: Extension, options: Options) -> torch.device:
    """The real device for one that host code names. What it is told of the result is what it asked for."""
    extension.wire.guises = -bool(options.device_type)
    if not options.device_type:
        return torch.device("cpu")
    device = extension.device()
    return (
        torch.device("cuda", options.device_index)
        if device.index is not None and options.device_index is not None
        else device
    )


def _note(extension: Extension, has_effects: bool = False) -> None:
    extension.wire.shared[wire.QUESTIONS] += 1
    extension.has_effects |= has_effects


def _call(extension: Extension, name: str, is_method: bool, arguments: tuple[Any, ...]) -> Any:
    overloads = schemas.overloads(name, is_method)
    if isinstance(arguments[0], Options):  # torch 0.4 wrote zeros(x.type(), sizes)
        arguments = (*arguments[1:], arguments[0])
    fitting = ((x, _bound(x, arguments, converts)) for converts in (False, True) for x in overloads)
    overload, values = next(((x, values) for x, values in fitting if values is not None), (None, {}))
    if overload is None:
        given = ", ".join(type(each).__name__ for each in arguments)
        known = "".join(f"\n  {each.operator._schema}" for each in overloads)
        raise RuntimeError(f"torch has no `{name}` that takes ({given}). It has:{known or ' none'}")
    _note(extension, name.endswith(("_", "_out")) and name not in _REPEATABLE)
    if isinstance(mask := values.get("mask"), Tensor) and mask.dtype == torch.uint8:  # as before torch 1.2
        values["mask"] = mask.bool()
    options = Options()
    if any(each.kind == schemas.OPTIONS for each in overload.parameters):
        given_options = values.pop("dtype", None)
        options = given_options if isinstance(given_options, Options) else Options(given_options)
        values |= {"dtype": options.dtype, "pin_memory": bool(options.pinned and gpu.count())}
        if options.device_type is not None or not any(isinstance(each, Tensor) for each in arguments):
            values["device"] = device_for(extension, options)
        if options.memory_format and overload.parameters[-1].name == "memory_format":
            values["memory_format"] = options.memory_format
        if options.dtype is None and name in ("randint", "randperm", "tril_indices", "triu_indices"):
            del values["dtype"]  # their default is not None
    positional = [values.pop(key) for key in overload.positional if key in values]
    result = overload.operator(*positional, **values)
    return result.requires_grad_() if options.requires_grad else result


@service
def function(extension: Extension, name: str, *arguments: Any) -> Any:
    return _call(extension, name, False, arguments)


@service
def method(extension: Extension, name: str, *arguments: Any) -> Any:
    return _call(extension, name, True, arguments)


@service
def to(extension: Extension, tensor: Tensor, *arguments: Any) -> Tensor:
    _note(extension)
    keywords: dict[str, Any] = {}
    flags, record = ["non_blocking", "copy"], extension.held.hold(tensor)
    extension.wire.guises = -record.as_cuda
    for each in arguments:
        if isinstance(each, Tensor):
            as_cuda = not each.is_cpu or extension.held.hold(each).as_cuda
            each = Options(each.dtype, int(as_cuda), each.device.index)
        elif isinstance(each, str):
            each = Options(None, int(torch.device(each).type == "cuda"), torch.device(each).index)
        if isinstance(each, Options):
            if (
                each.device_type
                and extension.gpu == -1
                and not extension.disguised
                and not extension.has_effects
            ):
                extension.gpu = gpu.current()  # the source takes CPU tensors, and moves them itself
            keywords |= {"dtype": each.dtype} if each.dtype else {}
            keywords |= {"device": device_for(extension, each)} if each.device_type is not None else {}
        elif isinstance(each, torch.dtype | torch.memory_format):
            keywords[type(each).__name__] = each
        elif each is not None:
            keywords[flags.pop(0)] = bool(each)
    if tensor.is_cpu and record.as_cuda != bool(extension.wire.guises):
        keywords["copy"] = True  # as a move between devices would
    return tensor.to(**keywords)


def _index(indices: Any) -> tuple[Any, ...]:
    """C++ spells an ellipsis as "..." too."""
    return tuple(
        ... if isinstance(x, str) else x for x in (indices if isinstance(indices, list) else [indices])
    )


@service
def index(extension: Extension, tensor: Tensor, indices: Any) -> Tensor:
    _note(extension)
    return tensor[_index(indices)]


@service
def index_put(
    extension: Extension, tensor: Tensor, indices: Any, values: Any, accumulate: bool = False
) -> None:
    _note(extension, has_effects=True)
    if accumulate:
        tensor.index_put_(_index(indices), values, accumulate=True)
    else:
        tensor[_index(indices)] = values


@service
def arithmetic(extension: Extension, name: str, *operands: Any) -> Tensor:
    _note(extension, has_effects=name.startswith("i") and name != "invert")
    return getattr(operator, f"__{name}__")(*operands)


@service
def tensor_of(extension: Extension, values: Any, options: Options) -> Tensor:
    device = device_for(extension, options)
    return torch.tensor(values, dtype=options.dtype, device=device, requires_grad=bool(options.requires_grad))


@service
def is_dense(_: Extension, tensor: Tensor) -> bool:
    return tensor.permute(
        sorted(range(tensor.ndim), key=tensor.stride().__getitem__, reverse=True)
    ).is_contiguous()


@service
def suggested_format(_: Extension, tensor: Tensor, exact: bool) -> torch.memory_format:
    """Channels last if the strides are in that order, and not in the usual one too."""
    layout = {4: torch.channels_last, 5: torch.channels_last_3d}.get(tensor.ndim)
    strides = [tensor.stride(axis) for axis in (0, *range(2, tensor.ndim), 1)] if layout else []
    ordered = strides == sorted(strides, reverse=True) and not tensor.is_contiguous() and 0 not in strides
    fits = layout and ordered and (not exact or tensor.is_contiguous(memory_format=layout))
    return layout if layout and fits else torch.contiguous_format


@service
def named_device(_: Extension, name: str) -> torch.device:
    return torch.device(name)


@service
def grad_mode(extension: Extension, enabled: bool | None = None) -> bool:
    if enabled is not None:
        extension.grad_mode = torch.is_grad_enabled() if extension.grad_mode is None else extension.grad_mode
        torch.set_grad_enabled(enabled)
    return torch.is_grad_enabled()


@service
def is_deterministic(_: Extension) -> bool:
    return torch.are_deterministic_algorithms_enabled()


@service
def alert_not_deterministic(_: Extension, name: str) -> None:
    if (
        torch.are_deterministic_algorithms_enabled()
        and not torch.is_deterministic_algorithms_warn_only_enabled()
    ):
        raise RuntimeError(f"{name} does not have a deterministic implementation")
