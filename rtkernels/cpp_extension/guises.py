"""Decides which of a call's CPU tensors pass for CUDA tensors.

Most sources refuse a tensor that is not `is_cuda()`. Some have a CPU path, and some want one tensor of each
kind. So a call is first tried with the truth. If it is refused over a device before it has done anything, it
is tried again with other answers, and the function remembers the ones that worked.

A *guise* is a number with one bit for each tensor argument, which is set if that one says it is on a GPU.
"""

from __future__ import annotations

import re
from typing import NamedTuple

TRUTH, ALL_CUDA = 0, -1
KERNELS_FIRST = False  # set it where CPU tensors stand for CUDA ones, and a CPU path is not wanted
_ABOUT_DEVICES = re.compile("cuda|gpu", re.IGNORECASE)


class Attempt(NamedTuple):
    guise: int
    error: RuntimeError
    questions: int  # how often it had asked about a tensor, which shows how far it got
    asked_last: bool  # whether the last question was about a device
    located: int  # the position of the last argument whose device it asked for, or -1


def next_guise(attempts: list[Attempt]) -> int | None:
    """What to try after these have failed, or None if nothing would help."""
    last, best = attempts[-1], furthest(attempts)
    if last is best and not last.asked_last and not _ABOUT_DEVICES.search(str(last.error)):
        return None
    candidates = [TRUTH, ALL_CUDA]
    candidates += [best.guise ^ 1 << best.located] if best.asked_last and best.located >= 0 else []
    tried = {each.guise for each in attempts}
    return next((guise for guise in candidates if guise not in tried), None)


def furthest(attempts: list[Attempt]) -> Attempt:
    """Its error is the one to report: "must be contiguous", and not "must be a CUDA tensor"."""
    return max(attempts, key=lambda each: (each.questions, not each.asked_last))
