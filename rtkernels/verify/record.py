"""What `check`, `bench`, the lab and the conformance suite know of an operator."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import rtkernels
from rtkernels.ops.plain_forms import PlainForm
from rtkernels.verify.calls import Call
from rtkernels.verify.cases import Case


@dataclass(frozen=True, kw_only=True)
class Kernels:
    """What the lab can change."""

    package: str  # in rtkernels.ops
    passes: tuple[str, ...]  # its functions in that package's cpu.py and cuda.py
    files: str  # a pattern for the bare names of its files in cuda_src
    launch_prefixes: tuple[str, ...] = ()  # of its parameters in the launch table
    typical: Sequence[Case] = ()  # small, but compiled as the usual workload is
    contention: Sequence[Case] = ()  # many samples on few pixels, so that a function's threads collide
    plain_forms: Mapping[str, PlainForm] = field(default_factory=dict)  # for "forward" and "backward"
    takes_filter: bool = False  # a `Sampler` changes it


@dataclass(frozen=True, kw_only=True, eq=False)
class Record:
    """Public functions that share kernels. Each is its own oracle, in float64 as "reference"."""

    name: str
    functions: Mapping[str, tuple[str, ...]]  # each one's name, and its arguments that have gradients
    cases: Sequence[Case]  # between them they reach every branch; simplest first
    examples: Sequence[Case]  # an ordinary case of each form, for the conformance suite
    kernels: Kernels
    # Arguments that have gradients only if a flag is set, by the flag's name.
    gradient_flags: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    workloads: Mapping[str, Callable[[], Call]] = field(default_factory=dict)  # the lab's default is first
    # Some of those again, with the same kernels and sampling pattern, but small enough for the emulator.
    small_workloads: Mapping[str, Callable[[], Call]] = field(default_factory=dict)
    suite: str = ""  # the benchmark's suite that has its rows
    rows: Callable[[str], Mapping[str, Any]] = lambda device: {}  # it beside its peers: see tune/rows.py
    any_order: bool = False  # it has second and forward-mode derivatives, and may not refuse them
    selects: bool = False  # it picks rows of its inputs, so the result's size depends on their values
    # The position of coordinates whose slopes jump at pixel centres, if float32's rounding can put a case's
    # samples on either side.
    kinked: int | None = None
    # Along this axis of the arguments at these positions, a call can be cut in two.
    divisible: tuple[int, tuple[int, ...]] | None = None
    # Small cases that run the same compiled kernels as a call. The default is the quick ones, in its dtype.
    like: Callable[[Call], Sequence[Case]] | None = None
    # The public call, from an operator's record of arguments, where that is not the function's own.
    captured: Callable[[Any], Call] | None = None

    def miniatures(self, calls: Sequence[Call]) -> list[Case]:
        """Small cases that run the same compiled kernels as these calls."""
        if self.like:
            return list(dict.fromkeys(case for call in calls for case in self.like(call)))
        dtypes = dict.fromkeys(call.tensors()[0].dtype for call in calls)
        return [replace(case, dtype=dtype) for dtype in dtypes for case in self.cases if case.quick]

    def call(self, function: str, *args: Any, **kwargs: Any) -> Call:
        """With every gradient that the function gives for these arguments."""
        bound = inspect.signature(getattr(rtkernels, function)).bind(*args, **kwargs).arguments
        names = {*self.functions[function]}
        names.update(*(more for flag, more in self.gradient_flags.items() if bound.get(flag)))
        keys = [(name if name in kwargs else i, name) for i, name in enumerate(bound)]
        wanted = tuple(key for key, name in keys if name in names and bound[name] is not None)
        return Call(function, args, kwargs, wanted)
