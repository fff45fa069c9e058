"""`vmap`: one call with the mapped axis folded into the batch where that can be, else one for each item."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from rtkernels.ops.declaration import Caller, Operator, Settings
from rtkernels.torch import private
from rtkernels.torch.bridge import describe, new_like


def mapped(
    call: Caller,
    operator: Operator,
    settings: Settings,
    tensors: Sequence[Tensor],
    axes: Sequence[int | None],
    count: int,
) -> list[Tensor]:
    """The results of `call(operator, arguments)`, with the mapped axis first."""

    def taken(change: Callable[[Tensor], Tensor]) -> list[Tensor]:
        return [x if at is None else change(x.movedim(at, 0)) for x, at in zip(tensors, axes, strict=True)]

    def run(change: Callable[[Tensor], Tensor]) -> Sequence[Tensor]:
        return operator.listed(call(operator, operator.join(settings, taken(change))))

    # This checks one item's arguments, whose errors folding could hide.
    first = taken(lambda x: x[0] if count else x.new_empty(x.shape[1:]))
    expected = operator.expected(settings, [*map(describe, first)])
    if any(size is None for result in expected for size in result.shape):
        raise NotImplementedError(f"vmap cannot run {operator.name}: its result's length depends on the data")
    if not count:
        return [new_like(tensors[0], result)[None][:0] for result in expected]
    names = operator.array_names(settings)
    if all((at is not None) == (name in operator.batched) for name, at in zip(names, axes, strict=True)):
        return [x.unflatten(0, (count, x.shape[0] // count)) for x in run(lambda x: x.flatten(0, 1))]
    items = [run(lambda x, item=item: x[item]) for item in range(count)]  # type: ignore[misc]
    return [torch.stack(result) for result in zip(*items, strict=True)]


def mapped_by_autograd(
    call: Caller, operator: Operator, settings: Settings, tensors: Sequence[Tensor]
) -> list[Tensor]:
    """`is_grads_batched=True` and `vectorize=True` use an older `vmap`, which hands over wrapped tensors."""
    level, peeled = private.peel_legacy_batch(tensors)
    axes = [None if x is None else 0 for x in peeled]
    count = next(len(x) for x in peeled if x is not None)
    given = [whole if x is None else x for whole, x in zip(tensors, peeled, strict=True)]
    return [private.add_legacy_batch(x, level) for x in mapped(call, operator, settings, given, axes, count)]
