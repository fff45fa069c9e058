"""`pip install`, with each torch extension installed as its source.

pip runs as a child, changed by compat/_building.py. Whenever it has built a wheel that lacks extensions, it
waits while this process compiles them and adds their files. So an error stops pip before it installs.
"""

from __future__ import annotations

import argparse
import importlib.util
import json
import os
import secrets
import shlex
import subprocess
import sys
import tempfile
import threading
from collections.abc import Sequence
from contextlib import suppress
from importlib.machinery import EXTENSION_SUFFIXES
from multiprocessing.connection import Client, Listener
from pathlib import Path
from typing import Any

from tqdm import tqdm

from rtkernels.cli import CommandError, _wheels
from rtkernels.compat._building import STARTUP_FOLDER
from rtkernels.cpp_extension import compiling, gpu, installed, loading
from rtkernels.cpp_extension.recipe import Recipe
from rtkernels.runtime.cuda import nvrtc
from rtkernels.runtime.cuda.toolkit import NoCompiler
from rtkernels.runtime.errors import CompileError

_USAGE = "rtkernels install [PIP ARGUMENTS] PATH_OR_REQUIREMENT"
_NVCC = """#!/bin/sh
case "$1" in -V|--version) echo "Cuda compilation tools, release {0}, V{0}.0"; exit;; esac
echo "rtkernels install has no nvcc: it builds only a CUDAExtension or a CppExtension" >&2
exit 1
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "words", nargs="*", metavar="ARGUMENT", help="any argument of pip install, such as -e"
    )
    parser.usage, parser.prefix_chars = _USAGE, "\0"  # every option is pip's
    parser.set_defaults(print_help=parser.print_help)


def _compile(recipe: Recipe) -> None:
    total = len(compiling.library()) + len(recipe.sources)
    with tqdm(desc=f"Compiling {recipe.name}", total=total, unit="file") as bar:

        def advance(name: str) -> None:
            bar.update()

        loading.check_recipe(recipe, advance)
        bar.update(total - bar.n)  # the others were in the cache


def _recipe(described: dict[str, Any], checkout: Path) -> Recipe:
    cflags, cuda_cflags = ([*map(shlex.quote, described[key])] for key in ("cflags", "cuda_cflags"))
    return installed.anchored(Recipe(described["name"], described["sources"], cflags, cuda_cflags), checkout)


def _refuse_old_binary(module: Path) -> None:
    for binary in filter(Path.exists, map(module.with_suffix, EXTENSION_SUFFIXES)):
        raise CommandError(f"{binary} is left from an earlier build, and would be used. Delete it first.")


def _complete(wheel: Path, checkout: Path, extensions: Sequence[dict[str, Any]], is_editable: bool) -> None:
    recipes = [_recipe(each, checkout) for each in extensions]
    for each in extensions if is_editable else ():
        _refuse_old_binary(checkout / each["folder"] / each["name"].rpartition(".")[2])
    for recipe in recipes:
        _compile(recipe)
    if is_editable:
        files = installed.editable_files(wheel.name.partition("-")[0], recipes, checkout)
    else:
        files = {name: data for each in recipes for name, data in installed.copied_files(each).items()}
    # Python would prefer a binary from an earlier build, which a project may pack as data.
    binaries = {each.name.replace(".", "/") + suffix for each in recipes for suffix in EXTENSION_SUFFIXES}
    _wheels.amend(wheel, files, binaries)


def _toolkit(folder: Path, version: str) -> str:
    """Some projects ask nvcc for its version, and choose their flags by it."""
    (nvcc := folder / "cuda" / "bin" / "nvcc").parent.mkdir(parents=True)
    nvcc.write_text(_NVCC.format(version))
    nvcc.chmod(0o755)
    return str(folder / "cuda")


def _environment(folder: Path, address: Any, key: bytes) -> dict[str, str]:
    version = "{}.{}".format(*nvrtc.version())
    settings = {
        "address": address,
        "key": key.hex(),
        "folder": str(folder),
        "toolkit": _toolkit(folder, version),
        "cuda_version": version,
        "architecture": gpu.architecture(),
        "path": sys.path[1:],
    }
    return {
        **os.environ,
        "RTKERNELS_INSTALLING": json.dumps(settings),
        "PYTHONPATH": os.pathsep.join(filter(None, [STARTUP_FOLDER, os.environ.get("PYTHONPATH")])),
        "PIP_USE_PEP517": "1",  # an older pip would run `setup.py develop`, which makes no wheel
        "PIP_NO_CACHE_DIR": "1",  # or our wheels and those with binaries would be taken for one another
    }


def _serve(listener: Listener) -> list[str]:
    """Completes wheels until it is sent None. Gives the errors."""
    errors: list[str] = []
    while True:
        with listener.accept() as build:
            if (request := build.recv()) is None:
                return errors
            try:
                _complete(*request)
            except (CommandError, CompileError, OSError, ValueError) as error:
                errors.append(str(error))
            build.send(not errors)


def _install(words: Sequence[str], folder: Path) -> int:
    key = secrets.token_bytes()
    with Listener(authkey=key) as listener:
        address = listener.address
        command = [sys.executable, "-m", "pip", "install", *words]
        pip = subprocess.Popen(command, env=_environment(folder, address, key))

        def tell_of_the_end() -> None:
            pip.wait()
            with suppress(OSError, EOFError), Client(address, authkey=key) as connection:
                connection.send(None)

        threading.Thread(target=tell_of_the_end, daemon=True).start()
        try:
            errors = _serve(listener)
        except KeyboardInterrupt:
            listener.close()
            pip.wait()  # it has had the same signal, and is undoing what it began
            raise
    if errors:
        raise CommandError("nothing was installed.\n" + "\n\n".join(errors))
    return pip.returncode


def run(args: argparse.Namespace) -> int:
    if {"-h", "--help"} & {*args.words}:
        args.print_help()
        return 0
    if not args.words:
        raise CommandError("name what to install, as in: rtkernels install .")
    if not importlib.util.find_spec("pip"):
        raise CommandError("this environment has no pip. Add it with: python -m ensurepip")
    with tempfile.TemporaryDirectory(prefix="rtkernels-install-") as folder:
        try:
            return _install(args.words, Path(folder))
        except NoCompiler as error:
            raise CommandError(str(error)) from None
