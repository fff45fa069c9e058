"""Stand-ins for the extensions of deformable convolution and its relatives, a file for each project.

This file says which imports they answer.
"""

from __future__ import annotations

from collections.abc import Callable
from importlib.machinery import ModuleSpec

from rtkernels.compat._import_hooks import lazy, source_of, stand_in_spec
from rtkernels.compat._loans import dcn_v2_extension, with_loan

EXTENSIONS = {
    "DCNv3": lazy("_deformable.internimage", "fill_v3"),
    "DCNv4.ext": lazy("_deformable.internimage", "fill_v4"),
}


def _dcn_v2_spec(name: str, real: ModuleSpec | None, force: bool) -> ModuleSpec | None:
    """The name is also that of a recommender model, so a file is told by what it calls."""
    source = source_of(real)
    if "dcn_v2_forward" in source:
        return with_loan(real, dcn_v2_extension, force)
    # FairMOT expects it installed, and CenterNet's own copy needs an autograd that torch has dropped.
    if (name == "dcn_v2" and not real) or "dcn_v2_func import" in source:
        return stand_in_spec(name, lazy("_deformable.dcnv2", "fill_module"))
    return real


def find_spec(name: str, find_real: Callable[[], ModuleSpec | None], force: bool) -> ModuleSpec | None:
    """For the modules whose names are not known in full. None leaves a name to others."""
    last = name.rpartition(".")[2]
    if last == "deformable_aggregation_ext":
        fill = lazy("_deformable.sparse4d", "fill_extension")
        return (None if force else find_real()) or stand_in_spec(name, fill)
    if last.startswith("dcn_v2"):
        return _dcn_v2_spec(name, find_real(), force)
    return None
