"""Compiles a CPU kernel with Numba, caches it on disk, and runs its tasks.

A kernel is a function `body(task, worker, arguments)`, where `arguments` is a NamedTuple of ints
(addresses among them) and floats. Each worker has a range of the tasks, so that from one pass to the
next it meets the same memory in its own cache. When that is done it helps with the others' ranges.
"""

from __future__ import annotations

import ctypes
import hashlib
import inspect
import struct
import types
import typing
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

import numba
from numba.core import cgutils
from numba.extending import intrinsic

from rtkernels.runtime.arrays import Array
from rtkernels.runtime.cpu import simd, threads
from rtkernels.runtime.cpu.memory import Pointer
from rtkernels.runtime.host import Host

Address = Array | int
Body = Callable[[Any, Any, Any], None]

_HEADER = 2  # words before the arguments: the numbers of tasks and of workers
_COUNTER_WORDS = 16  # after them, each range counts its claimed tasks in cache lines of its own

# Placeholders: each kernel gets a copy of `_work` with its own globals, since Numba's cache
# never hits for a closure over compiled functions.
_body: Any = None
_read_arguments: Any = None
_first_counter = 0


@intrinsic
def _claim_task(_: Any, block: Any, first_counter: Any, turn: Any) -> Any:
    """The next task of range `turn`, counted round, or -1."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        with simd.tracing(builder):
            address, first, turn = map(simd.Value, values)
            words, word = Pointer(address, "int64"), simd.TYPES["int64"]
            tasks, workers = words[0], words[1]
            own = turn % workers
            counter = builder.inttoptr((words + first + own * _COUNTER_WORDS).address.ir, word.as_pointer())
            task = tasks * own // workers + simd.Value(
                builder.atomic_rmw("add", counter, word(1), "monotonic")
            )
            return simd.select(task < tasks * (own + 1) // workers, task, -1).ir

    return numba.int64(numba.int64, numba.int64, numba.int64), emit


@intrinsic
def _count_workers(_: Any, block: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        with simd.tracing(builder):
            return Pointer(simd.Value(values[0]), "int64")[1].ir

    return numba.int64(numba.int64), emit


def _work(block: int, worker: int) -> None:
    arguments, turn, end = _read_arguments(block), worker, worker + _count_workers(block)
    while turn < end:
        task = _claim_task(block, _first_counter, turn)
        if task < 0:
            turn += 1
        else:
            _body(task, worker, arguments)


def _reader(arguments: Any, dtypes: list[str]) -> Any:
    kind = numba.types.BaseTuple.from_types([getattr(numba, dtype) for dtype in dtypes], arguments)

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        with simd.tracing(builder):
            fields = [Pointer(simd.Value(values[0]), dtype)[_HEADER + i].ir for i, dtype in enumerate(dtypes)]
        return context.make_tuple(builder, kind, fields)

    return intrinsic(lambda _, block: (kind(numba.int64), emit))


def _traced(body: Body, arguments: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        with simd.tracing(builder):
            fields = [simd.Value(field) for field in cgutils.unpack_tuple(builder, values[2])]
            body(simd.Value(values[0]), simd.Value(values[1]), arguments(*fields))
        return context.get_dummy_value()

    return intrinsic(lambda _, task, worker, fields: (numba.void(task, worker, fields), emit))


@cache
def _source_digest(folder: Path) -> str:
    """Numba only watches the entry's own file, so the key covers all that a kernel may be made of."""
    here = Path(__file__).parent
    files = [*here.glob("*.py"), *folder.glob("*.py"), *folder.parent.glob("sampling/*.py")]
    return hashlib.sha256(b"".join(file.read_bytes() for file in sorted(files))).hexdigest()


@cache
def _words(count: int) -> Any:
    return ctypes.c_int64 * count


class CpuKernel:
    def __init__(self, body: Any, arguments: Any, name: str) -> None:
        dtypes = [
            "float64" if hint is float else "int64" for hint in typing.get_type_hints(arguments).values()
        ]
        layout = struct.Struct("qq" + "".join("d" if dtype == "float64" else "q" for dtype in dtypes))
        self._pack_into, self._first_counter = layout.pack_into, _HEADER + len(dtypes) + _COUNTER_WORDS
        if not isinstance(body, numba.core.dispatcher.Dispatcher):
            body = _traced(body, arguments)
        scope = {**globals(), "_body": body, "_read_arguments": _reader(arguments, dtypes)}
        scope["_first_counter"] = self._first_counter
        entry = types.FunctionType(_work.__code__, scope, name)
        # A name of its own gives it cache files of its own; processes race on a shared index.
        entry.__qualname__ = name
        signature = numba.void(numba.int64, numba.int64)
        self._compiled = threads.cached_if_possible(lambda cache: numba.cfunc(signature, cache=cache)(entry))
        self._call = self._compiled.ctypes

    def run(self, host: Host, tasks: int, workers: int, arguments: tuple[Any, ...]) -> None:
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

    A plain function is traced (see `simd`); a `numba.njit` one is called as it is, and should be
    `forceinline`, like its helpers. The specialisation's `repr` must identify it across processes.
    """

    def decorate(make_body: Callable[..., Any]) -> Callable[..., CpuKernel]:
        @cache
        def getter(*specialisation: Any) -> CpuKernel:
            key = (
                repr(specialisation)
                + make_body.__module__
                + _source_digest(Path(inspect.getfile(make_body)).parent)
            )
            name = f"{make_body.__name__}_{hashlib.sha256(key.encode()).hexdigest()[:24]}"
            return CpuKernel(make_body(*specialisation), arguments, name)

        return getter

    return decorate
