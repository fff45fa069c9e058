"""`rtkernels tune`."""

from __future__ import annotations

import argparse
import math
import time
from functools import cache
from typing import NamedTuple

import torch
from tqdm import tqdm

from rtkernels.cli import CommandError
from rtkernels.ops import tuning_file
from rtkernels.ops.declaration import operator_names
from rtkernels.ops.tuning import is_switch
from rtkernels.runtime import cuda
from rtkernels.testing.backends import status
from rtkernels.testing.operators import records, workload
from rtkernels.testing.record import Record
from rtkernels.testing.sites import Site
from rtkernels.testing.tuner import OutOfTime, Tuner, described, parameters_of

_DTYPES = ("float32", "bfloat16", "float16")


class _Step(NamedTuple):
    thorough: bool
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


def _target(name: str) -> tuple[str, str, str]:
    """The backend, the device and its card."""
    works, remark = status("cuda")
    if not works:
        raise CommandError(f"tuning times kernels on a GPU, and {remark} The CPU kernels need no tuning.")
    known = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    device = "cuda:0" if name == "cuda" else name
    if device not in known:
        raise CommandError(f"--device is {name!r}; expected {' or '.join(known)}")
    torch.cuda.set_device(device)  # where the small cases run
    return "cuda", device, cuda.card(device)


def _steps(names: list[str], dtypes: list[str]) -> list[_Step]:
    """What is likely to gain most comes first: other kernels before other numbers, and float32 first."""
    known = {
        name: record for record in records().values() for name in record.workloads if parameters_of(record)
    }
    for name in names:
        if name not in known:
            raise CommandError(f"there is no workload {name!r}; expected one of {', '.join(known)}")
    return [
        _Step(thorough, dtype, name, known[name])
        for thorough in (False, True)
        for dtype in dict.fromkeys(dtypes)
        for name in dict.fromkeys(names or known)
        if thorough or any(map(is_switch, parameters_of(known[name])))
    ]


def _say_rejected(site: Site, name: str, why: str) -> None:
    tqdm.write(f"rejected {name}, for {site.operator.name} ({site.specialisation}): {why}")


def _take(steps: list[_Step], tuner: Tuner) -> bool:
    """False if one could not be taken for another reason than time."""
    inputs, sound = cache(workload), True
    with tqdm(steps, leave=False, disable=None, unit="step") as progress:
        for done, step in enumerate(progress):
            label = f"{step.workload} {step.dtype}"
            progress.set_description(f"{label}: {'parameters' if step.thorough else 'kernels'}")
            if progress.disable:
                print(f"[{done + 1}/{len(steps)}] {label}", flush=True)
            try:
                tuner.expect_time()
                call = inputs(step.workload).on("cpu", getattr(torch, step.dtype))
                tuner.tune(step.workload, step.record, call, step.thorough)
            except OutOfTime:
                tqdm.write(
                    f"Out of time at {label}, with {len(steps) - done} of {len(steps)} steps left. Name your "
                    "workloads and --dtype, or raise --seconds. What has been compiled is kept."
                )
                break
            except RuntimeError as error:  # such as too little memory for this workload
                tqdm.write(f"{label} could not be tuned: {str(error).strip().partition(chr(10))[0]}")
                sound = False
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
    steps = _steps(args.workloads, args.dtype or _DTYPES)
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
    except tuning_file.OtherFormatError as error:
        raise CommandError(str(error)) from None
    except OSError as error:
        remedy = "Set RTKERNELS_TUNING to a file that can be written."
        raise CommandError(f"cannot write {tuning_file.path()} ({error}). {remedy}") from None
