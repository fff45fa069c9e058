"""What `bench` and `tune` give back: rows, a table and a plot."""

from __future__ import annotations

import math
import statistics
import textwrap
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from rtkernels.lab._display import Table, Tabular, figure
from rtkernels.lab._variant import Variant
from rtkernels.ops import tuning_file
from rtkernels.ops.declaration import operator_names
from rtkernels.tune.sites import sites_of
from rtkernels.verify.calls import Call

_NOT_TIMED = "CUDA source ran on the CPU, which says nothing about a GPU's speed, so it has no time."


@dataclass
class Row:
    workload: str
    name: str
    milliseconds: float | None = None
    speed_up: float | None = None  # the baseline's time over this one's
    peak_megabytes: float | None = None
    problem: str = ""  # why it was rejected
    emulated: bool = False
    registers: int | None = None  # the most of its kernels'; from here on, only where it was emulated
    spill_bytes: int | None = None
    sectors: int | None = None  # these three are summed over its launches
    atomics: int | None = None
    bank_conflicts: int | None = None
    checked: bool = True  # false if some of its code never ran in the check

    def _verdict(self) -> str:
        if self.problem:
            return f"rejected: {self.problem.partition(':')[0]}"
        if not self.checked:
            return "not checked" + ", not timed" * (self.milliseconds is None)
        return "right, not timed" * self.emulated


def _launch_of(contender: Any) -> Mapping[str, int]:
    """Its launch parameters, if it changes nothing else."""
    if not isinstance(contender, Variant) or contender._changes.sources or contender._changes.macros:
        return {}
    return contender._changes.tuning


class Results(Tabular):
    def __init__(
        self,
        rows: list[Row],
        contenders: Mapping[str, Any],
        device: str,
        backward: bool,
        calls: Sequence[Call],
        remarks: Sequence[str],
    ) -> None:
        self.rows, self._contenders, self._remarks = rows, contenders, remarks
        self._calls, self._backward = calls, backward
        self._deterministic = torch.are_deterministic_algorithms_enabled()
        self._passes = "Forward and backward" if backward else "Forward"
        threads = f"the CPU ({torch.get_num_threads()} thread{'s' * (torch.get_num_threads() > 1)})"
        self._hardware = threads if device == "cpu" else torch.cuda.get_device_name(device)

    def _fastest(self) -> str | None:
        times = {
            name: [row.milliseconds for row in self.rows if row.name == name] for name in self._contenders
        }
        scores = {name: math.prod(found) for name, found in times.items() if None not in found}  # type: ignore[arg-type]
        return min(scores, key=scores.__getitem__, default=None)

    @property
    def best(self) -> Any:
        """The fastest contender that was right on every workload. None if none could be timed."""
        name = self._fastest()
        return None if name is None else self._contenders[name]

    def save(self) -> bool:
        """Saves the best launch parameters, as `rtkernels tune` does, for calls like those that were timed.

        Returns:
            False if the built-in operator, with the tuning that it has, was as fast. Nothing is saved then.
        """
        if (name := self._fastest()) is None:
            raise ValueError("no contender was timed, so there is nothing to save; CUDA kernels need a GPU")
        if not (launch := _launch_of(self.best)) or self.rows[0].name != "built-in":
            raise ValueError(
                f"{name} cannot be saved; expected a Variant that changes only launch parameters, timed "
                "beside the built-in operator"
            )
        speed_up = statistics.geometric_mean([row.speed_up or 1 for row in self.rows if row.name == name])
        if speed_up <= 1:
            return False
        timed = [_launch_of(self._contenders.get(row.name)) for row in self.rows if row.milliseconds]
        entries = {}
        for call in self._calls:
            for site in sites_of(call, self._backward, self._deterministic):
                # A kernel that no contender changed keeps the tuning that it has.
                if any(site.plan(other).identity != site.plan({}).identity for other in timed):
                    entries[site.key] = site.entry(launch, speed_up)
        for card in {entry.card for entry in entries.values()}:
            tuning_file.save(card, [*entries.values()], operator_names())
        return bool(entries)

    def _table(self) -> Table:
        columns = {
            "ms": ("milliseconds", "{:.3f}"),
            "speed-up": ("speed_up", "{:.2f}×"),
            "peak MB": ("peak_megabytes", "{:.0f}"),
            "registers": ("registers", "{}"),
            "spilled bytes": ("spill_bytes", "{}"),
            "sectors": ("sectors", "{:,}"),
            "atomics": ("atomics", "{:,}"),
            "bank conflicts": ("bank_conflicts", "{:,}"),
        }
        figures = {}
        for heading, (name, form) in columns.items():
            numbers = [getattr(row, name) for row in self.rows]
            if any(x is not None for x in numbers):
                figures[heading] = ["" if x is None else form.format(x) for x in numbers]
        verdicts = [row._verdict() for row in self.rows]
        names = [row.workload for row in self.rows], [row.name for row in self.rows]
        notes = list(dict.fromkeys(f"{row.name}: {row.problem}" for row in self.rows if row.problem))
        notes += [_NOT_TIMED] * any(row.emulated and row.checked for row in self.rows)
        notes += dict.fromkeys(self._remarks)
        title = f"{self._passes}, on {self._hardware}" if "ms" in figures else f"{self._passes}, not timed"
        cells = list(zip(*names, *figures.values(), verdicts, strict=True))
        return Table(title, ["workload", "contender", *figures, ""], cells, "\n".join(notes))

    def plot(self) -> Any:
        """A Matplotlib figure of the times; or, if nothing could be timed, of the registers."""
        timed = any(row.milliseconds for row in self.rows)
        workloads = list(dict.fromkeys(row.workload for row in self.rows))
        picture = figure(8, 0.3 * len(self.rows) + 0.75 * len(workloads) + 0.2)
        panels = picture.subplots(len(workloads), squeeze=False).flat
        for axes, workload in zip(panels, workloads, strict=True):
            rows = [row for row in self.rows if row.workload == workload]
            lengths = [(row.milliseconds if timed else row.registers) or 0 for row in rows]
            colours = ["tab:blue" if row.name in self._contenders else "darkgrey" for row in rows]
            bars = axes.barh(range(len(rows)), lengths, color=colours)
            labels = [
                "rejected" if row.problem else f"{length:.3g}" if length else "not timed"
                for row, length in zip(rows, lengths, strict=True)
            ]
            axes.bar_label(bars, labels, padding=3)
            names = [textwrap.fill(row.name, 64) for row in rows]
            axes.set_yticks(range(len(rows)), names, parse_math=False)
            axes.invert_yaxis()
            axes.set_xlim(0, 1.15 * max(lengths) or 1)
            axes.spines[["top", "right"]].set_visible(False)
            axes.set_title(workload, loc="left", fontsize="medium")
        axes.set_xlabel(f"milliseconds on {self._hardware}" if timed else "registers per thread (not a time)")
        return picture

    def _ipython_display_(self) -> None:
        from IPython.display import display

        display(self._table())
        try:
            display(self.plot())
        except ImportError as error:
            print(f"No plot: {error}")
