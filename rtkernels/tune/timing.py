"""Times contenders side by side, after checking that they compute the same thing."""

from __future__ import annotations

import contextlib
import ctypes
import math
import re
import statistics
import sys
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from rtkernels.torch import kept_memory
from rtkernels.torch.private import keep_gpu_busy

Run = Callable[[], Any]  # gives an array, or a list of them

_LEAST_ROUNDS = 5
_TURN_SECONDS = 0.01  # quick calls are repeated for this long in each turn
# Calls shorter than this get an untimed one first, as in a training loop. During a slow peer's turn the
# caches go cold, and a virtual machine hands free memory back to its host.
_WARM_UP_SECONDS = 3.0
_MOST_QUEUED = 10  # calls; the driver's queue holds about a thousand launches
_CYCLES_PER_MILLISECOND = 2e6  # roughly


@dataclass
class Contest:
    """The first contender is the baseline: the others must agree with it, and ratios are to it.

    Those in `unlike` compute something else on purpose, and are only timed.
    """

    contenders: Mapping[str, Run]
    tolerance: float = 1e-4
    unlike: tuple[str, ...] = ()
    notes: dict[str, float] = field(default_factory=dict)  # figures of the workload, such as its floor
    # Memory is measured on these, for contenders that keep a pool of their own and so would show none.
    unpooled: Mapping[str, Run] = field(default_factory=dict)


@dataclass
class Timing:
    name: str
    milliseconds: float | None = None
    ratio: float | None = None  # its time over the baseline's
    gpu_milliseconds: float | None = None  # with the host far ahead, so that the GPU never waits for it
    gpu_ratio: float | None = None
    peak_megabytes: float | None = None
    error: float | None = None
    problem: str = ""  # why it was not timed


def relative_error(found: Any, expected: Any) -> float:
    """The largest ‖found - expected‖ / ‖expected‖ over the arrays; infinite for NaN or another shape."""
    if isinstance(expected, (list, tuple)):
        alike = len(found) == len(expected)
        return max(map(relative_error, found, expected), default=0.0) if alike else math.inf
    expected = torch.as_tensor(expected).detach().double()
    found = torch.as_tensor(found).detach().to(expected)
    if found.shape != expected.shape:
        return math.inf
    error = ((found - expected).norm() / expected.norm().clamp(min=1e-300)).item()
    return math.inf if math.isnan(error) else error


def _resident_bytes(field_name: str) -> int:
    return int(re.findall(rf"{field_name}:\s*(\d+)", Path("/proc/self/status").read_text())[0]) * 1024


def peak_megabytes(run: Run, device: str) -> float | None:
    """How far one call raises memory use, its results included. None where the system cannot tell."""
    if device != "cpu":
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        run()
        return (torch.cuda.max_memory_allocated(device) - before) / 1e6
    if sys.platform != "linux":
        return None
    kept_memory.release()
    try:
        with contextlib.suppress(AttributeError):
            ctypes.CDLL(None).malloc_trim(0)  # or the call would reuse freed pages unseen
        Path("/proc/self/clear_refs").write_text("5")
        before = _resident_bytes("VmRSS")
    except OSError:
        return None
    results = run()
    peak = max(_resident_bytes("VmHWM"), _resident_bytes("VmRSS"))
    del results
    return max(0, peak - before) / 1e6


def _seconds_per_call(run: Run, repeats: int, device: str) -> float:
    wait = (lambda: None) if device == "cpu" else lambda: torch.cuda.synchronize(device)
    wait()
    start = time.perf_counter()
    for _ in range(repeats):
        run()
    wait()
    return (time.perf_counter() - start) / repeats


def median_milliseconds(
    contenders: Mapping[str, Run], device: str = "cpu", seconds: float = 2.0
) -> dict[str, float]:
    """Whole calls, the contenders taking turns, so that a drift in the machine's speed hits all alike."""
    rough = {name: _seconds_per_call(run, 1, device) for name, run in contenders.items()}
    samples: dict[str, list[float]] = {name: [] for name in contenders}
    rounds, deadline = 0, time.perf_counter() + seconds
    while contenders and (rounds < _LEAST_ROUNDS or time.perf_counter() < deadline):
        rounds += 1
        for name, run in contenders.items():
            if rough[name] < _WARM_UP_SECONDS:
                run()
            samples[name].append(_seconds_per_call(run, math.ceil(_TURN_SECONDS / rough[name]), device))
    return {name: statistics.median(times) * 1e3 for name, times in samples.items()}


def _queued_milliseconds(run: Run, milliseconds: float, device: str) -> float:
    """The GPU sleeps while the calls are queued, and is timed from when it wakes."""
    repeats = min(_MOST_QUEUED, math.ceil(_TURN_SECONDS * 1e3 / milliseconds))
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    with torch.cuda.device(device):
        keep_gpu_busy(int((2 * repeats * milliseconds + 1) * _CYCLES_PER_MILLISECOND))
        start.record()
        for _ in range(repeats):
            run()
        end.record()
    end.synchronize()
    return start.elapsed_time(end) / repeats


def gpu_milliseconds(
    contenders: Mapping[str, Run], whole: Mapping[str, float], device: str
) -> dict[str, float]:
    """Medians of the GPU's own time. `whole` are those of whole calls. A call that waits counts its wait."""
    rounds = [
        {name: _queued_milliseconds(run, whole[name], device) for name, run in contenders.items()}
        for _ in range(_LEAST_ROUNDS)
    ]
    return {name: statistics.median(times[name] for times in rounds) for name in contenders}


def hold(contest: Contest, device: str = "cpu", seconds: float = 2.0) -> list[Timing]:
    """A contender that fails or disagrees is reported and not timed. The baseline's failure is raised."""
    baseline, *others = contest.contenders
    expected, timings = contest.contenders[baseline](), [Timing(baseline)]
    for name in others:
        timings.append(timing := Timing(name))
        try:
            found = contest.contenders[name]()
        except Exception as error:
            timing.problem = f"failed: {type(error).__name__}: {str(error).strip().partition(chr(10))[0]}"
            continue
        if name not in contest.unlike:
            timing.error = relative_error(found, expected)
            if timing.error > contest.tolerance:
                timing.problem = f"disagrees by {timing.error:.1e}"
    expected = found = None
    sound = {timing.name: contest.contenders[timing.name] for timing in timings if not timing.problem}
    medians = median_milliseconds(sound, device, seconds)
    queued = {} if device == "cpu" else gpu_milliseconds(sound, medians, device)
    for timing in timings:
        if (name := timing.name) in sound:
            timing.milliseconds, timing.ratio = medians[name], medians[name] / medians[baseline]
            timing.peak_megabytes = peak_megabytes(contest.unpooled.get(name, sound[name]), device)
        if name in queued:
            timing.gpu_milliseconds, timing.gpu_ratio = queued[name], queued[name] / queued[baseline]
    return timings
