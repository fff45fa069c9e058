"""mmcv's further operators, one family to a file. A file here is found by being here, and may have:

FUNCTIONS    a tuple of functions, which `mmcv._ext` offers under their own names;
ADJUSTMENTS  {"mmcv.ops.<module>": step}, where `step(module)` runs once that module has loaded on our
             extension. It must be safe to repeat.
"""

from __future__ import annotations

import functools
import importlib
import pkgutil
from collections.abc import Callable
from types import ModuleType
from typing import Any

from rtkernels.compat._import_hooks import Step


@functools.cache
def _files() -> list[ModuleType]:
    return [importlib.import_module(f"{__name__}.{file.name}") for file in pkgutil.iter_modules(__path__)]


def functions() -> dict[str, Callable[..., Any]]:
    return {function.__name__: function for file in _files() for function in getattr(file, "FUNCTIONS", ())}


def adjustments(module: str) -> list[Step]:
    return [step for file in _files() if (step := getattr(file, "ADJUSTMENTS", {}).get(module))]
