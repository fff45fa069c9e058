"""The operators in plain, readable PyTorch: the tests' oracle, and what runs where no kernel does.

Each is a function in one of these files, with its operator's name and arguments.
"""

import importlib
import pkgutil
from collections.abc import Callable
from typing import Any

from rtkernels.ops.declaration import declared_operators

_files = [importlib.import_module(file.name) for file in pkgutil.iter_modules(__path__, f"{__name__}.")]
REFERENCES: dict[str, Callable[..., Any]] = {
    operator.name: getattr(file, operator.name)
    for operator in declared_operators()
    for file in _files
    if hasattr(file, operator.name)
}
