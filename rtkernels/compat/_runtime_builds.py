"""Sends `torch.utils.cpp_extension.load` and `load_inline` to our loader where torch could not build."""

from __future__ import annotations

import functools
import importlib
import inspect
import os
import shutil
from collections.abc import Callable
from types import ModuleType
from typing import Any


def _has_cuda(arguments: dict[str, Any]) -> bool:
    sources = arguments.get("sources", ())
    paths = [sources] if isinstance(sources, str | os.PathLike) else sources
    is_asked_for = arguments.get("with_cuda") or arguments.get("cuda_sources")
    return bool(is_asked_for) or any(os.fspath(path).endswith((".cu", ".cuh")) for path in paths)


def _torch_can_build(module: ModuleType, has_cuda: bool) -> bool:
    if not (shutil.which("ninja") and (os.name == "nt" or shutil.which(module.get_cxx_compiler()))):
        return False
    if not has_cuda or module.IS_HIP_EXTENSION:
        return True
    has_nvcc = module.CUDA_HOME and shutil.which("nvcc", path=os.path.join(module.CUDA_HOME, "bin"))
    return bool(has_nvcc and importlib.import_module("rtkernels.cpp_extension.gpu").count())


def _redirected(module: ModuleType, name: str, force: bool) -> Callable[..., Any]:
    theirs = vars(getattr(module, name)).get("without_rtkernels", getattr(module, name))

    @functools.wraps(theirs)
    def build(*args: Any, **kwargs: Any) -> Any:
        arguments = inspect.signature(theirs).bind(*args, **kwargs).arguments  # their order varies with torch
        if not force and _torch_can_build(module, _has_cuda(arguments)):
            return theirs(*args, **kwargs)
        return getattr(importlib.import_module("rtkernels.cpp_extension"), name)(**arguments)

    vars(build)["without_rtkernels"] = theirs
    return build


def redirect(module: ModuleType, force: bool) -> None:
    vars(module).update({name: _redirected(module, name, force) for name in ("load", "load_inline")})
