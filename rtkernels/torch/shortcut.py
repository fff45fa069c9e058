"""Tells when torch's dispatcher would do nothing but call our kernel, and take as long as a small call."""

from __future__ import annotations

from collections.abc import Callable
from functools import reduce
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.compiler import is_compiling
from torch.overrides import has_torch_function

from rtkernels.runtime.route import current

_C: Any = torch._C
_PLAIN_TYPES = (Tensor, torch.nn.Parameter)
_INERT = "CPU CUDA BackendSelect ADInplaceOrView AutogradCPU AutogradCUDA AutocastCPU AutocastCUDA"

# Any other dispatch key, on a tensor or on the thread, means a mode, tracer, transform or lazy view.
try:
    _tensor_keys, _thread_keys = _C._dispatch_keys, _C._dispatch_tls_local_include_set
    _profiling = _C._autograd._profiler_enabled
    _inert = [_C.DispatchKeySet(getattr(_C.DispatchKey, name)) for name in _INERT.split()]
    _OTHER_KEYS: int | None = ~reduce(lambda a, b: a | b, _inert).raw_repr()
except AttributeError:  # these names are private; without them every call is dispatched
    _OTHER_KEYS = None


def needs_only_autograd(*tensors: Any) -> bool:
    if is_compiling() or _OTHER_KEYS is None or current.route != "auto" or forward_ad._current_level >= 0:
        return False
    if has_torch_function(tensors) or _profiling():
        return False
    keys = _thread_keys()
    for tensor in tensors:
        if type(tensor) not in _PLAIN_TYPES:
            return False
        keys |= _tensor_keys(tensor)
    return not keys.raw_repr() & _OTHER_KEYS


def needs_autograd(*tensors: Tensor) -> bool:
    return torch.is_grad_enabled() and _C._any_requires_grad(*tensors)


def needs_no_dispatch(*tensors: Any) -> bool:
    return needs_only_autograd(*tensors) and not needs_autograd(*tensors)


def bare_apply(function: type[torch.autograd.Function]) -> Callable[..., Any]:
    """`function.apply` without its Python layer, which serves transforms that the checks above rule out."""
    return super(torch.autograd.Function, function).apply  # type: ignore[misc]
