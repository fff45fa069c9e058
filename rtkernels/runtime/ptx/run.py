"""One run of translated code: its workspace, its calls back into Python, Ctrl-C, and how it ended."""

from __future__ import annotations

import ctypes
import signal
import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from rtkernels.runtime.errors import KernelFault, Unsupported
from rtkernels.runtime.ptx import faults, state
from rtkernels.runtime.ptx.regions import Region, Regions
from rtkernels.runtime.ptx.scheduler import scheduler
from rtkernels.runtime.ptx.state import LAUNCH, WORKER, Fault, State
from rtkernels.runtime.ptx.translation import Translated

_MOST_KEPT_BYTES = 64 << 20
_RECORD_BYTES = LAUNCH.size + -LAUNCH.size % 128
_HISTORY_BYTES = 32
_set_handler = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.c_int, ctypes.c_void_p)(
    ("PyOS_setsig", ctypes.pythonapi)
)


@dataclass
class Checks:
    """Asks for a checked launch, and gets what it finds besides faults."""

    order: int = 0  # of blocks and threads: 0 ascending, 1 descending, any other a shuffle
    patience: int = 1 << 28  # turns of one block's loops, before they count as endless
    counting: bool = False  # counts memory traffic, and does not look for races
    counts: tuple[int, ...] = (0, 0, 0)  # sectors, atomics and bank conflicts
    lines: dict[tuple[str, int], bool] = field(default_factory=dict)  # whether each was run


@dataclass
class Executable:
    """A kernel's or function's machine code, loaded."""

    name: str
    about: Translated
    address: int
    owner: Any
    variables: int  # the address of its program's
    argument_bytes: int
    call_python: Callable[[int, int, Run], None]  # takes a function's number and its arguments' address


