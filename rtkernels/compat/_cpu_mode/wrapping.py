"""Puts a function of ours in the place of one of torch's."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch
from torch.jit._builtins import _find_builtin, _register_builtin

Function = Callable[..., Any]


def names_gpu(device: object) -> bool:
    """A bare number is a GPU's, and -1 is what `get_device()` gives for the tensors that stand for one's."""
    if isinstance(device, str):
        return device.partition(":")[0] == "cuda"
    return device.type == "cuda" if isinstance(device, torch.device) else type(device) is int


def on_cpu(device: Any) -> Any:
    return "cpu" if names_gpu(device) else device


def wrap(owner: Any, name: str, make: Callable[[Function], Function]) -> None:
    """`make` is given the original. A name that this torch lacks is passed over."""
    if (original := getattr(owner, name, None)) is None:
        return
    wrapper = functools.wraps(original)(make(original))
    if isinstance(owner, ModuleType):  # pickle finds a function by these
        wrapper.__module__, wrapper.__qualname__ = owner.__name__, name
    if operator := _find_builtin(original):  # TorchScript knows torch's functions by identity
        _register_builtin(wrapper, operator)
    setattr(owner, name, wrapper)


def change_arguments(owner: Any, name: str, **changes: Callable[[Any], Any]) -> None:
    """Each named argument of this Python function goes through its change, given or by default."""

    def make(original: Function) -> Function:
        signature = inspect.signature(original)

        def call(*args: Any, **kwargs: Any) -> Any:
            bound = signature.bind(*args, **kwargs)
            bound.apply_defaults()
            given = bound.arguments
            given.update({key: change(given[key]) for key, change in changes.items() if key in given})
            return original(*bound.args, **bound.kwargs)

        return call

    wrap(owner, name, make)
