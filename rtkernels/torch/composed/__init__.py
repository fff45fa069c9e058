"""Backward operators written once more, from `sample` and torch's arithmetic, which gives them gradients.

Each is a function in one of these files. It has its operator's name, and takes `call`, which runs an operator
on the backend of the forward pass, and then the operator's arguments. The operator names its `differentiable`
arrays, and has no `gradients`. First derivatives never come here.
"""

import importlib
import pkgutil
from collections.abc import Callable
from typing import Any

from rtkernels.ops.declaration import declared_operators

_files = [importlib.import_module(file.name) for file in pkgutil.iter_modules(__path__, f"{__name__}.")]
COMPOSED: dict[str, Callable[..., Any]] = {
    operator.name: getattr(file, operator.name)
    for operator in declared_operators()
    for file in _files
    if hasattr(file, operator.name)
}
