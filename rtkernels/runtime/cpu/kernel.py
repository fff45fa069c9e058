"""Compiles a CPU kernel with Numba, caches it on disk, and runs its tasks.

A kernel is a function `body(task, worker, arguments)`, where `arguments` is a NamedTuple of ints
(addresses among them) and floats. Each worker has a range of the tasks, so that from one pass to the
next it meets the same memory in its own cache. When that is done it helps with the others' ranges.
"""

from __future__ import annotations

import ctypes
import inspect
import struct
import types
import typing
from collections.abc import Callable, Iterator
from functools import cache
from pathlib import Path
from typing import Any, Protocol

import numba
from numba.core.ccallback import CFunc
from numba.extending import intrinsic

from rtkernels.runtime import forks
from rtkernels.runtime.arrays import Array
from rtkernels.runtime.cpu import simd, threads
from rtkernels.runtime.cpu.caching import cached, digest
from rtkernels.runtime.cpu.memory import Pointer
from rtkernels.runtime.cpu.vectors import VECTORS

Address = Array | int
Body = Callable[[Any, Any, Any], None]

_SIGNATURE = numba.void(numba.int64, numba.int64)
_HEADER = 2  # words before the arguments: the numbers of tasks and of workers
_COUNTER_WORDS = 16  # after them, each range counts its claimed tasks in cache lines of its own

# A placeholder: each kernel gets a copy of `_work` with its own globals.
_traced: Any = None


def _work(block: int, worker: int) -> None:
    _traced(block, worker)


def _claimed_tasks(words: Pointer, counters: Pointer, worker: simd.Value) -> Iterator[simd.Value]:
    """A run-time loop over the tasks that this worker wins: in its own range, then in the others."""
    builder, word = simd.builder, simd.TYPES["int64"]
    tasks, workers = words[0], words[1]
    for turn in simd.loop(worker, worker + workers):
        owner = turn % workers
        first, end = tasks * owner // workers, tasks * (owner + 1) // workers
        counter = builder.inttoptr((counters + owner * _COUNTER_WORDS).address.ir, word.as_pointer())
        claim = builder.append_basic_block("claim")
        builder.branch(claim)
        builder.position_at_end(claim)
        task = first + simd.Value(builder.atomic_rmw("add", counter, word(1), "monotonic"))
        with simd.when(task < end):
            yield task
            builder.branch(claim)


def _trace(body: Body, arguments: Any, dtypes: list[str], first_counter: int) -> Any:
    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        with simd.tracing(builder):
            block, worker = map(simd.Value, values)
            fields = arguments(*[Pointer(block, dtype)[_HEADER + i] for i, dtype in enumerate(dtypes)])
            words = Pointer(block, "int64")
            for task in _claimed_tasks(words, words + first_counter, worker):
                body(task, worker, fields)
        return context.get_dummy_value()

    return intrinsic(lambda _, block, worker: (_SIGNATURE, emit))


@cache
def _words(count: int) -> Any:
    return ctypes.c_int64 * count


class Performer(Protocol):
    """The part of a `Host` that runs a step, and may record it."""

    def perform(self, step: Callable[..., None], *arguments: Any) -> None: ...


class CpuKernel:
    def __init__(self, body: Body, arguments: Any, name: str) -> None:
        dtypes = [
            "float64" if hint is float else "int64" for hint in typing.get_type_hints(arguments).values()
        ]
        layout = struct.Struct("qq" + "".join("d" if dtype == "float64" else "q" for dtype in dtypes))
        self._pack_into, self._first_counter = layout.pack_into, _HEADER + len(dtypes) + _COUNTER_WORDS
        scope = {**globals(), "_traced": _trace(body, arguments, dtypes, self._first_counter)}
        entry = types.FunctionType(_work.__code__, scope, name)
        entry.__qualname__ = name  # its symbol, which must differ from those of kernels cached earlier
        callback = CFunc(entry, (_SIGNATURE.args, _SIGNATURE.return_type), locals={}, options={})
        self._compiled = cached(callback, name)
        self._compiled.compile()
        self._call = self._compiled.ctypes

    def run(self, host: Performer, tasks: int, workers: int, arguments: tuple[Any, ...]) -> None:
        """As a step that `host` may record, so an address should be given as its `Array`."""
        host.perform(self.start, tasks, workers, *arguments)

    def start(self, tasks: int, workers: int, *arguments: Any) -> None:
        """`worker` stays below `workers`. The result must not depend on who does which task."""
        workers = min(workers, tasks) or 1
        block = _words(self._first_counter + workers * _COUNTER_WORDS)()
        self._pack_into(block, 0, tasks, workers, *arguments)
        address = ctypes.addressof(block)
        if workers < 2 or not threads.spread(self._compiled.address, address, workers):
            self._call(address, 0)


def cpu_kernel(arguments: Any) -> Callable[[Callable[..., Any]], Callable[..., CpuKernel]]:
    """Decorates a function that makes a body for some specialisation, giving a cached getter.

    The body is traced (see `simd`). The specialisation's `repr` must identify it across processes.
    """

    def decorate(make_body: Callable[..., Any]) -> Callable[..., CpuKernel]:
        @cache
        def getter(*specialisation: Any) -> CpuKernel:
            file = Path(inspect.getfile(make_body))  # which may lie outside the package
            source = file.read_bytes() if file.is_file() else b""
            key = digest(repr((make_body.__module__, specialisation, VECTORS)).encode(), source)
            with forks.postponed:
                return CpuKernel(make_body(*specialisation), arguments, f"{make_body.__name__}_{key}")

        return getter

    return decorate
