"""Run other packages' models on rtkernels, without their compiled extensions.

Importing this package loads neither torch nor any of the packages that it serves.
"""

import importlib
from typing import Any

from rtkernels.compat._install import install
from rtkernels.compat._patch import Patch, patch

__all__ = ["Patch", "install", "patch"]

# Pickled models name these, wherever their code lives. They load torch, so they wait until asked for.
_PICKLED = {
    "DCN": "_deformable.dcnv2",
    "DCNv2": "_deformable.dcnv2",
    "dcn_v2_conv": "_deformable.dcnv2",
    "restore_patched": "_patching.layers",
}


def __getattr__(name: str) -> Any:
    if name not in _PICKLED:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_PICKLED[name]}"), name)
