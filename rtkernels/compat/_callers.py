"""Tells a program's calls from those of the libraries that must always know the real machine."""

from __future__ import annotations

import sys

# Each has a CPU path, and a GPU path that goes round torch's Python interface.
_TOLD_THE_TRUTH = frozenset({"rtkernels", "torch", "torchvision", "triton", "spconv", "cumm"})


def calling_package(depth: int = 2) -> str:
    """The top-level package of the code that called the function that asks."""
    try:
        return str(sys._getframe(depth).f_globals.get("__name__")).partition(".")[0]
    except ValueError:  # called by compiled code, as the first function of a thread
        return ""


def called_by_program() -> bool:
    return calling_package(3) not in _TOLD_THE_TRUTH
