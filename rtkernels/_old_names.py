"""The private names that pickles of 0.1.0 and 0.2.0 hold, and what each means now.

Later releases pickle under public names, so this table does not grow. A module that is listed here may
move or go: pickle's import then finds a module made from its row. While a file of that name exists, it must
have the names itself.
"""

from __future__ import annotations

import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

_D_FINE = "transformers.models.d_fine.modeling_d_fine:multi_scale_deformable_attention_v2"

# A module's row is the public module that has the same names. The row of one name in it is a public name,
# followed by the arguments to call that with, if any.
OLD_NAMES = {
    "rtkernels._api": "rtkernels",
    "rtkernels.torch.modules": "rtkernels",
    "rtkernels.lab._function": "rtkernels.lab",
    "rtkernels.lab._kernel": "rtkernels.lab",
    "rtkernels.lab._sampler": "rtkernels.lab",
    "rtkernels.lab._sources": "rtkernels.lab",
    "rtkernels.lab._variant": "rtkernels.lab",
    "rtkernels.compat._deformable": "rtkernels.compat",
    "rtkernels.compat._deformable.dcnv2": "rtkernels.compat",
    "rtkernels.compat._transformers": "rtkernels.compat",
    "rtkernels.compat._transformers:_new_patched_layer": "rtkernels.compat:restore_patched",
    "rtkernels.compat._transformers:_attend_v2": f"rtkernels.compat:restore_patched {_D_FINE}",
}


def resolve(module: str, name: str) -> Any:
    import pkgutil

    row = OLD_NAMES.get(f"{module}:{name}", f"{OLD_NAMES[module]}:{name}")
    found, *arguments = map(pkgutil.resolve_name, row.split())
    return found(*arguments) if arguments else found


class _OldModules:
    """The import system asks this last, so only for a module that no file provides."""

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        return ModuleSpec(name, self, is_package=True) if name in OLD_NAMES else None  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        def look_up(name: str) -> Any:
            if name.startswith("__"):  # such as `__file__`, which tools ask every module for
                raise AttributeError(name)
            return resolve(module.__name__, name)

        vars(module)["__getattr__"] = look_up


sys.meta_path.append(_OldModules())
