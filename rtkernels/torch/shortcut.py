"""Tells when torch's dispatcher would do nothing but call our kernel, and take as long as a small call."""

from __future__ import annotations

import os
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import has_torch_function

from rtkernels.torch import private
from rtkernels.torch.bridge import has_kernels

ENABLED = os.environ.get("RTKERNELS_SHORTCUTS") != "0"  # this shortcut, and replays

_PLAIN_TYPES = frozenset([Tensor, torch.nn.Parameter])
_MOST_SIZES, _GUARDS_PER_SIZE = 1024, 16
_numel = Tensor.numel


class _Guard(NamedTuple):
    matches: Callable[..., bool]
    layout: Hashable


_guards: dict[tuple[int, ...], tuple[_Guard, ...]] = {}  # by the tensors' numbers of elements
_latest: dict[tuple[str, int], _Guard] = {}  # that matched, by operator and number of tensors


def layout_of(tensors: Sequence[Tensor]) -> Hashable:
    """A key for the shapes, strides, dtypes and devices. Unlike a tuple, a frozenset keeps its hash."""
    return frozenset([(i, x.shape, x.stride(), x.dtype, x.device) for i, x in enumerate(tensors)])


def _inspect(tensors: Sequence[Tensor], sizes: tuple[int, ...]) -> Hashable | None:
    if any(map(private.tensor_needs_dispatcher, tensors)) or not has_kernels(tensors[0]):
        return None
    layout = layout_of(tensors)
    if sizes not in _guards:  # many sizes never come again
        if len(_guards) >= _MOST_SIZES:
            _guards.clear()
        _guards[sizes] = ()
    elif private.TensorGuards:
        guard = private.TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None)
        _guards[sizes] = _Guard(guard.check, layout), *_guards.get(sizes, ())[: _GUARDS_PER_SIZE - 1]
    return layout


def plain_layout(name: str, tensors: Sequence[Any]) -> Hashable | None:
    """`layout_of(tensors)`, or None if more than autograd must see this call to the operator `name`."""
    if not (ENABLED and private.SEES_DISPATCH):
        return None
    if has_torch_function(tensors) or private.thread_needs_dispatcher(name):  # guards overlook some modes
        return None
    latest = _latest.get((name, len(tensors)))
    if latest and latest.matches(*tensors):  # It compares the types first, so it can be given anything.
        return latest.layout
    if not _PLAIN_TYPES.issuperset(map(type, tensors)):
        return None
    sizes = tuple(map(_numel, tensors))
    for guard in _guards.get(sizes, ()):
        if guard is not latest and guard.matches(*tensors):
            _latest[name, len(tensors)] = guard
            return guard.layout
    return _inspect(tensors, sizes)
