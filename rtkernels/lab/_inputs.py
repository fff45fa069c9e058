"""What to check and time on: standard workloads, a user's arguments, or calls captured from a model."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

import rtkernels
from rtkernels.ops.declaration import operator_named
from rtkernels.runtime import emulator, route
from rtkernels.runtime.cuda.launch import CudaKernel
from rtkernels.verify.calls import Call, is_inexact, listed
from rtkernels.verify.cases import Case
from rtkernels.verify.record import Record
from rtkernels.verify.records import functions, record_of, workload


def built_in_name(function: Any) -> str | None:
    """The name of a public operator, given as itself or by name."""
    return next((name for name in functions() if function in (name, getattr(rtkernels, name))), None)


def as_tensor(argument: Any) -> Any:
    """A copy of a torch, NumPy or CuPy array, or of each in a list. Anything else is given back."""
    if isinstance(argument, list):
        return [as_tensor(item) for item in argument]
    if isinstance(argument, np.ndarray):
        return torch.from_numpy(argument.copy("K"))
    if isinstance(argument, Tensor):
        return argument.detach().clone()
    return torch.from_dlpack(argument).clone() if hasattr(argument, "__dlpack__") else argument


def make_call(function: str, args: Sequence[Any]) -> Call:
    """`function` is empty for a user's own, any of whose arrays but those of integers may have gradients."""
    args = tuple(map(as_tensor, args))
    if function:
        return record_of(function).call(function, *args)
    return Call("", args, {}, tuple(i for i, x in enumerate(args) if is_inexact(x)))


class UsersCase(Case):
    """Inputs of the user's, which are used as they come."""


@dataclass(frozen=True, kw_only=True, eq=False)
class Given(UsersCase):
    given: Call

    def build(self, random: torch.Generator) -> Call:
        return self.given

    def smaller(self) -> Iterator[Case]:
        """Each half of its queries or boxes."""
        if self.given.function and (divisible := record_of(self.given.function).divisible):
            axis, positions = divisible
            for half in (0, 1) if self.given.args[positions[0]].shape[axis] > 1 else ():
                halved = self.given.map(lambda x, half=half: x.chunk(2, axis)[half], positions)
                yield replace(self, given=halved)


@dataclass(frozen=True, kw_only=True, eq=False)
class Generated(UsersCase):
    """What the user's function of a size gives. The arguments at `generic` are converted to `dtype`."""

    varying = ("size",)

    make: Callable[[int], Any]
    size: int
    function: str
    generic: tuple[int, ...] = ()
    # Each size is made once, since the user's function may draw on a generator that we cannot seed.
    made: dict[int, Call] = field(default_factory=dict)

    def build(self, random: torch.Generator) -> Call:
        if self.size not in self.made:
            with torch.random.fork_rng([]):
                torch.default_generator.manual_seed(self.size)
                self.made[self.size] = make_call(self.function, listed(self.make(self.size)))
        return self.made[self.size].map(lambda x: x.to(self.dtype), self.generic)

    def __str__(self) -> str:
        return f"size {self.size}: {super().__str__()}"


def borders_of(chosen: str) -> tuple[str, str] | None:
    """Those of a route's sampler, for x and y."""
    filter = route.resolve(chosen)[1].filter
    return filter and (filter.border_x, filter.border_y)


class _Recorder(TorchFunctionMode):
    def __init__(self) -> None:
        self.calls: list[Call] = []

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **(kwargs or {}))
        if getattr(function, "namespace", None) == "rtkernels":
            name = function.name().removeprefix("rtkernels::")
            if record := functions().get(name):
                operator = operator_named(name)
                settings, tensors = operator.split([*args[:-1]])  # the last is the route
                arguments = operator.join(settings, as_tensor(tensors))
                call = record.captured(arguments) if record.captured else record.call(name, *arguments)
                self.calls.append(replace(call, borders=borders_of(args[-1])))
        return result


@contextmanager
def capture() -> Iterator[list[Call]]:
    """`with lab.capture() as calls: model(x)` keeps a copy of each operator call on torch tensors.

    A call has `.function`, `.args` and `.kwargs`. `check`, `bench`, `tune` and `show_points` take them.
    """
    with _Recorder() as recorder:
        yield recorder.calls


def workloads_for(inputs: Any, records: Sequence[Record], function: str) -> dict[str, list[Call]]:
    """By label, the calls that are timed together. A tuple holds the arguments of `function`."""
    workloads: dict[str, list[Call]] = {}
    items = inputs if isinstance(inputs, list) else [inputs]
    for item in items:
        if isinstance(item, str):
            workloads[item] = [call := workload(item)]
            if record_of(call.function) not in records:
                raise ValueError(f"the workload {item!r} calls {call.function}, which is not being compared")
        elif isinstance(item, tuple):
            label = f"inputs {len(workloads) + 1}" if len(items) > 1 else "inputs"
            workloads[label] = [make_call(function, item)]
        elif not isinstance(item, Call):
            raise TypeError(
                f"inputs holds a {type(item).__name__}; expected a workload's name, a tuple of arguments, "
                "or captured calls"
            )
        elif (record := functions().get(item.function)) in records or not (record or records):
            workloads.setdefault(f"captured {record.name}" if record else "inputs", []).append(item)
    if not workloads:
        raise ValueError(f"inputs holds no call of {function or 'this function'}")
    return workloads


def launched_kernels(call: Call, function: Callable[..., Any] | None, backward: bool) -> list[CudaKernel]:
    """What a call would run in the emulator, without running it there."""
    with emulator.dry_run() as launches:
        call.runner(backward, function)()
    return list(dict.fromkeys(kernel for kernel, _ in launches))
