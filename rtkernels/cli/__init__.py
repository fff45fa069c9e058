"""The `rtkernels` command. Each subcommand is a module with `add_arguments` and `run`."""

from __future__ import annotations

import argparse
import importlib
import io
import sys
from collections.abc import Sequence

from rtkernels import __version__

_COMMANDS = {
    "demo": "run both operators on a photograph, and draw the result",
    "check": "say which backends work, and verify each against the reference",
    "bench": "time the standard workloads beside every installed peer",
    "tune": "find the fastest kernels for this GPU, and save them for later processes",
    "convert": "turn mmcv's and mmdeploy's custom nodes in an ONNX file into standard ONNX",
    "install": "pip install a project, with its torch extensions loaded from their source",
    "run": "run a script with rtkernels in place of its compiled extensions",
}


class CommandError(Exception):
    """A mistake of the user's, shown as one line."""


def main(argv: Sequence[str] | None = None) -> int:
    argv = list(sys.argv[1:] if argv is None else argv)
    if isinstance(sys.stdout, io.TextIOWrapper):  # a path may hold letters that its encoding lacks
        sys.stdout.reconfigure(errors="backslashreplace")
    parser = argparse.ArgumentParser(prog="rtkernels", description="Sampling operators with no build step.")
    parser.add_argument("--version", action="version", version=f"rtkernels {__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, summary in _COMMANDS.items():
        command = commands.add_parser(name, help=summary, description=summary)
        if argv[:1] == [name]:  # the others' imports would slow every command down
            module = importlib.import_module(f"rtkernels.cli.{name}")
            module.add_arguments(command)
    args = parser.parse_args(argv)
    try:
        return module.run(args)
    except CommandError as error:
        print(f"rtkernels {args.command}: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
