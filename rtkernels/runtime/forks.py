"""Makes a fork wait while another thread imports or compiles a kernel.

A forked child has only the forking thread, so a lock that any other held would stay locked for good.
"""

from __future__ import annotations

import importlib
import logging  # noqa: F401  (later hooks run first, and ours must precede logging's: Numba needs that lock)
import os
import sys
import threading
from contextlib import ExitStack
from typing import Any

# Hold this around any work that takes locks or pipes which a child would inherit.
postponed = threading.RLock()
_held = ExitStack()


def _finish_imports() -> None:
    """A first call imports its kernels, under a lock for each module. Python has no public list of them."""
    machinery: Any = importlib._bootstrap  # type: ignore[attr-defined]
    finished: set[str] = set()
    while names := {n for n in list(machinery._module_locks) if n.startswith("rtkernels")} - finished:
        for name in names:
            machinery._lock_unlock_module(name)
        finished |= names


def _wait() -> None:
    _held.enter_context(postponed)
    _finish_imports()
    # Numba has one compiler lock, which the program's own functions take too.
    if lock := getattr(sys.modules.get("numba.core.compiler_lock"), "global_compiler_lock", None):
        _held.enter_context(lock)


def _resume() -> None:
    _held.pop_all().close()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_wait, after_in_parent=_resume, after_in_child=_resume)
