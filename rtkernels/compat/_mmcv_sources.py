"""The operators of mmcv that have no stand-in, each compiled from mmcv's own sources at its first call.

mmcv-lite ships them in `mmcv/ops/csrc`. An operator is one file of `pytorch/`, which dispatches by device to
files of `pytorch/cpu/` and `pytorch/cuda/`. Two more files serve all operators at once: `pybind.cpp` has the
Python names, and `cuda/cudabind.cpp` registers the CUDA launchers. We take only the operator's part of those
two, so a first call compiles two or three files and not 140.
"""

from __future__ import annotations

import functools
import importlib
import logging
import re
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

from rtkernels.cpp_extension.loading import load_recipe
from rtkernels.cpp_extension.recipe import Recipe

_LOG = logging.getLogger("rtkernels.compat")
# mmcv's sources are formatted by clang-format, so only what is at file scope starts a line.
_SIGNATURE = r"(?m)^(?=\w)(?:[\w:<>,*& ]+[ *&])?(\w+)\([^;{}]*\)"
_DEFINED, _DECLARED = re.compile(rf"{_SIGNATURE} \{{"), re.compile(rf"{_SIGNATURE};")
_BINDING = re.compile(r'm\.def\(\s*"(\w+)",\s*&(\w+)[^;]*;')
_DISPATCHED = re.compile(r"DISPATCH_DEVICE_IMPL\(\s*(\w+)")
_REGISTERED = re.compile(r"REGISTER_DEVICE_IMPL\(\s*(\w+)")
_REGISTRATIONS = re.compile(r"((?:REGISTER_DEVICE_IMPL\([^()]*\);?\s*)+)")
# The operator's own file has these too, and within one source C++ forbids repeating them.
_DEFAULTS_AND_ENUMS = re.compile(r" = \w+(?=[,)])|typedef enum [^;]*;")
# Sparse convolution's launchers call classes, whose files no declaration leads to.
_FUNCTORS = {
    "IndicePairFunctor": "sparse_indice",
    "SparseGatherFunctor": "sparse_reordering",
    "SparseMaxPoolForwardFunctor": "sparse_maxpool",
}
_CUDA_FLAGS = ("-DMMCV_WITH_CUDA",)
_HOST_FLAGS = (*_CUDA_FLAGS, "-DNDEBUG")  # as in mmcv's own build. `pixel_group` asserts what is never true.


class Sources:
    """One release's `csrc` folder."""

    def __init__(self, root: Path) -> None:
        self._root, self._folder = root, root / "pytorch"
        fronts, self._cpu, self._cuda = map(self._read, ("*.cpp", "cpu/*.cpp", "cuda/*.cu"))
        self._bindings = [*_BINDING.finditer(fronts.pop("pybind.cpp"))]  # `knn_forward` has two
        self._host = self._cpu | fronts  # `points_in_boxes_cpu` has only a file of `cpu/`
        defined = {name: file for file, text in self._host.items() for name in _DEFINED.findall(text)}
        self._files = {found[1]: defined.get(found[2]) for found in self._bindings}
        parts = _REGISTRATIONS.split((self._folder / "cuda" / "cudabind.cpp").read_text("utf-8"))
        self._registrations = [*map(str.__add__, parts[::2], parts[1::2])]

    def _read(self, pattern: str) -> dict[str, str]:
        paths = sorted(self._folder.glob(pattern))
        return {path.relative_to(self._folder).as_posix(): path.read_text("utf-8") for path in paths}

    def file_of(self, function: str) -> str | None:
        """The file that defines what Python calls by this name."""
        return self._files.get(function)

    def recipe(self, file: str) -> Recipe:
        """The host code is one source, since most of the time for a small file goes to torch's headers."""
        dispatched = {*_DISPATCHED.findall(self._host[file])}

        def serves(text: str) -> bool:
            return not dispatched.isdisjoint(_REGISTERED.findall(text))

        registrations = _DEFAULTS_AND_ENUMS.sub("", "".join(filter(serves, self._registrations)))
        declared = {*_DECLARED.findall(self._host[file] + registrations)}
        kernels = [name for name, text in self._cuda.items() if declared.intersection(_DEFINED.findall(text))]
        launchers = "".join(self._cuda[name] for name in kernels)
        for functor, stem in _FUNCTORS.items():
            kernels += [f"cpu/{stem}.cpp", f"cuda/{stem}.cu"] * (functor in launchers)
        on_cpu = [name for name, text in self._cpu.items() if serves(text)]
        host = [
            *(f'#include "{name}"' for name in (file, *on_cpu)),
            registrations,
            "PYBIND11_MODULE(TORCH_EXTENSION_NAME, m) {",
            *(found[0] for found in self._bindings if self.file_of(found[1]) == file),
            "}",
        ]
        main = str(self._folder / f"bound_{Path(file).name}")
        return Recipe(
            "rtkernels_mmcv_" + file.removesuffix(".cpp").replace("/", "_"),
            [main, *(str(self._folder / name) for name in kernels)],
            _HOST_FLAGS,
            _CUDA_FLAGS,
            [str(self._root / name) for name in ("common", "common/cuda", "pytorch")],
            texts={main: "\n".join(host)},
        )


@functools.cache
def installed_sources() -> Sources:
    root = Path(importlib.import_module("mmcv").__path__[0], "ops", "csrc")
    if not (root / "pytorch" / "cuda" / "cudabind.cpp").is_file():
        raise NotImplementedError(
            f"rtkernels compiles this operator from mmcv's own sources, and they are not in {root}. "
            "Install mmcv-lite 2.0.1 to 2.2.0, which ships them."
        )
    return Sources(root)


@functools.cache
def _extension(file: str) -> ModuleType:
    _LOG.info("loading mmcv's %s, which is compiled unless it is in the cache", file)
    return load_recipe(installed_sources().recipe(file))


@functools.cache
def _function(name: str) -> Callable[..., Any]:
    if not (file := installed_sources().file_of(name)):
        raise NotImplementedError(f"mmcv._ext.{name} is not in the sources of the installed mmcv")
    return getattr(_extension(file), name)


def from_source(name: str) -> Callable[..., Any]:
    """The function of `mmcv._ext` with this name. Nothing is read or compiled until it is called."""

    def call(*args: Any, **kwargs: Any) -> Any:
        return _function(name)(*args, **kwargs)

    call.__name__ = call.__qualname__ = name
    return call
