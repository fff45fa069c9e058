"""`mmcv._ext` for mmcv-lite.

It has the functions of `_mmcv_ops`, then those of `rtkernels.ext`, and the rest from mmcv's own sources.
"""

from __future__ import annotations

from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from rtkernels import ext
from rtkernels.compat import _mmcv_ops
from rtkernels.compat._boundary import offer, replacing
from rtkernels.compat._mmcv_sources import from_source
from rtkernels.compat._patching.sampling import attend

_BUILD_INFO = "get_compiler_version", "get_compiling_cuda_version"


def fill_extension(module: ModuleType) -> None:
    """Answer to any name, since `mmcv.ops` looks up all of its operators at import."""
    ours = {name: getattr(ext, name) for name in ext.__all__ if name != "load_ext"} | _mmcv_ops.functions()

    def look_up(name: str) -> Callable[..., Any]:
        if name.startswith("__"):
            raise AttributeError(f"module {module.__name__!r} has no attribute {name!r}")
        offer(module, **{name: ours.get(name) or from_source(name)})
        return getattr(module, name)

    vars(module)["__getattr__"] = look_up
    vars(module).update(dict.fromkeys(_BUILD_INFO, lambda: "none (rtkernels)"))


def _attention_function_forward(
    ctx: Any, value: Tensor, shapes: Tensor, starts: Tensor, locations: Tensor, weights: Tensor, step: int
) -> Tensor:
    """mmcv's own, without its rounding of the locations to the dtype of half-precision values."""
    from mmcv import _ext

    ctx.im2col_step = step
    ctx.save_for_backward(value, shapes, starts, locations, weights)
    return _ext.ms_deform_attn_forward(value, shapes, starts, locations, weights, im2col_step=step)


def _drop_symbolics(module: ModuleType) -> None:
    """So that `dynamo=False` exports the stand-ins. mmcv's own nodes are custom, and some are wrong."""
    for member in vars(module).values():
        is_function = isinstance(member, type) and issubclass(member, torch.autograd.Function)
        if is_function and getattr(vars(member).get("symbolic"), "__module__", None) == module.__name__:
            del member.symbolic


def adjust(module: ModuleType) -> None:
    """The step after any module of `mmcv.ops` has loaded."""
    if module.__name__ == "mmcv.ops.multi_scale_deform_attn":
        replacing(multi_scale_deformable_attn_pytorch=attend)(module)
        module.MultiScaleDeformableAttnFunction.forward = staticmethod(_attention_function_forward)
    _drop_symbolics(module)
    for step in _mmcv_ops.adjustments(module.__name__):
        step(module)
