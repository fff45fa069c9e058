"""Run a script, module or command with rtkernels standing in for compiled extensions."""

from __future__ import annotations

import argparse
import errno
import os
import shutil
import signal
import subprocess
import sys
import sysconfig
from pathlib import Path

from rtkernels import compat

_STARTUP_FOLDER = Path(compat.__file__).with_name("_startup")
_SHELL = shutil.which("bash") or "/bin/sh"
_NOT_FOUND = 127  # As in a shell.
_USAGE_ERROR = 2


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--force", action="store_true", help="stand in for real compiled extensions too")
    parser.add_argument("--cpu", action="store_true", help="run code written for CUDA on the CPU")
    parser.add_argument("-m", dest="module", action="store_true", help="TARGET is a module, as in python -m")
    parser.add_argument(
        "words",
        nargs=argparse.REMAINDER,
        metavar="TARGET [ARGS ...]",
        help="a Python script, or a command such as torchrun, and its arguments",
    )


def _environment(force: bool, cpu: bool) -> dict[str, str]:
    """Ours as if activated, so that `python` and `torchrun` are the ones that have rtkernels."""
    programs = [sysconfig.get_path("scripts")]
    if shutil.which(os.path.basename(sys.executable)) != sys.executable:
        programs.append(os.path.dirname(sys.executable))  # another folder, outside a virtual environment
    return {
        **os.environ,
        "PATH": os.pathsep.join(dict.fromkeys([*programs, *os.get_exec_path()])),
        "PYTHONPATH": os.pathsep.join(filter(None, [str(_STARTUP_FOLDER), os.environ.get("PYTHONPATH")])),
        **({"RTKERNELS_RUN_FORCE": "1"} if force else {}),
        **({"RTKERNELS_RUN_CPU": "1"} if cpu else {}),
    }


def _launcher(target: str, search_path: str) -> list[str] | None:
    """The words that start `target`, or None if there is no such thing."""
    path = Path(target)
    if path.suffix == ".py":
        return [sys.executable, target] if path.is_file() else None
    if program := shutil.which(target, path=search_path):
        return [program]
    if path.suffix == ".sh" and path.is_file():
        return [_SHELL, target]
    return [sys.executable, target] if path.exists() else None


def run(args: argparse.Namespace) -> int:
    words = args.words[1:] if args.words[:1] == ["--"] else args.words
    if not words:
        print("rtkernels run: name what to run, as in: rtkernels run train.py ARGS", file=sys.stderr)
        return _USAGE_ERROR
    target, *arguments = words
    environment = _environment(args.force, args.cpu)
    launcher = [sys.executable, "-m", target] if args.module else _launcher(target, environment["PATH"])
    if launcher is None:
        print(f"rtkernels run: no such script or command: {target}", file=sys.stderr)
        return _NOT_FOUND
    command = [*launcher, *arguments]
    try:
        if os.name != "posix":
            return subprocess.call(command, env=environment)
        # Python ignores this signal, and a shell pipeline started from here would inherit that.
        signal.signal(signal.SIGPIPE, signal.SIG_DFL)
        # Becoming the command hands it our signals, and its exit status to whoever started us.
        os.execve(command[0], command, environment)
    except OSError as error:
        if os.name == "posix" and error.errno == errno.ENOEXEC:  # it has no #! line: do as a shell does
            os.execve(_SHELL, [_SHELL, *command], environment)
        missing = "its #! line names no program here, or has a Windows line ending"
        cause = missing if error.errno == errno.ENOENT else error.strerror
        print(f"rtkernels run: cannot start {target}: {cause}", file=sys.stderr)
        return _NOT_FOUND
