"""Tells when torch is recording a program, without importing torch.

A tracer sees only torch's operators. What a kernel writes into memory behind its back would be frozen at the
example's values, so such a call must take the registered operators or refuse.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any, TypeVar

Function = TypeVar("Function", bound=Callable[..., Any])


def is_recording() -> bool:
    """Under `torch.jit.trace`, `torch.export`, `make_fx` or an ONNX exporter; not under `torch.compile`."""
    torch = sys.modules.get("torch")
    if torch is None:
        return False
    # Before 2.7, `is_compiling` is set only by an export, when it is called and not traced.
    if torch.jit.is_tracing() or getattr(torch.compiler, "is_exporting", torch.compiler.is_compiling)():
        return True
    proxy_mode = getattr(sys.modules.get("torch.fx.experimental.proxy_tensor"), "get_proxy_mode", None)
    return proxy_mode is not None and proxy_mode() is not None


# What torch.compiler.assume_constant_result sets: dynamo calls the function instead of tracing it.
vars(is_recording)["_dynamo_marked_constant"] = True


def recordable(function: Function) -> Function:
    """Promises that a trace of `function` is right on other inputs too.

    So it uses only torch's and registered operators, decides nothing in Python by a tensor's contents or by a
    size that varies, and writes each destination whole, never through a view.
    """
    vars(function)["recordable"] = True
    return function


def cannot_record(name: str) -> RuntimeError:
    return RuntimeError(
        f"rtkernels' {name} cannot be traced or exported: the program would keep this example's result "
        "for every input. Record the parts of the model before and after it."
    )
