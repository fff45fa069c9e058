"""`rtkernels tune`."""

from __future__ import annotations

import argparse
import itertools
import math
import time
from collections.abc import Iterator
from functools import cache
from typing import NamedTuple

import torch
from tqdm import tqdm

from rtkernels.cli import CommandError
from rtkernels.ops import tuning_file
from rtkernels.ops.declaration import operator_names
from rtkernels.runtime.cuda import gpu
from rtkernels.tune.sites import Site
from rtkernels.tune.tuner import OutOfTime, Stage, Tuner, candidate_kernels, described, parameters_of
from rtkernels.verify.backends import has_gpu, status
from rtkernels.verify.calls import Call
from rtkernels.verify.record import Record
from rtkernels.verify.records import records, workload

_DTYPES = ("float32", "bfloat16", "float16")


class _Step(NamedTuple):
    stage: Stage
    dtype: str
    workload: str
    record: Record


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("workloads", nargs="*", metavar="WORKLOAD", help="such as encoder (default: all)")
    parser.add_argument("--dtype", action="append", choices=_DTYPES, help="may be repeated (default: all)")
    parser.add_argument("--device", default="cuda:0", help="the GPU to tune for (default: cuda:0)")
    parser.add_argument(
        "--seconds", type=float, default=120, help="stop after about this long (default: 120)"
    )
    parser.add_argument("--reset", action="store_true", help="remove the saved tuning, of every card")


def _choose(device: str) -> None:
    """Before all else: CuPy returns to the thread's current GPU after each step, and so opens it."""
    known = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    if device not in known:
        raise CommandError(f"--device is {device!r}; expected {' or '.join(known)}")
    try:
        torch.cuda.set_device(device)
    except RuntimeError as error:
        raise CommandError(f"{device} cannot be used: {str(error).partition(chr(10))[0]}") from None


def _target(name: str) -> tuple[str, str, str]:
    """The backend, the device and its card."""
    device = "cuda:0" if name == "cuda" else name
    if has_gpu():
        _choose(device)
    works, remark = status("cuda")
    if not works:
        raise CommandError(f"tuning times kernels on a GPU, and {remark} The CPU kernels need no tuning.")
    return "cuda", device, gpu.card(device)


def _steps(names: list[str], dtypes: list[str]) -> list[_Step]:
    known = {
        name: record for record in records().values() for name in record.workloads if parameters_of(record)
    }
    for name in names:
        if name not in known:
            raise CommandError(f"there is no workload {name!r}; expected one of {', '.join(known)}")
    return [
        _Step(stage, dtype, name, known[name])
        for stage in Stage
        for dtype in dict.fromkeys(dtypes)
        for name in dict.fromkeys(names or known)
        if stage is not Stage.KERNELS or candidate_kernels(known[name])
    ]


def _say_rejected(site: Site, name: str, why: str) -> None:
    tqdm.write(f"rejected {name}, for {site.operator.name} ({site.specialisation}): {why}")


def _size(call: Call) -> int:
    return sum(x.numel() for x in call.tensors())


def _prepared(steps: list[_Step], tuner: Tuner) -> Iterator[tuple[_Step, Call]]:
    """Within a stage and dtype the largest workloads go first, since they have the most time to save."""
    inputs, compiled = cache(workload), set()
    for (_, dtype), group in itertools.groupby(steps, lambda step: (step.stage, step.dtype)):
        calls = {}
        for step in group:
            tuner.expect_time()
            calls[step] = inputs(step.workload).on("cpu", getattr(torch, dtype))
        tuner.prepare(
            (step.record, call) for step, call in calls.items() if (step.workload, dtype) not in compiled
        )
        compiled |= {(step.workload, dtype) for step in calls}
        yield from sorted(calls.items(), key=lambda item: -_size(item[1]))


def _take(steps: list[_Step], tuner: Tuner) -> bool:
    """False if one could not be taken for another reason than time."""
    done, sound = 0, True
    try:
        with tqdm(None, "compiling", len(steps), leave=False, disable=None, unit="step") as progress:
            for step, call in _prepared(steps, tuner):
                label = f"{step.workload} {step.dtype}"
                progress.set_description(f"{label}: {step.stage.value}")
                if progress.disable:
                    print(f"[{done + 1}/{len(steps)}] {label}: {step.stage.value}", flush=True)
                try:
                    tuner.tune(step.workload, step.record, call, step.stage)
                except RuntimeError as error:  # such as too little memory for this workload
                    tqdm.write(f"{label} could not be tuned: {str(error).strip().partition(chr(10))[0]}")
                    sound = False
                done += 1
                progress.update()
    except OutOfTime:
        print(
            f"Time is up after {done} of {len(steps)} steps, at the {steps[done].stage.value} for "
            f"{steps[done].dtype}. To go further, name your workloads and --dtype, or raise --seconds."
        )
    return sound


def _print_standings(tuner: Tuner) -> None:
    for (operator, specialisation), standing in tuner.standings.items():
        if standing.launches and not math.isnan(before := standing.milliseconds):
            times = (
                f"{before * 1e3:8.1f} -> {before * 1e3 / standing.speed_up:8.1f} us  {standing.speed_up:.2f}x"
            )
            print(
                f"{standing.workload}: {operator} ({specialisation})\n{times}  {described(standing.winner)}"
            )


def _tune(args: argparse.Namespace) -> int:
    deadline = time.monotonic() + args.seconds
    if not args.seconds > 0:
        raise CommandError(f"--seconds is {args.seconds:g}; expected more than 0")
    steps = _steps(args.workloads, args.dtype or [*_DTYPES])
    backend, device, card = _target(args.device)
    tuning_file.save(card, [], operator_names())  # a file that cannot be written should show before the work
    print(f"Tuning for {card}, for up to about {args.seconds:g} s", flush=True)
    tuner = Tuner(backend, device, deadline, _say_rejected)
    try:
        return int(not _take(steps, tuner))
    finally:  # after Ctrl-C too
        _print_standings(tuner)
        count = len(tuning_file.read(card, operator_names())[0])
        print(f"{tuning_file.path()} has {count} entr{'y' if count == 1 else 'ies'} for this card.")


def run(args: argparse.Namespace) -> int:
    try:
        if not args.reset:
            return _tune(args)
        if args.workloads or args.dtype:
            raise CommandError("--reset removes the whole tuning, so it takes no workloads or --dtype")
        print(f"{'Removed' if tuning_file.reset() else 'There is no tuning at'} {tuning_file.path()}")
        return 0
    except tuning_file.UnreadableError as error:
        raise CommandError(str(error)) from None
    except OSError as error:
        remedy = "Set RTKERNELS_TUNING to a file that can be written."
        raise CommandError(f"cannot write {tuning_file.path()} ({error}). {remedy}") from None