class _Workspace:
    def __init__(self, size: int) -> None:
        self.size, self._memory = size, np.empty(size + 128, np.uint8)
        self.address = self._memory.ctypes.data + -self._memory.ctypes.data % 128
        self.record = (ctypes.c_int64 * (LAUNCH.size // 8)).from_address(self.address)


_spare: list[_Workspace] = []
_running: dict[int, Run] = {}


def _workspace(size: int) -> _Workspace:
    try:
        found = _spare.pop()
    except IndexError:
        return _Workspace(size)
    return found if found.size >= size else _Workspace(size)


@ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_int64, ctypes.POINTER(ctypes.c_int64))
def _call_back(worker: int, request: Any) -> int:
    run = _running[request[0]]
    try:
        run.executable.call_python(request[1], request[2], run)
    except BaseException as error:  # it cannot pass through machine code, which returns in its place
        run.errors[worker] = error
        return State.FAULTED
    return State.FINISHED


_CALL_BACK = ctypes.cast(_call_back, ctypes.c_void_p).value


def _whole_lines(size: int) -> int:
    return size + -size % 128


class Run:
    def __init__(
        self,
        executable: Executable,
        shape: tuple[int, ...],
        dynamic_shared_bytes: int,
        stack_bytes: int,
        arguments: int,
        regions: Regions,
        workers: int = 1,
        forgive_reads: bool = False,
        checks: Checks | None = None,
    ) -> None:
        """`shape` is the grid's three sizes and then the block's."""
        about, threads = executable.about, shape[3] * shape[4] * shape[5]
        self.executable, self.regions, self.checks, self.workers = executable, regions, checks, workers
        self.errors: dict[int, BaseException] = {}  # by worker
        self._shape, self._arguments, self._stack_bytes = shape, arguments, stack_bytes
        self._shared_bytes = shared_bytes = about.static_shared_bytes + dynamic_shared_bytes
        self._shared_offset = _whole_lines(WORKER.size + about.ranges * state.RANGE_BYTES)
        self._frames_offset = self._shared_offset + _whole_lines(shared_bytes + 1)
        units = -(-threads // about.width) * about.unit_bytes
        self._frames_bytes = _whole_lines(threads * about.frame_stride)
        self._worker_bytes = _whole_lines(
            self._frames_offset + self._frames_bytes + stack_bytes + 128 + units
        )
        self._workspace = _workspace(_RECORD_BYTES + workers * self._worker_bytes)
        self._first_worker = self._workspace.address + _RECORD_BYTES
        checking = self._prepare_checks(checks, threads) if checks else (0, 0, 0, 0)
        LAUNCH.words.pack_into(
            self._workspace.record, 0, 0, 0, 0, 0, 0, 0, 0, 0,
            executable.address, about.width, about.unit_bytes, about.frame_bytes, about.frame_stride,
            about.ranges, self._shared_offset, executable.variables, _CALL_BACK, id(self),
            *shape, dynamic_shared_bytes, shared_bytes, stack_bytes,
            arguments, executable.argument_bytes, self.regions.address, self._first_worker,
            self._worker_bytes, workers, forgive_reads, *checking,
        )  # fmt: skip

    def _prepare_checks(self, checks: Checks, threads: int) -> tuple[int, ...]:
        self._kept: list[Any] = []

        def zeros(size: int) -> int:
            self._kept.append(np.zeros(size + 1, np.uint8))
            return self._kept[-1].ctypes.data

        covered = zeros(len(self.executable.about.lines))
        if checks.counting:
            return checks.order, checks.patience, covered, 0
        self.regions = Regions(
            each._replace(history=zeros(((each.end - each.begin) // each.itemsize + 1) * _HISTORY_BYTES))
            if each.writable
            else each
            for each in [*self.regions, *self._shared_regions(self._first_worker)]
        )
        return checks.order, checks.patience, covered, zeros(-(-threads // 32) * 32 * 32 * 4)

    def _shared_regions(self, worker: int) -> list[Region]:
        about, base = self.executable.about, worker + self._shared_offset
        named = [
            (f"shared memory `{faults.spoken(name)}`", offset, size) for name, offset, size in about.shared
        ]
        if dynamic := self._shared_bytes - about.static_shared_bytes:
            named.append(("dynamic shared memory", about.static_shared_bytes, dynamic))
        return [Region(base + start, base + start + size, name, shared=True) for name, start, size in named]

    def readable(self) -> list[Region]:
        """All that the code may read, with each worker's own memory."""
        found = [
            *self.regions,
            Region(self._arguments, self._arguments + self.executable.argument_bytes, "the parameters"),
        ]
        for worker in range(
            self._first_worker, self._first_worker + self.workers * self._worker_bytes, self._worker_bytes
        ):
            found += [*self._shared_regions(worker), self.local_memory(worker)]
        return found

    def local_memory(self, worker: int = 0) -> Region:
        """Of the worker at this address, or else of the first."""
        frames = (worker or self._first_worker) + self._frames_offset
        return Region(frames, frames + self._frames_bytes + self._stack_bytes, "local memory")

    def perform(self, start: Callable[[int], None], interruptible: bool) -> str | None:
        """Calls `start` with the record's address. Says where the first forgiven read was, if any."""
        record, support, identity = self._workspace.record, scheduler(), id(self)
        # Python runs its handlers only between its own instructions. So Ctrl-C, where it would raise
        # KeyboardInterrupt, goes to a handler in machine code for the time being.
        hooked = interruptible and threading.current_thread() is threading.main_thread()
        hooked = hooked and signal.getsignal(signal.SIGINT) is signal.default_int_handler
        _running[identity] = self
        if hooked:
            outer_launch, support.interruptible.value = support.interruptible.value, self._workspace.address
            outer_handler = _set_handler(signal.SIGINT, support.interrupt_handler)
        try:
            start(self._workspace.address)
        finally:
            if hooked:
                _set_handler(signal.SIGINT, outer_handler)
                support.interruptible.value = outer_launch
            del _running[identity]
        _, interrupted, failed, stray_read, *counts = record[:7]
        if self.checks:
            self._report(self.checks, counts)
        error = KeyboardInterrupt() if interrupted else self._error(failed) if failed else None
        if self._workspace.size <= _MOST_KEPT_BYTES:
            _spare.append(self._workspace)
        if error:
            try:
                raise error
            finally:
                del (
                    error,
                    self.errors,
                )  # or they would keep each other alive, and the caller's arrays with them
        return faults.at(self.executable.about.sites[stray_read - 1]) if stray_read else None

    def _report(self, checks: Checks, counts: list[int]) -> None:
        checks.counts = tuple(counts)
        for was_run, chain in zip(self._kept[0].tolist(), self.executable.about.lines, strict=False):
            for line in faults.users_lines(chain):
                checks.lines[line] = bool(was_run) or checks.lines.get(line, False)

    def _error(self, worker_address: int) -> BaseException:
        worker, about = (
            WORKER.read(ctypes.string_at(worker_address, WORKER.words.size)),
            self.executable.about,
        )
        site = worker["fault_tag"] // 4
        where = self.executable.name + faults.at(about.sites[site])
        if worker["fault"] == Fault.UNSUPPORTED:
            return Unsupported(about.remarks[str(site)])
        if worker["fault"] != Fault.IN_PYTHON:
            cause = faults.describe(
                worker, self.readable(), about.sites, self.checks.patience if self.checks else 0
            )
        elif type(error := self.errors[worker_address]) is Unsupported:
            return Unsupported(f"{where}: {error}")
        elif type(error) is KernelFault and not hasattr(error, "place"):
            cause = str(error)
        else:
            return error
        *_, x, y, _ = self._shape
        thread = (
            worker["fault_thread"] % x,
            worker["fault_thread"] // x % y,
            worker["fault_thread"] // (x * y),
        )
        block = worker["block_x"], worker["block_y"], worker["block_z"]
        whose = " (block {},{},{}, thread {},{},{})".format(*block, *thread) if about.unit_bytes else ""
        fault = KernelFault(f"{where}: {cause}{whose}")
        vars(fault)["place"] = where
        return fault
