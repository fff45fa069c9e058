"""Compiles kernels ahead of their launch: to report errors at once, and to show what they use."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping
from functools import cache
from weakref import WeakKeyDictionary

import torch

from rtkernels.lab._counts import HEADINGS, Counted
from rtkernels.lab._display import Table, Tabular
from rtkernels.lab._sources import MISSING_CRT, explained
from rtkernels.runtime import emulator
from rtkernels.runtime.cuda import nvrtc, toolkit
from rtkernels.runtime.cuda.launch import CompileError, CudaKernel

_reports: WeakKeyDictionary[CudaKernel, dict[int, nvrtc.Report]] = WeakKeyDictionary()


@cache
def has_nvrtc() -> bool:
    try:
        nvrtc.version()
    except toolkit.NoCompiler:
        return False
    return True


def _own_architecture() -> int:
    major, minor = torch.cuda.get_device_capability() if torch.cuda.is_available() else (9, 0)
    return 10 * major + minor


def usual_architecture() -> int:
    """That of a first compile. The CPU runs the same PTX, unless a newer GPU may need newer features."""
    own = _own_architecture()
    return max(emulator.Settings.architecture, own if own in nvrtc.architectures() else 0)


def _architecture_number(architecture: int | str | None) -> int:
    if architecture is None:
        return _own_architecture()
    number = re.fullmatch(r"(?:sm_)?(\d+)", str(architecture))
    known = nvrtc.architectures()
    if not number or int(number[1]) not in known:
        raise ValueError(f"architecture is {architecture!r}; this NVRTC has {', '.join(map(str, known))}")
    return int(number[1])


class Resources(Tabular, dict[str, nvrtc.Report]):
    """By kernel name: its `registers`, `shared_bytes`, `spill_bytes`, `stack_bytes` and `ptx`.

    Attributes:
        counts: by kernel name, its `sectors`, `atomics` and `bank_conflicts`, if they were counted.
    """

    def __init__(
        self, kernels: Iterable[CudaKernel], architecture: int | str | None, edited: Mapping[str, str]
    ) -> None:
        self.counts: dict[str, emulator.Counts] = {}
        self._remarks: list[str] = []
        self.architecture = number = _architecture_number(architecture)
        for kernel in kernels:
            reports = _reports.setdefault(kernel, {})
            try:
                if number not in reports:
                    reports[number] = nvrtc.compile_for(kernel, number)
            except CompileError as error:
                raise explained(error, edited) from None
            self[kernel.entry] = reports[number]

    def _add(self, counted: Counted) -> None:
        for name, counts in counted.by_kernel.items():
            self.counts[name] = counts.total([self.counts.get(name, emulator.Counts()), counts])
        self._remarks += counted.remarks

    def _table(self) -> Table:
        rows = [
            [name, *map(str, (used.registers, used.shared_bytes, used.spill_bytes, used.stack_bytes))]
            for name, used in self.items()
        ]
        headings = ["kernel", "registers", "shared bytes", "spilled bytes", "stack bytes"]
        if self.counts:
            headings += HEADINGS
            for row in rows:
                row += [f"{n:,}" for n in self.counts.get(row[0], ())] or [""] * len(HEADINGS)
        footnote = "\n".join(dict.fromkeys(self._remarks))
        return Table(f"Compiled for sm_{self.architecture}", headings, rows, footnote)


def compile_now(kernels: Iterable[CudaKernel], edited: Mapping[str, str]) -> None:
    """So that a mistake shows at once. If NVRTC or a header is missing, the launch will say so."""
    if has_nvrtc():
        try:
            Resources(kernels, None, edited)
        except CompileError as error:
            if MISSING_CRT not in str(error):
                raise
