"""Run a script, module or command with rtkernels standing in for compiled extensions."""

from __future__ import annotations

import argparse
import os
import shutil
import signal
import subprocess
import sys
import sysconfig
from pathlib import Path

from rtkernels import compat

_STARTUP_FOLDER = Path(compat.__file__).with_name("_startup")
_NOT_FOUND = 127  # As in a shell.
_USAGE_ERROR = 2


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--force", action="store_true", help="stand in for real compiled extensions too")
    parser.add_argument("-m", dest="module", action="store_true", help="TARGET is a module, as in python -m")
    parser.add_argument(
        "words",
        nargs=argparse.REMAINDER,
        metavar="TARGET [ARGS ...]",
        help="a Python script, or a command such as torchrun, and its arguments",
    )


def _launcher(target: str) -> list[str] | None:
    """The words that start `target`, or None if there is no such thing."""
    path = Path(target)
    if path.suffix == ".py":
        return [sys.executable, target] if path.is_file() else None
    # This environment's own torchrun or python comes first, whether or not it is activated.
    search_path = os.pathsep.join([sysconfig.get_path("scripts"), *os.get_exec_path()])
    if program := shutil.which(target, path=search_path):
        return [program]
    if path.suffix == ".sh" and path.is_file():
        return ["bash", target]
    return [sys.executable, target] if path.exists() else None


def run(args: argparse.Namespace) -> int:
    words = args.words[1:] if args.words[:1] == ["--"] else args.words
    if not words:
        print("rtkernels run: name what to run, as in: rtkernels run train.py ARGS", file=sys.stderr)
        return _USAGE_ERROR
    target, *arguments = words
    launcher = [sys.executable, "-m", target] if args.module else _launcher(target)
    if launcher is None:
        print(f"rtkernels run: no such script or command: {target}", file=sys.stderr)
        return _NOT_FOUND

    environment = dict(os.environ)
    environment["PYTHONPATH"] = os.pathsep.join(
        filter(None, [str(_STARTUP_FOLDER), os.environ.get("PYTHONPATH")])
    )
    if args.force:
        environment["RTKERNELS_RUN_FORCE"] = "1"
    command = [*launcher, *arguments]
    try:
        if os.name != "posix":
            return subprocess.call(command, env=environment)
        # Python ignores this signal, and a shell pipeline started from here would inherit that.
        signal.signal(signal.SIGPIPE, signal.SIG_DFL)
        # Becoming the command hands it our signals, and its exit status to whoever started us.
        os.execvpe(command[0], command, environment)
    except OSError as error:
        print(f"rtkernels run: cannot start {target}: {error.strerror}", file=sys.stderr)
        return _NOT_FOUND
