"""`rtkernels check`."""

from __future__ import annotations

import argparse
import textwrap

import torch
from tqdm import tqdm

from rtkernels import __version__
from rtkernels.cli import CommandError
from rtkernels.ops import tuning_file
from rtkernels.ops.declaration import operator_names
from rtkernels.runtime.cuda import gpu
from rtkernels.tune.tuner import described
from rtkernels.verify.backends import BACKENDS, has_gpu, status
from rtkernels.verify.records import functions
from rtkernels.verify.verifier import Verifier


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("backends", nargs="*", metavar="BACKEND", help="cpu, emulator or cuda (default: all)")
    parser.add_argument("--full", action="store_true", help="every dtype, layout and form; compiles longer")


def _verify(backend: str, full: bool) -> bool:
    """Prints a line for each operator. False if one is wrong or cannot run."""
    sound = True
    for name, record in functions().items():
        cases = [case for case in record.cases if (full or case.quick) and case.call().function == name]
        with tqdm(cases, f"  {name}", leave=False, disable=None, unit="case") as progress:
            failure = Verifier(backend, repeats=True).first_failure(progress)
        if failure:
            verdict = "cannot run" if failure.kind == "error" else "IS WRONG"
            print(f"  {name:<31} {verdict}\n{textwrap.indent(str(failure), '    ')}")
            sound = False
        else:
            print(f"  {name:<31} agrees with the reference ({len(cases)} case{'s' * (len(cases) > 1)})")
    return sound


def _print_tuning() -> None:
    for card in dict.fromkeys(gpu.card(f"cuda:{index}") for index in range(torch.cuda.device_count())):
        entries, _ = tuning_file.read(card, operator_names())  # the first launch warns of the others
        state = (
            f"from {tuning_file.path()}" if entries else "none, so the defaults; `rtkernels tune` makes one"
        )
        print(f"  tuning for {card}: {state}")
        for entry in entries:
            print(f"    {entry.operator} ({entry.specialisation}): {described(entry.launch)}")


def run(args: argparse.Namespace) -> int:
    for backend in args.backends:
        if backend not in BACKENDS:
            raise CommandError(f"there is no backend {backend!r}; expected {', '.join(BACKENDS)}")
    print(f"rtkernels {__version__}, torch {torch.__version__}")
    needed, sound = args.backends or ["cpu", *["cuda"] * has_gpu()], True
    for backend in args.backends or BACKENDS:
        works, remark = status(backend)
        print(f"{backend}: {'available' if works else 'not available'}: {remark}", flush=True)
        if backend == "cuda" and works:
            _print_tuning()
        elif backend == "cuda":
            print("  tuning: none in use")
        sound &= _verify(backend, args.full) if works else backend not in needed
    return int(not sound)
