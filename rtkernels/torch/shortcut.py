"""Tells when torch's dispatcher would do nothing but call our kernel, and take as long as a small call."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from functools import reduce
from operator import or_
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.compiler import is_compiling
from torch.overrides import has_torch_function

from rtkernels.runtime.route import current

_C: Any = torch._C
_PLAIN_TYPES = frozenset([Tensor, torch.nn.Parameter])
_INERT = "CPU CUDA BackendSelect ADInplaceOrView AutogradCPU AutogradCUDA AutocastCPU AutocastCUDA"

# Any other dispatch key, on a tensor or on the thread, means a mode, tracer, transform or lazy view.
try:
    _tensor_keys, _thread_keys = _C._dispatch_keys, _C._dispatch_tls_local_include_set
    _profiling = _C._autograd._profiler_enabled
    _inert = [_C.DispatchKeySet(getattr(_C.DispatchKey, name)) for name in _INERT.split()]
    _OTHER_KEYS: int | None = ~reduce(or_, _inert).raw_repr()
except AttributeError:  # these names are private; without them every call is dispatched
    _OTHER_KEYS = None

# torch.compile's guards compare type, dispatch keys, dtype, device, sizes and strides in one C++ call.
_TensorGuards = getattr(getattr(_C._dynamo, "guards", None), "TensorGuards", None)
_MOST_SIZES, _GUARDS_PER_SIZE = 1024, 16
_guards: dict[tuple[int, ...], tuple[tuple[Callable[..., bool], Hashable], ...]] = {}
_numel = Tensor.numel


def _inspect(tensors: Sequence[Tensor], sizes: tuple[int, ...]) -> Hashable | None:
    if reduce(or_, map(_tensor_keys, tensors)).raw_repr() & _OTHER_KEYS:
        return None
    # Unlike a tuple, a frozenset keeps its hash.
    layout = frozenset([(i, x.shape, x.stride(), x.dtype, x.device) for i, x in enumerate(tensors)])
    if sizes not in _guards:  # many sizes never come again
        if len(_guards) >= _MOST_SIZES:
            _guards.clear()
        _guards[sizes] = ()
    elif _TensorGuards:
        guard = _TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None)
        _guards[sizes] = (guard.check, layout), *_guards.get(sizes, ())[: _GUARDS_PER_SIZE - 1]
    return layout


def plain_layout(*tensors: Any) -> Hashable | None:
    """A key for the shapes, strides, dtypes and devices. None if more than autograd must see the call."""
    if is_compiling() or _OTHER_KEYS is None or current.route != "auto" or forward_ad._current_level >= 0:
        return None
    if not _PLAIN_TYPES.issuperset(map(type, tensors)) or has_torch_function(tensors) or _profiling():
        return None
    if _thread_keys().raw_repr() & _OTHER_KEYS:  # the guards overlook some modes
        return None
    sizes = tuple(map(_numel, tensors))
    for matches, layout in _guards.get(sizes, ()):
        if matches(*tensors):
            return layout
    return _inspect(tensors, sizes)


def needs_autograd(*tensors: Tensor) -> bool:
    return torch.is_grad_enabled() and _C._any_requires_grad(*tensors)


def untracked_layout(*tensors: Any) -> Hashable | None:
    """`plain_layout`, if autograd need not see the call either."""
    layout = plain_layout(*tensors)
    return None if layout is None or needs_autograd(*tensors) else layout


def bare_apply(function: type[torch.autograd.Function]) -> Callable[..., Any]:
    """`function.apply` without its Python layer, which serves transforms that the checks above rule out."""
    return super(torch.autograd.Function, function).apply  # type: ignore[misc]
