"""Builds and loads the code that all translated kernels share: `support/`, and the loops of `gathers`."""

from __future__ import annotations

import ctypes
import os
from pathlib import Path
from typing import Any

from rtkernels.runtime import forks
from rtkernels.runtime.cuda import nvrtc
from rtkernels.runtime.ptx import gathers, machine, state
from rtkernels.runtime.ptx.context import SUPPORT, Mode
from rtkernels.runtime.ptx.linking import Linked
from rtkernels.runtime.ptx.translation import translate

_LOCK_TABLE_BYTES = gathers.LOCKS * gathers.LOCK_BYTES
_WORKER_ENTRY = """
define void @rtkernels_start_{0}(i64 %launch, i64 %number) nounwind {{
  %packed = alloca [3 x i64]
  %first = getelementptr i64, ptr %packed, i64 1
  %second = getelementptr i64, ptr %packed, i64 2
  store i64 %launch, ptr %first
  store i64 %number, ptr %second
  call i32 @rtkernels_run_{0}(ptr null, ptr %packed)
  ret void
}}"""
# What CUDA C++ cannot say: a call of machine code, the C functions that start a worker, and a signal handler.
_NATIVE = f"""
@rtkernels_locks = global [{_LOCK_TABLE_BYTES} x i8] zeroinitializer, align 64
@rtkernels_interruptible = global ptr null

define internal i32 @rtkernels_invoke(ptr, ptr %packed) alwaysinline nounwind {{
  %given = load [4 x ptr], ptr %packed
  %function = extractvalue [4 x ptr] %given, 1
  %first = extractvalue [4 x ptr] %given, 2
  %second = extractvalue [4 x ptr] %given, 3
  %state = call i32 %function(ptr %first, ptr %second)
  %word = zext i32 %state to i64
  store i64 %word, ptr %packed
  ret i32 0
}}

define void @rtkernels_interrupt(i32) nounwind {{
  %launch = load volatile ptr, ptr @rtkernels_interruptible
  store volatile <2 x i64> splat (i64 1), ptr %launch, align 8  ; its `stop` and `interrupted`
  ret void
}}
{_WORKER_ENTRY.format("blocks")}
{_WORKER_ENTRY.format("function")}
"""
_Start = ctypes.CFUNCTYPE(None, ctypes.c_int64, ctypes.c_int64)


def _build() -> tuple[list[str], bytes]:
    files = {path.name: path.read_text() for path in Path(__file__).with_name("support").iterdir()}
    text = f'{state.header()}\n#include "scheduler.cu"'
    options = ["--std=c++17", "-arch=compute_80", "-rdc=true"]
    linked = Linked([nvrtc.compile_source(text, "support.cu", options, headers=files).ptx])
    roots = [each for each in linked.functions if each.body and not each.name.startswith("_Z")]
    context, _ = translate(linked, roots, Mode(trusted=True))
    for size in gathers.SIZES:
        gathers.define_gather_and_scatter(context, size)
    listing = context.listing
    del listing.declarations[f"{SUPPORT}invoke"], listing.declarations[f"{SUPPORT}locks"]
    exported = [name for name, code in listing.functions.items() if code.is_exported]
    return [*exported, f"{SUPPORT}locks"], machine.compile_ir(f"{listing}\n{_NATIVE}", optimise=True)


class Scheduler:
    """`start_blocks` and `start_function` take the address of a launch record and a worker's number."""

    def __init__(self) -> None:
        symbols, code = machine.cached("scheduler", _build)
        self._code = loaded = machine.Loaded(code)
        for symbol in symbols:
            loaded.share(symbol)
        self.start_blocks_address = loaded.address(f"{SUPPORT}start_blocks")
        self.start_blocks: Any = _Start(self.start_blocks_address)
        self.start_function: Any = _Start(loaded.address(f"{SUPPORT}start_function"))
        self.interrupt_handler = loaded.address(f"{SUPPORT}interrupt")
        self.interruptible = ctypes.c_int64.from_address(loaded.address(f"{SUPPORT}interruptible"))
        if hasattr(os, "register_at_fork"):  # another thread may have held one
            locks = loaded.address(f"{SUPPORT}locks")
            os.register_at_fork(after_in_child=lambda: ctypes.memset(locks, 0, _LOCK_TABLE_BYTES))


_loaded: list[Scheduler] = []


def scheduler() -> Scheduler:
    """There must be only one, since kernels are bound to its locks."""
    if not _loaded:
        with forks.postponed:
            _loaded[:] = _loaded or [Scheduler()]
    return _loaded[0]
