"""Chooses who runs a call: `Exchange`, straight on the kernels, or `Tensors`, through torch's operators.

The two have the same methods, so each function of the extension is written once for both.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, cast

from rtkernels.arrays.recording import Function, is_recording, recordable
from rtkernels.arrays.untraced import untraced
from rtkernels.ext._exchange import Exchange, is_tensor

if TYPE_CHECKING:
    from rtkernels.ext._tensors import Tensors

_unrouted: dict[Callable[..., Any], Callable[..., Any]] = {}


def exchange(**arrays: Any) -> Exchange | Tensors:
    """The first array decides. Tensors that are being recorded, or that have no kernel, go through torch."""
    first = next(iter(arrays.values()))
    recorded = is_recording() and hasattr(type(first), "__torch_function__")
    if recorded or is_tensor(first):
        import rtkernels.ext._tensors as tensors

        if recorded or tensors.takes_reference(first):
            return tensors.Tensors(arrays)
    return Exchange(arrays)


@functools.cache
def _attend() -> Callable[..., list[Any] | None]:
    from rtkernels.ext._replayed import attend

    return attend


def replayed_attention(*arrays: Any) -> list[Any] | None:
    """See `_replayed.attend`, which imports torch."""
    return _attend()(*arrays) if is_tensor(arrays[0]) and not is_recording() else None


def routed(function: Function) -> Function:
    """Opaque to torch.compile, as a compiled function is, and open to tracers and exporters."""
    opaque = untraced(function)

    @recordable
    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        return (function if is_recording() else opaque)(*args, **kwargs)

    _unrouted[call] = function
    return cast(Function, call)


def unrouted(function: Function) -> Function:
    """What a `routed` function wraps, for a caller that is itself opaque and open in those ways."""
    return cast(Function, _unrouted.get(function, function))
