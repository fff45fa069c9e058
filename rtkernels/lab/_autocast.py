"""What becomes of a kernel's arrays under torch's autocast, where the user does not choose their dtypes."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from rtkernels.runtime.source import Parameter

_MIXED = ("float16", "bfloat16", "float32")  # autocast leaves every other dtype alone


def autocast_dtypes(
    parameters: Sequence[Parameter], variable_of: Mapping[str, str], dtypes: Mapping[str, str]
) -> dict[str, str]:
    """The new dtype of each array that needs one, by parameter.

    A pointer of a fixed type gets that type. Arrays that share a type variable but differ get float32.
    """
    changed = {}
    for parameter in parameters:
        name, wanted = parameter.name, parameter.dtype
        if name in variable_of:
            shared = {dtypes[x] for x in dtypes if variable_of.get(x) == variable_of[name]}
            wanted = "float32" if len(shared) > 1 else None
        if wanted is not None and wanted in _MIXED and dtypes.get(name) in _MIXED and dtypes[name] != wanted:
            changed[name] = wanted
    return changed
