"""Sends a call either straight to the kernels, or through torch's operators (`_tensors.py`)."""

from __future__ import annotations

import functools
import sys
from typing import Any, cast

from rtkernels.arrays.recording import Function, is_recording, recordable
from rtkernels.arrays.untraced import untraced


def is_tensor(array: Any) -> bool:
    return "torch" in sys.modules and isinstance(array, sys.modules["torch"].Tensor)


def routed(function: Function) -> Function:
    """Tensors that are being recorded, or that have no kernel, go to `function`'s namesake."""
    name, first_name = function.__name__, function.__code__.co_varnames[0]

    def first(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return args[0] if args else kwargs.get(first_name)

    @untraced
    def unrecorded(*args: Any, **kwargs: Any) -> Any:
        if is_tensor(first(args, kwargs)):
            from rtkernels.ext import _tensors

            if _tensors.takes_reference(first(args, kwargs)):
                return _tensors.without_autograd(name, *args, **kwargs)
        return function(*args, **kwargs)

    @recordable
    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        if is_recording() and hasattr(type(first(args, kwargs)), "__torch_function__"):
            import rtkernels.ext._tensors as tensors

            return getattr(tensors, name)(*args, **kwargs)
        return unrecorded(*args, **kwargs)

    return cast(Function, call)
