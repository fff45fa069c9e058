"""Records what a pass allocates and launches, and replays that for later tensors of the same layout.

Checking and planning a call take longer than most kernels do on a GPU, and a model repeats a few layouts.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor

from rtkernels.runtime.arrays import Array, Shape, Stream
from rtkernels.runtime.route import resolve
from rtkernels.torch import memory
from rtkernels.torch.bridge import TorchHost, current_stream, gpu_of, hidden_from_dynamo, tensor_of, view

# pass(host, arrays, *settings). The first array decides the device.
Pass = Callable[..., Sequence[Array | None]]
Replay = Callable[[Sequence[Tensor], list[int]], list[Any]]

_MOST_LAYOUTS = 2048
_MOST_CONSTANT_BYTES = 16 << 10  # of a table that a replay keeps alive

_seen: set[Hashable] = set()
_replays: dict[Hashable, Replay | None] = {}
_address = Tensor.data_ptr
_misalignment = (15).__and__  # kernels are specialised on alignment, up to 16 bytes
_threads, _deterministic = torch.get_num_threads, torch._C._get_deterministic_algorithms


def forget() -> None:
    _seen.clear()
    _replays.clear()


def _copy(destination: Tensor, to_layout: Any, source: Tensor, from_layout: Any) -> None:
    destination.as_strided(*to_layout).copy_(source.as_strided(*from_layout))


class _Recorder(TorchHost):
    """Notes each argument of a step as (kind, index), where a tensor's index is its place in `tensors`."""

    def __init__(self, route: str, inputs: Sequence[Array]) -> None:
        super().__init__(inputs[0].device, route)
        self.inputs, self.replayable = len(inputs), True
        self.tensors: list[Tensor] = [array.owner for array in inputs]
        self.constants: list[Any] = []
        self.tables: list[Array] = []
        self.steps: list[tuple[Callable[..., Any], list[tuple[str, int]]]] = []

    def _place(self, tensor: Tensor) -> int | None:
        return next((place for place, known in enumerate(self.tensors) if known is tensor), None)

    def _note(self, argument: Any) -> tuple[str, int]:
        if type(argument) is Stream:
            return "stream", 0
        if isinstance(argument, Tensor) and (place := self._place(argument)) is not None:
            return "tensor", place
        if type(argument) is Array:
            if (place := self._place(argument.owner)) is not None:
                self.replayable &= argument.address == argument.owner.data_ptr()
                return "address", place
            self.replayable &= argument.size * argument.itemsize <= _MOST_CONSTANT_BYTES
            self.tables.append(argument)
            argument = argument.address
        self.constants.append(argument)
        return "constant", len(self.constants) - 1

    def _record(self, step: Callable[..., Any], *arguments: Any) -> None:
        if self.replayable:
            self.steps.append((step, [*map(self._note, arguments)]))

    def forbid_replay(self) -> None:
        self.replayable = False

    def empty(self, shape: Shape, dtype: str, strides: Shape | None = None) -> Array:
        array = super().empty(shape, dtype, strides)
        if self.replayable:
            self.tensors.append(array.owner)
        return array

    def scratch(self, count: int, dtype: str) -> Array:
        return self.empty((count,), dtype)

    def zeros(self, shape: Shape, dtype: str, strides: Shape | None = None) -> Array:
        array = super().zeros(shape, dtype, strides)
        self._record(Tensor.zero_, array.owner)
        return array

    def copy(self, destination: Array, source: Array) -> None:
        super().copy(destination, source)
        layouts = [(array.shape, array.strides) for array in (destination, source)]
        self._record(_copy, destination.owner, layouts[0], source.owner, layouts[1])

    def perform(self, step: Callable[..., None], *arguments: Any) -> None:
        super().perform(step, *arguments)
        self._record(step, *arguments)

    def finish(self, results: Sequence[Array | None]) -> Replay | None:
        outputs = []
        for array in results:
            if array is not None and tensor_of(array) is not array.owner:
                outputs.append((self._note(array.owner), (array.shape, array.strides)))
            else:
                outputs.append((self._note(array and array.owner), ()))  # type: ignore[arg-type]
        used = {index for _, notes in self.steps for kind, index in notes if kind in ("tensor", "address")}
        # A result that no step touched was written behind our back.
        if not self.replayable or any(x and x.size and self._place(x.owner) not in used for x in results):
            return None
        gpu, inputs, count = gpu_of(self.device), self.inputs, len(self.tensors)
        allocations = [(tuple(x.shape), x.stride(), x.dtype, gpu) for x in self.tensors[inputs:]]
        # Where each kind starts in a replay's `values`.
        starts = {"stream": 0, "tensor": 1, "address": 1 + count, "constant": 1 + 2 * count}

        def picker(notes: list[tuple[str, int]]) -> Callable[[list[Any]], Any]:
            first, *others = [starts[kind] + index for kind, index in notes]
            return itemgetter(first, *others) if others else itemgetter(slice(first, first + 1))

        steps = [(step, picker(notes)) for step, notes in self.steps]
        picks = [(starts[kind] + index, layout) for (kind, index), layout in outputs]
        constants = [*self.constants, self.tables]

        def replay(tensors: Sequence[Tensor], addresses: list[int]) -> list[Any]:
            made = [memory.allocate(*allocation) for allocation in allocations]
            stream = 0 if gpu is None else current_stream(gpu)
            values: list[Any] = [stream, *tensors, *made, *addresses, *map(_address, made), *constants]
            for step, pick in steps:
                step(*pick(values))
            return [values[at].as_strided(*layout) if layout else values[at] for at, layout in picks]

        return replay


def _run_afresh(
    key: Hashable, function: Pass, route: str, tensors: Sequence[Tensor], settings: Any
) -> list[Any]:
    # Many layouts never come again, so only the second call is recorded. A variant's passes may do anything.
    if key in _seen and key not in _replays and not resolve(route)[1].functions:
        arrays = [view(tensor.detach()) for tensor in tensors]  # one tensor may be given twice
        results = function(recorder := _Recorder(route, arrays), arrays, *settings)
        _replays[key] = recorder.finish(results)
    else:
        arrays = [*map(view, tensors)]
        results = function(TorchHost(arrays[0].device, route), arrays, *settings)
        if len(_seen) >= _MOST_LAYOUTS:
            forget()
        _seen.add(key)
    return [array and tensor_of(array) for array in results]


@hidden_from_dynamo
def run(
    function: Pass, route: str, tensors: Sequence[Tensor], *settings: Hashable, layout: Hashable | None = None
) -> list[Any]:
    """The pass's results as tensors. Equal settings must mean the same: 2 and 2.0 share a replay.

    `layout` is the tensors' `shortcut.plain_layout`, if the caller has it.
    """
    addresses = [*map(_address, tensors)]
    layout = layout or tuple([(x.shape, x.stride(), x.dtype, x.device) for x in tensors])
    key = (function, route, settings, _threads(), _deterministic(), layout, *map(_misalignment, addresses))
    replay = _replays.get(key)
    return replay(tensors, addresses) if replay else _run_afresh(key, function, route, tensors, settings)
