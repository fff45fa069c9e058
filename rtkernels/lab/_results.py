"""What `bench` and `tune` give back: rows, a table and a plot."""

from __future__ import annotations

import math
import textwrap
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch

from rtkernels.lab._display import Table, Tabular, figure

_NOT_TIMED = "CUDA source ran in the emulator, which says nothing about speed, so it has no time."


@dataclass
class Row:
    workload: str
    name: str
    milliseconds: float | None = None
    speed_up: float | None = None  # the baseline's time over this one's
    peak_megabytes: float | None = None
    problem: str = ""  # why it was rejected
    emulated: bool = False
    registers: int | None = None  # the most of its kernels'; these two only where it was emulated
    spill_bytes: int | None = None
    checked: bool = True  # false if the emulator lacks something that it uses

    def _verdict(self) -> str:
        if self.problem:
            return f"rejected: {self.problem.partition(':')[0]}"
        return "right, not timed" * self.emulated if self.checked else "not checked, not timed"


class Results(Tabular):
    def __init__(self, rows: list[Row], contenders: Mapping[str, Any], device: str, backward: bool) -> None:
        self.rows, self._contenders = rows, contenders
        self._passes = "Forward and backward" if backward else "Forward"
        threads = f"the CPU ({torch.get_num_threads()} thread{'s' * (torch.get_num_threads() > 1)})"
        self._hardware = threads if device == "cpu" else torch.cuda.get_device_name(device)

    @property
    def best(self) -> Any:
        """The fastest contender that was right on every workload. None if none could be timed."""
        times = {
            name: [row.milliseconds for row in self.rows if row.name == name] for name in self._contenders
        }
        scores = {name: math.prod(found) for name, found in times.items() if None not in found}  # type: ignore[arg-type]
        return self._contenders[min(scores, key=scores.__getitem__)] if scores else None

    def _table(self) -> Table:
        columns = {
            "ms": ("milliseconds", "{:.3f}"),
            "speed-up": ("speed_up", "{:.2f}×"),
            "peak MB": ("peak_megabytes", "{:.0f}"),
            "registers": ("registers", "{}"),
            "spilled bytes": ("spill_bytes", "{}"),
        }
        figures = {
            heading: [
                "" if getattr(row, name) is None else form.format(getattr(row, name)) for row in self.rows
            ]
            for heading, (name, form) in columns.items()
        }
        figures = {heading: cells for heading, cells in figures.items() if any(cells)}
        verdicts = [row._verdict() for row in self.rows]
        names = [row.workload for row in self.rows], [row.name for row in self.rows]
        notes = list(dict.fromkeys(f"{row.name}: {row.problem}" for row in self.rows if row.problem))
        notes += [_NOT_TIMED] * any(row.emulated and row.checked for row in self.rows)
        title = f"{self._passes}, on {self._hardware}" if "ms" in figures else f"{self._passes}, not timed"
        cells = list(zip(*names, *figures.values(), verdicts, strict=True))
        return Table(title, ["workload", "contender", *figures, ""], cells, "\n".join(notes))

    def plot(self) -> Any:
        """A Matplotlib figure of the times; or, if nothing could be timed, of the registers."""
        timed = any(row.milliseconds for row in self.rows)
        workloads = list(dict.fromkeys(row.workload for row in self.rows))
        picture = figure(8, 0.3 * len(self.rows) + 0.75 * len(workloads) + 0.2)
        for axes, workload in zip(
            picture.subplots(len(workloads), squeeze=False).flat, workloads, strict=True
        ):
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
