"""Attention on plain torch tensors, by way of torch's replays.

A model makes these calls in every layer, and `Exchange` would check and plan each for longer than its kernel
runs. A replay is of one operator, so the whole call is declared as one here, with the level starts and the
destinations among its arrays. Torch's dispatcher never sees it.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Generic

import torch
from torch import Tensor
from typing_extensions import NamedTuple

from rtkernels.ext._exchange import GRADIENTS, destination
from rtkernels.ops import attention
from rtkernels.ops.arguments import T
from rtkernels.ops.declaration import Operator, always
from rtkernels.runtime.arrays import Array
from rtkernels.runtime.host import Host
from rtkernels.runtime.route import current
from rtkernels.torch import replay, shortcut

_INPUTS = 5


class _Call(NamedTuple, Generic[T]):
    value: T
    shapes: T
    starts: T
    locations: T
    weights: T
    backward: Sequence[T]  # the incoming gradient, then any three destinations; empty in a forward call


def _run(host: Host, call: _Call[Array]) -> Sequence[Array]:
    inputs = attention.PlainArgs(call.value, call.shapes, (), call.locations, call.weights)
    if not call.backward:
        return attention.PLAIN.run(host, inputs, starts=call.starts)
    grad_output, *targets = call.backward
    arguments = attention.PlainBackwardArgs(grad_output, (True,) * 3, inputs)
    if not targets:
        return attention.PLAIN_BACKWARD.run(host, arguments, starts=call.starts)
    out = [
        destination(name, target, wanted.shape, host.device)
        for name, target, wanted in zip(
            GRADIENTS, targets, attention.PLAIN_BACKWARD.infer(arguments), strict=True
        )
    ]
    attention.PLAIN_BACKWARD.run(host, arguments, out, starts=call.starts)
    return []


_CALL = Operator[_Call[Any]](
    "ms_deform_attn",
    _Call,
    lambda call: [],  # the operators within do the checks
    returns="Tensor[]",
    compute=_run,
    replays=always,
    planned_from=("shapes", "starts"),
)


def _lie_apart(tensors: Sequence[Tensor]) -> bool:
    """Exact for contiguous tensors. The kernels get copies of the others."""
    end = 0
    for address, size in sorted([(x.data_ptr(), x.nbytes) for x in tensors]):
        if address < end:
            return False
        end = address + size
    return True


def attend(*tensors: Any) -> list[Tensor] | None:
    """The results of a call, unless it has destinations. None if it must go through an exchange."""
    route, backward = current.route, len(tensors) - _INPUTS
    if route == "reference" or "+" in route or not (layout := shortcut.plain_layout(_CALL.name, tensors)):
        return None
    # A replay would write straight to a destination that an input lies in.
    if backward > 1 and not _lie_apart(tensors):
        return None
    if torch.is_grad_enabled():
        tensors = tuple([x.detach() if x.requires_grad else x for x in tensors])
    return replay.run(_CALL, route, (1, 1, 1, 1, 1, backward), tensors, layout)
