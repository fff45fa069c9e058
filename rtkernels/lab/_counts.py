"""The emulator's counts of memory traffic, for the tables of `bench` and `resources`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from rtkernels.runtime import emulator
from rtkernels.verify.calls import Call, listed
from rtkernels.verify.records import functions

HEADINGS = ("sectors", "atomics", "bank conflicts")
_NOT_TIMES = "Sectors, atomics and bank conflicts are counts from the emulator, not times."
_MOST_ELEMENTS = 1 << 20  # in the inputs and results; a few seconds' work


class Counted(NamedTuple):
    by_kernel: dict[str, emulator.Counts]
    remarks: list[str]


def _is_small(calls: Sequence[Call], runner: Callable[[Call], Callable[[], Any]]) -> bool:
    size = sum(x.numel() for call in calls for x in call.tensors())
    with emulator.dry_run():
        for call in calls if size <= _MOST_ELEMENTS else ():
            size += sum(torch.as_tensor(x).numel() for x in listed(runner(call)()))
    return size <= _MOST_ELEMENTS


def count(label: str, calls: Sequence[Call], runner: Callable[[Call], Callable[[], Any]]) -> Counted:
    """`runner(call)` gives a function that makes the call in the emulator. `label` names the workload."""
    record, remarks = functions().get(calls[0].function), [_NOT_TIMES]
    if record and label in record.small_workloads:
        calls = [record.small_workloads[label]()]
        remarks.append(f"The counts of {label} are for a small version of it.")
    elif not _is_small(calls, runner):
        return Counted({}, [f"No counts for {label}: the emulator takes up to {_MOST_ELEMENTS:,} elements."])
    try:
        with emulator.counting() as found:
            for call in calls:
                runner(call)()
    except RuntimeError as error:  # such as a fault, or inline PTX
        return Counted({}, [f"No counts for {label}: {error}"])
    return Counted(found, remarks)
