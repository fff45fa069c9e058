"""`rtkernels bench`."""

from __future__ import annotations

import argparse
import contextlib
import importlib
import importlib.metadata
import json
import os
import platform
import re
import sys
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from tqdm import tqdm

from rtkernels.cli import CommandError
from rtkernels.cli.suites import SUITES
from rtkernels.runtime.files import write_whole
from rtkernels.tune.timing import Contest, Timing, hold
from rtkernels.verify.records import records

_PACKAGES = (
    "torch numba cupy-cuda13x cupy-cuda12x torchvision mmcv torch-ms-deform-attn deformops "
    "onnxruntime transformers warp-lang"
)
# A timing's field: its heading and format.
_COLUMNS = {
    "milliseconds": ("ms", "{:.3f}"),
    "ratio": ("ratio", "{:.2f}x"),
    "gpu_milliseconds": ("GPU ms", "{:.3f}"),
    "gpu_ratio": ("ratio", "{:.2f}x"),
    "peak_megabytes": ("peak MB", "{:.0f}"),
    "error": ("differs", "{:.0e}"),
}


def _operators_suites() -> list[str]:
    return list(dict.fromkeys(record.suite for record in records().values() if record.suite))


def add_arguments(parser: argparse.ArgumentParser) -> None:
    usual = _operators_suites()
    names = f"suites ({', '.join([*usual, *SUITES])}) or the first words of rows; default: {' '.join(usual)}"
    parser.add_argument("only", nargs="*", metavar="NAME", help=names)
    parser.add_argument("--device", choices=("cpu", "cuda"), help="default: cuda if there is one")
    parser.add_argument("--threads", type=int, help="default: torch's")
    parser.add_argument("--seconds", type=float, default=2.0, help="least time spent on a row (default: 2)")
    saving = "write the results to FILE as they come, or print them in place of the table"
    parser.add_argument("--json", nargs="?", const="-", metavar="FILE", help=saving)
    parser.add_argument("--list", action="store_true", help="list the rows and stop")


def _machine(device: str) -> dict[str, Any]:
    processor, versions = platform.machine(), {}
    with contextlib.suppress(OSError, IndexError):
        processor = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())[0]
    for package in _PACKAGES.split():
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions[package] = importlib.metadata.version(package)
    name = processor if device == "cpu" else torch.cuda.get_device_name()
    return {"device": name, "threads": torch.get_num_threads(), "versions": versions}


def _rows_of(suite: str, device: str) -> dict[str, Callable[[], Any]]:
    if suite in SUITES:
        return importlib.import_module(f"rtkernels.cli.suites.{suite}").contests(device)
    own = [record.rows(device) for record in records().values() if record.suite == suite]
    return {name: build for rows in own for name, build in rows.items()}


def _chosen_rows(only: list[str], device: str) -> dict[str, Callable[[], Any]]:
    rows, unmatched, suites = {}, set(only), [*_operators_suites(), *SUITES]
    for suite in only if unmatched <= set(suites) else suites:
        for name, build in _rows_of(suite, device).items():
            if matches := {word for word in only if word == suite or f"{name} ".startswith(f"{word} ")}:
                rows[name] = build
                unmatched -= matches
    if unmatched:
        raise CommandError(f"no row for {', '.join(sorted(unmatched))} can run here; see --list")
    return rows


def _line(row: str, contender: str, cells: dict[str, str], remark: str, device: str) -> str:
    shown = [f"{cell:>10}" for field, cell in cells.items() if device != "cpu" or not field.startswith("gpu")]
    return f"{row:<38} {contender:<28} {''.join(shown)}  {remark}".rstrip()


def _lines(row: dict[str, Any], device: str) -> str:
    lines, notes = [], ", ".join(f"{name} {value:.3g}" for name, value in row["notes"].items())
    for position, timing in enumerate(row["timings"]):
        cells = {
            key: "-" if timing[key] is None else form.format(timing[key])
            for key, (_, form) in _COLUMNS.items()
        }
        remark = timing["problem"] or ("" if position else notes)
        lines.append(_line("" if position else row["row"], timing["name"], cells, remark, device))
    return "\n".join(lines)


def _measure(build: Callable[[], Any], device: str, seconds: float) -> dict[str, Any]:
    try:
        with contextlib.redirect_stdout(sys.stderr):  # what peers print must not spoil the JSON
            built = build()
            timings = hold(built, device, seconds) if isinstance(built, Contest) else built
        notes = getattr(built, "notes", {})
    except Exception as error:  # the other rows are still worth having
        timings, notes = [Timing("rtkernels", problem=f"failed: {type(error).__name__}: {error}")], {}
    return {"timings": [asdict(timing) for timing in timings], "notes": notes}


def run(args: argparse.Namespace) -> int:
    device = args.device or ("cuda" if torch.cuda.is_available() else "cpu")
    if device == "cuda" and not torch.cuda.is_available():
        raise CommandError("torch sees no CUDA device")
    if args.threads is not None:
        if args.threads < 1:
            raise CommandError(f"--threads is {args.threads}; expected at least 1")
        torch.set_num_threads(args.threads)
    file = None if args.json in (None, "-") else Path(args.json)
    if file and (file.is_dir() or not os.access(file.parent, os.W_OK)):
        raise CommandError(f"cannot write {args.json}")
    rows = _chosen_rows(args.only or _operators_suites(), device)
    if args.list:
        print("\n".join(rows))
        return 0

    show = (lambda text: None) if args.json == "-" else tqdm.write
    report: dict[str, Any] = {"format": 1, "machine": _machine(device), "rows": []}
    show(f"{report['machine']['device']}, {torch.get_num_threads()} threads. Ratios are to a row's first.")
    show(_line("row", "contender", {key: heading for key, (heading, _) in _COLUMNS.items()}, "", device))
    for name, build in (progress := tqdm(rows.items(), leave=False, disable=None, unit="row")):
        progress.set_description(name)
        report["rows"].append({"row": name, **_measure(build, device, args.seconds)})
        text = json.dumps(report, indent=1).replace(": Infinity", ": null") + "\n"
        # A pipe would keep every version, so it gets only the last.
        if file and (file.is_file() or not file.exists() or len(report["rows"]) == len(rows)):
            write_whole(file, text.encode())
        show(_lines(report["rows"][-1], device))
    if args.json == "-":
        print(text, end="")
    return int(any(row["timings"][0]["problem"] for row in report["rows"]))
