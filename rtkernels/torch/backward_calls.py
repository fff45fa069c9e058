"""Remembers which call an operator's backward pass makes, so that the shortcut can make it at once.

Most operators' `gradients` only hand some of their tensors to one backward operator. Finding that out again
takes as long as a small call's kernels, and it comes out the same for a forward call of the same layout.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from rtkernels.ops.declaration import Operator, Settings
from rtkernels.torch import autograd

# call(route, operator, settings, tensors) gives the operator's result or results.
SplitCaller = Callable[[str, Operator, Settings, list[Any]], Any]

_MOST_LAYOUTS = 2048


class _Call(NamedTuple):
    operator: Operator
    settings: Settings
    inputs: list[int]  # places among the saved tensors, followed by the incoming gradients
    gradients: list[int]  # places among None, followed by its results


_seen: set[Hashable] = set()
_calls: dict[Hashable, _Call | None] = {}


def _places(wanted: Sequence[Any], among: Sequence[Any]) -> list[int] | None:
    """None unless each is there exactly once."""
    found = [[at for at, known in enumerate(among) if known is x] for x in wanted]
    return [places[0] for places in found] if all(len(places) == 1 for places in found) else None


def _record(key: Hashable, ctx: Any, call: SplitCaller, incoming: Sequence[Tensor]) -> list[Any]:
    saved, made = ctx.saved_tensors, []

    def watched(route: str, operator: Operator, arguments: Any) -> Any:
        settings, tensors = operator.split(arguments)
        results = call(route, operator, settings, tensors)
        made.append((operator, settings, tensors, operator.listed(results)))
        return results

    found = autograd.gradients(ctx, watched, incoming, saved)
    remembered = None
    if len(made) == 1:
        ((operator, settings, tensors, results),) = made
        inputs, gradients = _places(tensors, [*saved, *incoming]), _places(found, [None, *results])
        if inputs and gradients:
            remembered = _Call(operator, settings, inputs, gradients)
    _calls[key] = remembered
    return found


def gradients(ctx: Any, call: SplitCaller, incoming: Sequence[Tensor]) -> list[Any] | None:
    """As `autograd.gradients`, or None to leave it to that. `ctx` also has the forward call's `layout`."""
    key = ctx.call[:4], ctx.layout
    if known := _calls.get(key):
        operator, settings, inputs, places = known
        given = (*ctx.saved_tensors, *incoming)
        results = call(ctx.call[1], operator, settings, [*map(given.__getitem__, inputs)])
        return [*map((None, *operator.listed(results)).__getitem__, places)]
    if key in _seen and key not in _calls:  # Many layouts never come again, so the second is recorded.
        return _record(key, ctx, call, incoming)
    if len(_seen) >= _MOST_LAYOUTS:
        _seen.clear()
        _calls.clear()
    _seen.add(key)
    return None
