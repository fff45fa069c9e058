"""torchvision's `deform_conv2d` is ours for eager calls on CPU tensors, and its own for every other."""

from __future__ import annotations

import contextlib
import functools
import sys
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from rtkernels import _api
from rtkernels.compat._callers import calling_package


def _is_plain_call(tensors: list[Any]) -> bool:
    """Traces keep torchvision's operator, which their consumers know. Autocast keeps its rules for dtypes."""
    if torch.compiler.is_compiling() or torch.jit.is_tracing() or torch.is_autocast_enabled("cpu"):
        return False
    from rtkernels.torch import private  # late, since the package registers our own operators

    return (
        all(
            type(each) in (Tensor, torch.nn.Parameter) and each.is_cpu and each.dtype == tensors[0].dtype
            for each in tensors
        )
        and not private.dispatch_mode_count()
    )


def serve_deform_conv(module: ModuleType) -> None:
    """The step after `torchvision.ops.deform_conv` has loaded. It can be repeated."""
    theirs = module.deform_conv2d
    if hasattr(theirs, "__prepare_scriptable__"):
        return

    @functools.wraps(theirs)
    def deform_conv2d(
        input: Tensor,
        offset: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
        stride: Any = (1, 1),
        padding: Any = (0, 0),
        dilation: Any = (1, 1),
        mask: Tensor | None = None,
    ) -> Tensor:
        arguments = input, offset, weight, bias, stride, padding, dilation, mask
        tensors = [each for each in (input, offset, weight, bias, mask) if each is not None]
        # Our benchmarks call it as the peer.
        if _is_plain_call(tensors) and calling_package() != "rtkernels":
            with contextlib.suppress(TypeError, ValueError):  # torchvision has the last word on arguments
                return _api.deform_conv2d(*arguments).contiguous()
        return theirs(*arguments)

    vars(deform_conv2d)["__prepare_scriptable__"] = lambda: theirs
    for holder in (module, sys.modules["torchvision.ops"]):
        vars(holder)["deform_conv2d"] = deform_conv2d
