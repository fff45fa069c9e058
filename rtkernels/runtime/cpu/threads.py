"""The one Numba parallel loop, which starts any kernel's workers, and the rules for using it safely."""

from __future__ import annotations

import contextlib
import ctypes
import multiprocessing
import os
import sys
import threading
from functools import cache
from pathlib import Path
from typing import Any

import numba
from llvmlite import ir
from numba.extending import intrinsic

from rtkernels.runtime import forks
from rtkernels.runtime.cpu.caching import cached

_PF_FORKNOEXEC = 0x40
# Waking a worker costs about as much as this many multiply-adds.
_WORK_PER_WORKER = 200_000
_TASKS_PER_WORKER = 8


def _was_forked() -> bool:
    """Also true when the fork came before this module was imported. Only Linux can tell."""
    if sys.platform != "linux":
        return False
    try:
        return bool(int(Path("/proc/self/stat").read_text().rpartition(")")[2].split()[6]) & _PF_FORKNOEXEC)
    except (OSError, ValueError, IndexError):
        return False


# Held while the pool is in use: Numba's workqueue layer aborts on a second caller. In a forked
# process it is held for good, since GNU OpenMP does not survive a fork.
_pool = threading.Lock()
if _was_forked():
    _pool.acquire()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=lambda: _pool.acquire(blocking=False))


def workers_for(multiply_adds: int, threads: int) -> int:
    return max(1, min(threads, multiply_adds // _WORK_PER_WORKER))


def tile_for(items: int, groups: int, workers: int) -> int:
    """How many of a group's items make a task, so that each worker gets several tasks."""
    tiles = 1 if workers == 1 else -(-_TASKS_PER_WORKER * workers // groups)
    return -(-items // tiles)


@intrinsic
def _call(_: Any, function: Any, block: Any, worker: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        kind = ir.FunctionType(ir.VoidType(), [ir.IntType(64)] * 2)
        builder.call(builder.inttoptr(values[0], kind.as_pointer()), values[1:])
        return context.get_dummy_value()

    return numba.void(numba.int64, numba.int64, numba.int64), emit


def _run_workers(function: int, block: int, workers: int) -> None:
    for worker in numba.prange(workers):
        _call(function, block, worker)


def _share_loaded_openmp() -> None:
    """Conda's torch uses LLVM's or Intel's OpenMP. Numba must bind to it, or two pools compete."""
    for name in ("libomp.so", "libiomp5.so"):
        with contextlib.suppress(OSError, AttributeError):
            ctypes.CDLL(name, os.RTLD_GLOBAL | os.RTLD_NOLOAD)


def _start_pool() -> None:
    _share_loaded_openmp()
    start_method = multiprocessing.get_start_method(allow_none=True)
    # Starting the pool sets the calling thread's OpenMP thread count, which torch shares.
    starter = threading.Thread(target=numba.get_num_threads)
    starter.start()
    starter.join()
    if start_method is None:  # it also fixes the start method
        multiprocessing.set_start_method(None, force=True)


@cache
def _parallel_loop() -> Any:
    with forks.postponed:
        _start_pool()
        loop = cached(numba.njit(_run_workers, parallel=True, nogil=True), "workers")
        loop.compile(numba.void(numba.int64, numba.int64, numba.int64))
        loop.disable_compile()
        return loop


def spread(function: int, block: int, workers: int) -> bool:
    """Calls `function(block, worker)` on each worker. False if the pool cannot be had."""
    # NUMBA_DISABLE_JIT spares C callbacks, as the kernels are, but not the parallel loop.
    if numba.config.DISABLE_JIT or not _pool.acquire(blocking=False):
        return False
    try:
        parallel_loop = _parallel_loop()
        workers, before = min(workers, numba.config.NUMBA_NUM_THREADS), numba.get_num_threads()
        if workers != before:
            numba.set_num_threads(workers)
        try:
            parallel_loop(function, block, workers)
        finally:
            if workers != before:
                numba.set_num_threads(before)
    finally:
        _pool.release()
    return True
