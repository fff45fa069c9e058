"""Python's half of pybind11: the functions, classes and enums of a module, and what C++ does with objects."""

from __future__ import annotations

import builtins
import importlib
import operator
import weakref
from collections.abc import Callable
from types import ModuleType
from typing import Any, ClassVar

import numpy as np
import torch

from rtkernels.arrays.untraced import untraced
from rtkernels.cpp_extension import wire
from rtkernels.cpp_extension.extension import Extension, Function, WrongArgument, service


def _is_keyword(value: Any) -> bool:
    """`py::arg` crosses as `(..., name)`, or as `(..., name, value)`."""
    return isinstance(value, tuple) and len(value) > 1 and value[0] is ...


class Overload:
    """One C++ function, with the names and defaults that `def` gave its parameters."""

    def __init__(self, function: Function, options: tuple[Any, ...]) -> None:
        keywords = [*filter(_is_keyword, options)]
        self.function, self.doc = function, next((each for each in options if isinstance(each, str)), "")
        unnamed = [f"arg{n}" for n in range(len(function.parameters) - len(keywords))]
        self.names = unnamed + [each[1] for each in keywords]
        self.defaults = {each[1]: each[2] for each in keywords if len(each) == 3}

    def __str__(self) -> str:
        parameters = (
            f"{name}: {wire.spoken(kind)}" + (f" = {self.defaults[name]!r}" if name in self.defaults else "")
            for name, kind in zip(self.names, self.function.parameters, strict=False)
        )
        return f"{self.function.name}({', '.join(parameters)}) -> {wire.spoken(self.function.result)}"

    def complete(self, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> tuple[Any, ...] | str:
        """All the arguments in order, or else what is wrong with them."""
        rest, known = self.names[len(arguments) :], self.defaults | keywords
        if len(arguments) > len(self.names):
            return f"it takes {len(self.names)} arguments, and got {len(arguments)}"
        if unexpected := [name for name in keywords if name not in rest]:
            return f"the keyword {unexpected[0]!r} is unknown, or was given twice"
        if missing := [name for name in rest if name not in known]:
            return f"{missing[0]} is missing"
        return (*arguments, *(known[name] for name in rest))


def _bound(name: str, module: str, overloads: list[Overload]) -> Callable[..., Any]:
    """As in pybind11, an overload that needs no conversion wins over an earlier one that does."""
    call = overloads[0].function.extension.call

    rounds = (False, True) if len(overloads) > 1 else (True,)

    def function(*arguments: Any, **keywords: Any) -> Any:
        problems = {}
        for converts in rounds:
            for each in overloads:
                is_complete = len(arguments) == len(each.names) and not keywords
                if isinstance(given := arguments if is_complete else each.complete(arguments, keywords), str):
                    problems[each] = given
                    continue
                try:
                    return _for_python(call(each.function, given, converts))
                except WrongArgument as error:
                    position, expected = error.args
                    problems[each] = (
                        f"{each.names[position]} is {_described(given[position])}; expected {expected}"
                    )
        reasons = "".join(f"\n  {each}: {problem}" for each, problem in problems.items())
        raise TypeError(f"{name}(): incompatible function arguments.{reasons}")

    function.__name__, function.__qualname__, function.__module__ = name, name, module
    vars(function)["overloads"] = overloads
    return untraced(function)


def _described(value: Any) -> str:
    if isinstance(value, torch.Tensor):
        return f"a {value.dtype} tensor on {value.device}"
    return repr(value) if isinstance(value, int | float | None) else f"a {type(value).__name__}"


def _for_python(result: Any) -> Any:
    if type(result) is wire.Options:
        return torch.device("cuda", result.device_index or 0) if result.device_type else torch.device("cpu")
    return result


@service
def this_module(extension: Extension) -> ModuleType:
    return extension.module


@service
def submodule(_: Extension, parent: ModuleType, name: str) -> ModuleType:
    return vars(parent).setdefault(name, ModuleType(f"{parent.__name__}.{name}"))


@service
def define(extension: Extension, owner: Any, kind: str, name: str, function: Function, *options: Any) -> None:
    function.name = name
    if kind == "property":  # the getter comes first
        getter = vars(owner).get(name)
        accessor = _bound(name, extension.module.__name__, [Overload(function, ())])
        return setattr(owner, name, getter.setter(accessor) if getter else property(accessor))
    name = "_construct" if kind == "constructor" else name
    earlier = getattr(vars(owner).get(name), "__func__", vars(owner).get(name))
    overloads = [*getattr(earlier, "overloads", ()), Overload(function, options)]
    bound = _bound(function.name, extension.module.__name__, overloads)
    bound.__doc__ = "\n\n".join(f"{each}\n\n{each.doc}".strip() for each in overloads)
    setattr(owner, name, staticmethod(bound) if kind in ("static", "constructor") else bound)


class Instance:
    """Of a bound class. `_in_cpp` has the addresses of the C++ object and of a `shared_ptr` that owns it."""

    _dispose: ClassVar[Function]
    _in_cpp: list[int]

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        if not hasattr(self, "_construct"):
            raise TypeError(f"{type(self).__name__}: no constructor is bound")
        self._owner = self._construct(*arguments, **keywords)
        self._in_cpp = self._owner._in_cpp

    @classmethod
    def _from_cpp(cls, address: int, owner: int) -> Instance:
        made, extension = object.__new__(cls), cls._dispose.extension
        made._in_cpp = [address, owner]
        extension.memory.roots.add(owner)
        # Python may collect it in the middle of a message, so the destructor waits for the next call.
        weakref.finalize(made, extension.disposals.append, (cls._dispose, owner))
        return made

    def __reduce__(self) -> Any:
        raise TypeError(f"cannot pickle or copy a {type(self).__name__}, which lives in C++")


class Member(int):
    """Of a bound enum."""

    __members__: ClassVar[dict[str, Member]]

    @property
    def name(self) -> str:
        return next((name for name, each in self.__members__.items() if each == self), "???")

    @property
    def value(self) -> int:
        return int(self)

    def __repr__(self) -> str:
        return f"<{type(self).__name__}.{self.name}: {int(self)}>"


def _define_type(
    extension: Extension, owner: Any, name: str, identity: int, base: type, **fields: Any
) -> type:
    extension.wire.types[identity] = made = type(
        name, (base,), {"__module__": extension.module.__name__, **fields}
    )
    setattr(owner, name, made)
    return made


@service
def define_class(extension: Extension, owner: Any, name: str, identity: int, dispose: Function) -> type:
    return _define_type(extension, owner, name, identity, Instance, _dispose=dispose)


@service
def define_enum(extension: Extension, owner: Any, name: str, identity: int) -> type:
    return _define_type(extension, owner, name, identity, Member, __members__={})


@service
def define_member(_: Extension, enum: type[Member], name: str, value: int) -> None:
    enum.__members__[name] = enum(value)
    setattr(enum, name, enum.__members__[name])


@service
def export_members(_: Extension, enum: type[Member], owner: Any) -> None:
    for name, member in enum.__members__.items():
        setattr(owner, name, member)


@service
def cast(_: Extension, value: Any) -> Any:
    return _for_python(value)


@service
def as_type(_: Extension, name: str, value: Any) -> Any:
    return value if isinstance(value, kind := getattr(builtins, name)) else kind(value)


@service
def call(extension: Extension, function: Callable[..., Any], *arguments: Any) -> Any:
    keywords = {each[1]: each[2] for each in arguments if _is_keyword(each)}
    guises = extension.wire.guises  # which a call back into the extension changes
    result = function(*(_for_python(each) for each in arguments if not _is_keyword(each)), **keywords)
    extension.wire.guises = guises
    return result


@service
def builtin(extension: Extension, name: str, *arguments: Any) -> Any:
    return call(extension, getattr(builtins, name, None) or getattr(operator, name), *arguments)


@service
def functional(_: Extension, name: str, arguments: list[Any], keywords: dict[str, Any], *tensors: Any) -> Any:
    return getattr(torch.nn.functional, name)(*tensors, *arguments, **keywords)


@service
def attribute(_: Extension, owner: Any, name: str) -> Any:
    return getattr(owner, name)


@service
def call_method(extension: Extension, owner: Any, name: str, *arguments: Any) -> Any:
    return call(extension, getattr(owner, name), *arguments)


@service
def import_module(_: Extension, name: str) -> ModuleType:
    return importlib.import_module(name)


@service
def as_array(_: Extension, like: Any, dtype: torch.dtype, contiguous: bool) -> Any:
    """The same array, unless it must be converted, or is one that a tensor cannot share."""
    array = np.asarray(like, str(dtype).removeprefix("torch."), "C" if contiguous else None)
    return array if array.flags.writeable and min(array.strides, default=0) >= 0 else array.copy()


@service
def new_array(_: Extension, shape: list[int]) -> Any:
    return np.zeros(shape, np.uint8)


@service
def tensor_of_array(_: Extension, array: Any) -> torch.Tensor:
    return torch.from_numpy(array)
