"""Tells when torch is recording a program, without importing torch.

A tracer sees only torch's operators. What a kernel writes into memory behind its back would be frozen at the
example's values, so such a call must take the registered operators or refuse.
"""

from __future__ import annotations

import sys
from typing import Any

from rtkernels.arrays.untraced import Function, run_while_tracing


@run_while_tracing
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


def recordable(function: Function) -> Function:
    """Promises that a trace of `function` is right on other inputs too.

    So it uses only torch's and registered operators, decides nothing in Python by a tensor's contents or by a
    size that varies, and writes each destination whole with `overwrite`, never through a view. Nor does
    it multiply by the integer 1 or add the integer 0: in an autograd Function, that crashes `dynamo=False`.
    """
    vars(function)["recordable"] = True
    return function


def overwrite(destination: Any, result: Any) -> None:
    """`destination.copy_(result)` for tensors, in a way that every recorder takes."""
    torch = sys.modules["torch"]
    if torch.jit.is_tracing():
        # The `dynamo=False` exporter refuses a copy into a fresh tensor. A rule of ours for it would apply to
        # every model in the process, and let through some that this exporter gets wrong. `zero_` and
        # `fill_` crash it inside an autograd Function.
        everywhere = destination.new_ones((), dtype=torch.bool)
        destination.masked_fill_(everywhere, 0).add_(result.to(destination.dtype))
    else:
        destination.copy_(result)


def recorded_last(result: Any) -> Any:
    """For a second result that was computed before the first.

    `dynamo=False` takes an autograd Function's results in the order they were computed, not returned.
    """
    if hasattr(result, "clone") and sys.modules["torch"].jit.is_tracing():
        return result.clone()
    return result


def cannot_record(name: str) -> RuntimeError:
    return RuntimeError(
        f"rtkernels' {name} cannot be traced or exported: the program would keep this example's result "
        "for every input. Record the parts of the model before and after it."
    )
