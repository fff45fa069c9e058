"""`rtkernels check`."""

from __future__ import annotations

import argparse
import itertools
import textwrap

from rtkernels import __version__
from rtkernels.cli import CommandError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("backends", nargs="*", metavar="BACKEND", help="cpu, emulator or cuda (default: all)")
    parser.add_argument(
        "--full", action="store_true", help="every dtype, layout and form; compiles for longer"
    )


def _verify(backend: str, full: bool) -> bool:
    """Prints a line for each operator. False if a result is wrong, or the CPU cannot run one."""
    from tqdm import tqdm

    from rtkernels._measure.verify import Verifier
    from rtkernels._measure.verify_cases import CASES

    by_operator: dict[str, list] = {}
    for case in itertools.chain(*CASES.values()):
        if full or case.quick:
            by_operator.setdefault(case.call().function, []).append(case)
    sound = True
    for operator, cases in by_operator.items():
        with tqdm(cases, f"  {operator}", leave=False, disable=None, unit="case") as progress:
            failure = Verifier(backend).first_failure(progress)
        if failure is None:
            print(f"  {operator:<31} agrees with the reference ({len(cases)} case{'s' * (len(cases) > 1)})")
            continue
        verdict = "cannot run" if failure.kind == "error" else "IS WRONG"
        print(f"  {operator:<31} {verdict}\n{textwrap.indent(str(failure), '    ')}")
        sound &= failure.kind == "error" and backend != "cpu"
    return sound


def run(args: argparse.Namespace) -> int:
    import torch

    from rtkernels._measure.verify_backends import BACKENDS, status

    for backend in args.backends:
        if backend not in BACKENDS:
            raise CommandError(f"there is no backend {backend!r}; expected {', '.join(BACKENDS)}")
    print(f"rtkernels {__version__}, torch {torch.__version__}")
    sound = True
    for backend in args.backends or BACKENDS:
        works, remark = status(backend)
        print(f"{backend}: {'available' if works else 'not available'}: {remark}", flush=True)
        sound &= _verify(backend, args.full) if works else backend != "cpu"
    return int(not sound)
