"""The extension that Deformable DETR builds, and that DINO, Mask2Former and GroundingDINO copied."""

from __future__ import annotations

import importlib
from types import ModuleType

from torch import Tensor

from rtkernels import ext
from rtkernels.compat._boundary import extension_function, logged, recordable
from rtkernels.compat._import_hooks import is_stand_in
from rtkernels.compat._patching.sampling import attend


@recordable
def ms_deform_attn_backward(
    value: Tensor,
    shapes: Tensor,
    starts: Tensor,
    locations: Tensor,
    weights: Tensor,
    grad_output: Tensor,
    im2col_step: int,
) -> list[Tensor]:
    grads = [tensor.new_empty(tensor.shape) for tensor in (value, locations, weights)]
    arguments = value, shapes, starts, locations, weights, grad_output, grads[0], grads[1], grads[2]
    ext.ms_deform_attn_backward(*arguments, im2col_step=im2col_step)
    return grads


def fill_extension(module: ModuleType) -> None:
    for function in (ext.ms_deform_attn_forward, ms_deform_attn_backward):
        name = function.__name__
        setattr(module, name, extension_function(f"{module.__name__}.{name}", function))


def adjust_groundingdino(module: ModuleType) -> None:
    """Send its CPU branch to our kernel, and mend a module that was imported before `install`."""
    try:
        extension = importlib.import_module("groundingdino._C")
    except ImportError:
        return  # A real extension that does not load; the module has already warned of it.
    if is_stand_in(extension):
        name = "multi_scale_deformable_attn_pytorch"
        vars(module).update({"_C": extension, name: logged(name, attend)})
