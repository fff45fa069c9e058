"""What changes in pip and in a project's setup.py while `rtkernels install` runs them.

setup.py is told that there is a GPU and a toolkit, and setuptools builds the wheel without the torch
extensions. Their descriptions go to the `rtkernels install` process, which compiles them and completes the
wheel before pip sees it.
"""

from __future__ import annotations

import atexit
import importlib
import os
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from importlib.machinery import ModuleSpec
from multiprocessing.connection import Client
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any

from rtkernels.compat._import_hooks import HookedLoader, find_elsewhere

STARTUP_FOLDER = str(Path(__file__).with_name("_startup"))
_TORCH_REQUIREMENT = re.compile(r"torch(?![\w.-])", re.IGNORECASE)
_NO_REQUIREMENT = "torch; python_version < '3'"  # pip refuses an empty list


def _follow_into_isolation() -> None:
    """pip gives an isolated build its own PYTHONPATH, and would download a second torch for it."""
    start = subprocess.Popen.__init__

    def __init__(self: Any, args: Any, *more: Any, **options: Any) -> None:
        if environment := options.get("env"):
            folders = [STARTUP_FOLDER, *filter(None, environment.get("PYTHONPATH", "").split(os.pathsep))]
            options["env"] = {**environment, "PYTHONPATH": os.pathsep.join(dict.fromkeys(folders))}
        if isinstance(args, list) and all(word in args for word in ("--ignore-installed", "--prefix", "--")):
            first = args.index("--")
            args = args[:first] + [
                _NO_REQUIREMENT if _TORCH_REQUIREMENT.match(x) else x for x in args[first:]
            ]
        start(self, args, *more, **options)

    subprocess.Popen.__init__ = __init__  # type: ignore[assignment,method-assign]


def _described(command: Any, extension: Any) -> dict[str, Any]:
    given = extension.extra_compile_args or []
    shared = [f"-I{folder}" for folder in (*extension.include_dirs, *command.include_dirs)]
    for name, value in (*(command.define or ()), *extension.define_macros):
        shared.append(f"-D{name}" if value is None else f"-D{name}={value}")
    shared += [f"-U{name}" for name in extension.undef_macros]
    cxx, nvcc = (given.get(key, []) if isinstance(given, dict) else given for key in ("cxx", "nvcc"))
    name = command.get_ext_fullname(extension.name).replace("/", ".")
    return {
        "name": name,
        "folder": command.get_finalized_command("build_py").get_package_dir(name.rpartition(".")[0]),
        "sources": [*map(os.fspath, extension.sources)],
        "cflags": ["-DNDEBUG", *shared, *cxx],  # Python's own flags have it, and nvcc is not given those
        "cuda_cflags": [*shared, *nvcc],
    }


class _Build:
    """One process under `rtkernels install`. `settings` come from cli/install.py."""

    def __init__(self, settings: dict[str, Any]) -> None:
        self._settings = settings
        self._extensions: list[dict[str, Any]] = []
        self._steps = {"torch": self._pretend_gpu, "torch.utils.cpp_extension": self._stand_in}

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        spec = find_elsewhere(name, path, self) if name in self._steps else None
        if spec and spec.loader:
            spec.loader = HookedLoader(spec.loader, after=self._steps[name])  # type: ignore[assignment]
        return spec

    def _pretend_gpu(self, torch: ModuleType) -> None:
        os.environ.setdefault("FORCE_CUDA", "1")
        os.environ["CUDA_HOME"] = self._settings["toolkit"]
        torch.version.cuda = self._settings["cuda_version"]
        major, minor = divmod(self._settings["architecture"], 10)
        card = SimpleNamespace(name="rtkernels", major=major, minor=minor)
        vars(torch.cuda).update(
            is_available=lambda: True,
            device_count=lambda: 1,
            current_device=lambda: 0,
            get_arch_list=lambda: [f"sm_{major}{minor}"],
            get_device_capability=lambda device=None: (major, minor),
            get_device_name=lambda device=None: card.name,
            get_device_properties=lambda device=None: card,
        )

    def _stand_in(self, module: ModuleType) -> None:
        setuptools = importlib.import_module("setuptools")
        build_ext = importlib.import_module("setuptools.command.build_ext").build_ext

        class TorchExtension(setuptools.Extension):  # type: ignore[name-defined]
            def __init__(
                self, *args: Any, dlink: Any = None, dlink_libraries: Any = None, **more: Any
            ) -> None:
                super().__init__(*args, **more)

        class BuildExtension(build_ext):  # type: ignore[misc,valid-type]
            def __init__(self, dist: Any, **options: Any) -> None:
                super().__init__(dist)

            @classmethod
            def with_options(cls, **options: Any) -> type:
                return cls

        vars(module).update(CUDAExtension=TorchExtension, CppExtension=TorchExtension)
        vars(module).update(BuildExtension=BuildExtension, CUDA_HOME=self._settings["toolkit"])
        self._set_aside(TorchExtension)
        self._complete_wheels(setuptools.Distribution)

    def _set_aside(self, kind: type) -> None:
        """In the base class, so that a project's own command has had its say. Cython's are built as ever."""
        base = importlib.import_module("distutils.command.build_ext").build_ext
        build_extensions = base.build_extensions

        def build_the_others(command: Any) -> None:
            self._extensions += [_described(command, x) for x in command.extensions if isinstance(x, kind)]
            command.extensions = [x for x in command.extensions if not isinstance(x, kind)]
            build_extensions(command)

        base.build_extensions = build_the_others

    def _complete_wheels(self, distribution: Any) -> None:
        run_command = distribution.run_command

        def run(dist: Any, name: str) -> None:
            if name == "bdist_wheel":  # the checkout's own build/ may hold the binaries of an earlier build
                folder = tempfile.mkdtemp(dir=self._settings["folder"])
                dist.get_command_obj("build").build_base = folder
            elif name == "egg_info":
                (command := dist.get_command_obj(name)).ensure_finalized()
                made = Path(command.egg_info).absolute()
                if not made.exists() and not dist.get_option_dict(name).get("egg_base"):
                    atexit.register(shutil.rmtree, made, ignore_errors=True)
            run_command(dist, name)
            if name in ("bdist_wheel", "editable_wheel") and self._extensions:
                self._hand_over(dist.get_command_obj(name).dist_dir, is_editable=name == "editable_wheel")

        distribution.run_command = run

    def _hand_over(self, folder: str, is_editable: bool) -> None:
        [wheel] = Path(folder).absolute().glob("*.whl")
        with Client(self._settings["address"], authkey=bytes.fromhex(self._settings["key"])) as installer:
            installer.send((wheel, Path.cwd(), self._extensions, is_editable))
            if not installer.recv():
                raise SystemExit("rtkernels could not compile an extension. The reason follows pip's output.")


def prepare(settings: dict[str, Any]) -> None:
    _follow_into_isolation()
    sys.meta_path.insert(0, _Build(settings))
