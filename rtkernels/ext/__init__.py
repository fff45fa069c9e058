"""The functions of mmcv's compiled extension, over any framework's DLPack arrays. Imports no framework.

The names and conventions are those of `mmcv._ext`, which Parrots shares: the caller allocates outputs and
gradients, and they are written in place. Nothing here is seen by autograd.
"""

from collections.abc import Iterable as _Iterable
from importlib.machinery import ModuleSpec as _ModuleSpec
from importlib.util import module_from_spec as _module_from_spec
from types import ModuleType as _ModuleType

from rtkernels.ext._functions import (
    box_iou_rotated,
    ms_deform_attn_backward,
    ms_deform_attn_forward,
    nms_rotated,
    roi_align_rotated_backward,
    roi_align_rotated_forward,
)
from rtkernels.ext._missing import stand_in as _stand_in

# `load_ext` offers every function that is listed here.
__all__ = [
    "box_iou_rotated",
    "load_ext",
    "ms_deform_attn_backward",
    "ms_deform_attn_forward",
    "nms_rotated",
    "roi_align_rotated_backward",
    "roi_align_rotated_forward",
]


def load_ext(name: str, funcs: _Iterable[str]) -> _ModuleType:
    """A module with an attribute for each of `funcs`, as from `mmcv.utils.ext_loader.load_ext`.

    It always loads. A function that rtkernels lacks raises `NotImplementedError` when it is called.
    """
    ours = {function: globals()[function] for function in __all__ if function != "load_ext"}
    module = _module_from_spec(_ModuleSpec(name, None))
    wanted = [funcs] if isinstance(funcs, str) else funcs
    vars(module).update({function: _stand_in(name, function, list(ours)) for function in wanted} | ours)
    return module
