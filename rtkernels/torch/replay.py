"""Records what an operator allocates and launches, and replays that for later tensors of the same layout.

Checking and planning a call take longer than most kernels do on a GPU, and a model repeats a few layouts.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from ctypes import string_at
from itertools import starmap
from operator import itemgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor

from rtkernels.ops import tuning_file
from rtkernels.ops.declaration import Operator, Settings, in_cuda
from rtkernels.runtime.arrays import Array, Shape, Stream
from rtkernels.runtime.route import DEFAULT
from rtkernels.torch import memory, private, shortcut
from rtkernels.torch.bridge import TorchHost, gpu_of, multiply, place_in_owner, shorten, tensor_of, view

Replay = Callable[[Sequence[Tensor], list[int]], list[Any]]

_MOST_LAYOUTS = 2048
_MOST_CONSTANT_BYTES = 16 << 10  # of a table that a replay keeps alive

_seen: set[Hashable] = set()
_replays: dict[Hashable, Replay | None] = {}
_address = Tensor.data_ptr
_misalignment = (15).__and__  # kernels are specialised on alignment, up to 16 bytes
_threads, _deterministic = torch.get_num_threads, private.is_deterministic


def forget() -> None:
    _seen.clear()
    _replays.clear()


tuning_file.after_change.append(forget)


def _copy(destination: Tensor, to_layout: Any, source: Tensor, from_layout: Any) -> None:
    destination.as_strided(*to_layout).copy_(source.as_strided(*from_layout))


class _Slot(NamedTuple):
    """Where a replay finds an argument: among its "tensor"s, their "address"es, "constant"s or "stream"."""

    kind: str
    place: int


class _Recorder(TorchHost):
    """A host that also writes down each step, with slots in place of the arguments."""

    def __init__(self, route: str, inputs: Sequence[Array]) -> None:
        super().__init__(inputs[0].device, route)
        self.replayable = True
        self.tensors: list[Tensor] = [array.owner for array in inputs]  # then those allocated
        self.allocations: list[tuple[Any, ...]] = []
        self.constants: list[Any] = []
        self.tables: list[Array] = []  # whose addresses are among the constants
        self.steps: list[tuple[Callable[..., Any], list[_Slot]]] = []

    def _place(self, tensor: Tensor) -> int | None:
        return next((place for place, known in enumerate(self.tensors) if known is tensor), None)

    def _slot(self, argument: Any) -> _Slot:
        if type(argument) is Stream:
            return _Slot("stream", 0)
        if isinstance(argument, Tensor) and (place := self._place(argument)) is not None:
            return _Slot("tensor", place)
        if type(argument) is Array:
            if (place := self._place(argument.owner)) is not None:
                self.replayable &= argument.address == argument.owner.data_ptr()
                return _Slot("address", place)
            self.replayable &= argument.size * argument.itemsize <= _MOST_CONSTANT_BYTES
            self.tables.append(argument)
            argument = argument.address
        self.constants.append(argument)
        return _Slot("constant", len(self.constants) - 1)

    def _record(self, step: Callable[..., Any], *arguments: Any) -> None:
        self.steps.append((step, [*map(self._slot, arguments)]))

    def empty(self, shape: Shape, dtype: str, strides: Shape | None = None) -> Array:
        array = super().empty(shape, dtype, strides)
        self.tensors.append(array.owner)
        self.allocations.append((shape, array.strides, array.owner.dtype, gpu_of(self.device)))
        return array

    def scratch(self, count: int, dtype: str) -> Array:
        return self.empty((count,), dtype)

    def clear(self, array: Array) -> Array:
        self._record(Tensor.zero_, array.owner)
        return super().clear(array)

    def shorten(self, array: Array, lengths: Array) -> Array:
        self._record(shorten, array.owner, lengths.owner)
        return super().shorten(array, lengths)

    def copy(self, destination: Array, source: Array) -> None:
        super().copy(destination, source)
        layouts = [(array.shape, array.strides) for array in (destination, source)]
        self._record(_copy, destination.owner, layouts[0], source.owner, layouts[1])

    def multiply(self, out: Array, left: Array, right: Array, accumulate: bool = False) -> None:
        super().multiply(out, left, right, accumulate)
        places = [*map(place_in_owner, (out, left, right))]
        self._record(multiply, accumulate, places, out.owner, left.owner, right.owner)

    def perform(self, step: Callable[..., None], *arguments: Any) -> None:
        super().perform(step, *arguments)
        self._record(step, *arguments)

    def finish(self, results: Sequence[Array]) -> Replay | None:
        used = {place for _, slots in self.steps for kind, place in slots if kind in ("tensor", "address")}
        # A result that no step touched was written behind our back.
        if not self.replayable or any(x.size and self._place(x.owner) not in used for x in results):
            return None
        gpu, count = gpu_of(self.device), len(self.tensors)
        allocations = self.allocations
        starts = {"stream": 0, "tensor": 1, "address": 1 + count, "constant": 1 + 2 * count}  # in `values`

        def picker(slots: list[_Slot]) -> Callable[[list[Any]], Any]:
            first, *others = [starts[kind] + place for kind, place in slots]
            return itemgetter(first, *others) if others else itemgetter(slice(first, first + 1))

        steps = [(step, picker(slots)) for step, slots in self.steps]
        views = [() if tensor_of(x) is x.owner else (x.shape, x.strides) for x in results]
        outputs = [(1 + self._slot(x.owner).place, view) for x, view in zip(results, views, strict=True)]
        constants = [*self.constants, self.tables]
        small = all(starmap(memory.is_small_on_cpu, allocations)) and [x[:3] for x in allocations]

        def replay(tensors: Sequence[Tensor], addresses: list[int]) -> list[Tensor]:
            if small and private.empty_on_cpu:
                made = [*starmap(private.empty_on_cpu, small)]
            else:
                made = [*starmap(memory.allocate, allocations)]
            stream = 0 if gpu is None else private.current_stream(gpu)
            values: list[Any] = [stream, *tensors, *made, *addresses, *map(_address, made), *constants]
            for step, pick in steps:
                step(*pick(values))
            return [values[at].as_strided(*view) if view else values[at] for at, view in outputs]

        return replay


def _run_afresh(
    key: Hashable, operator: Operator, route: str, settings: Settings, tensors: Sequence[Tensor]
) -> list[Tensor]:
    # Many layouts never come again, so only the second call is recorded.
    again = key in _seen and key not in _replays
    arrays = [*map(view, map(Tensor.detach, tensors) if again else tensors)]  # one may be given twice
    host, arguments = TorchHost(arrays[0].device, route), operator.join(settings, arrays)
    # A variant's passes may do anything.
    if again and operator.replays and not host.variant.functions and operator.replays(host, arguments):
        results = operator.run(recorder := _Recorder(route, arrays), arguments)
        _replays[key] = recorder.finish(results)
    else:
        results = operator.run(host, arguments)
        if again:
            _replays[key] = None
        elif key is not None:
            if len(_seen) >= _MOST_LAYOUTS:
                forget()
            _seen.add(key)
    return [*map(tensor_of, results)]


@private.hidden_from_dynamo
def run(
    operator: Operator, route: str, settings: Settings, tensors: Sequence[Tensor], layout: Hashable = None
) -> list[Tensor]:
    """Equal settings must mean the same: 2 and 2.0 share a replay. `layout` is `layout_of(tensors)`."""
    if not (operator.replays and shortcut.ENABLED) or (
        operator.replays is in_cuda and route == DEFAULT and tensors[0].is_cpu
    ):
        return _run_afresh(None, operator, route, settings, tensors)
    addresses = [*map(_address, tensors)]
    layout = layout or shortcut.layout_of(tensors)
    key = (operator, route, settings, _threads(), _deterministic(), layout, *map(_misalignment, addresses))
    for at in operator.planned_places:
        if settings[at] and (table := tensors[operator.first_of(settings, at)]).is_cpu:
            table = table.contiguous()
            key += (string_at(table.data_ptr(), table.nbytes),)
    replay = _replays.get(key)
    return replay(tensors, addresses) if replay else _run_afresh(key, operator, route, settings, tensors)
