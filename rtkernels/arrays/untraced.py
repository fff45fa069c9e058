"""Keeps torch.compile out of functions that are not registered operators, without importing torch."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from typing import Any, TypeVar, cast

Function = TypeVar("Function", bound=Callable[..., Any])


def run_while_tracing(function: Function) -> Function:
    """torch.compile calls it, and does not look inside: what `torch.compiler.assume_constant_result` sets."""
    vars(function)["_dynamo_marked_constant"] = True
    return function


@run_while_tracing  # tracing the look-up would walk every module, and can fail
def _dynamo_is_loaded() -> bool:
    return "torch._dynamo" in sys.modules


def untraced(function: Function) -> Function:
    """Traced piecemeal, a kernel's launch code could free arrays that it knows only by their address."""
    disabled: list[Callable[..., Any]] = []

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        if not _dynamo_is_loaded():
            return function(*args, **kwargs)
        if not disabled:
            import torch

            disabled.append(torch.compiler.disable(function))
        return disabled[0](*args, **kwargs)

    return cast(Function, call)
