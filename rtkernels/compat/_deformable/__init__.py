"""Stand-ins for the extensions of deformable convolution and its relatives, a file for each project.

This file says which imports they answer. Some projects' Python cannot load as it stands, so it is *lent*
what it lacks for as long as it loads, and nothing else in the process sees the loan.
"""

from __future__ import annotations

import importlib
import importlib.util
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from importlib.machinery import ModuleSpec
from types import ModuleType, SimpleNamespace
from typing import Any

from rtkernels.compat._import_hooks import HookedLoader, Step, is_stand_in, stand_in_spec


def _step(file: str, function: str) -> Step:
    return lambda module: getattr(importlib.import_module(f"{__name__}.{file}"), function)(module)


EXTENSIONS = {"DCNv3": _step("internimage", "fill_v3"), "DCNv4.ext": _step("internimage", "fill_v4")}


def _made(name: str, fill: Step) -> ModuleType:
    module = importlib.util.module_from_spec(stand_in_spec(name, fill))
    fill(module)
    return module


@contextmanager
def _lent(table: dict[str, Any], name: str, loan: Any) -> Iterator[None]:
    before = {name: table[name]} if name in table else {}
    table[name] = loan
    try:
        yield
    finally:
        del table[name]
        table.update(before)


def _loaded(name: str) -> ModuleType | None:
    try:
        return importlib.import_module(name)
    except ImportError:
        return None


def _dcnv3_version(module: ModuleType, force: bool) -> AbstractContextManager[None]:
    """InternImage asks pkg_resources, which setuptools has dropped, for the version that was built."""
    answer = SimpleNamespace(get_distribution=lambda name: SimpleNamespace(version="1.1"))
    return _lent(sys.modules, "pkg_resources", answer) if is_stand_in(_loaded("DCNv3")) else nullcontext()


def _known_gpu(module: ModuleType, force: bool) -> AbstractContextManager[None]:
    """DCNv4 refuses to load without a GPU from its list, and then has no use for the answer."""
    if not is_stand_in(_loaded("DCNv4.ext")):
        return nullcontext()
    cuda = vars(importlib.import_module("torch.cuda"))
    return _lent(cuda, "get_device_properties", lambda device: SimpleNamespace(major=8, minor=0))


@contextmanager
def _detectron2_extension(module: ModuleType, force: bool) -> Iterator[None]:
    """If `_C` stayed, COCOEvaluator would call its COCO functions rather than pycocotools."""
    if not force and _loaded("detectron2._C"):
        yield
        return
    with _lent(
        vars(sys.modules["detectron2"]), "_C", _made("detectron2._C", _step("detectron2", "fill_extension"))
    ):
        yield
    _step("detectron2", "adjust")(module)


def _dcn_v2_extension(module: ModuleType, force: bool) -> AbstractContextManager[None]:
    """Many projects call their extension `_ext`, so the name is not ours to keep."""
    if not force and hasattr(_loaded("_ext"), "dcn_v2_forward"):
        return nullcontext()
    return _lent(sys.modules, "_ext", _made("_ext", _step("dcnv2", "fill_extension")))


Loan = Callable[[ModuleType, bool], AbstractContextManager[None]]
_LOANS: dict[str, Loan] = {  # by how the module's name ends
    ".dcnv3_func": _dcnv3_version,
    ".DCNv4.functions.flash_deform_attn_func": _known_gpu,
    ".detectron2.layers.deform_conv": _detectron2_extension,
}


def _with_loan(spec: ModuleSpec | None, loan: Loan, force: bool) -> ModuleSpec | None:
    if spec and spec.loader:
        spec.loader = HookedLoader(spec.loader, around=lambda module: loan(module, force))  # type: ignore[assignment]
    return spec


def _dcn_v2_spec(name: str, real: ModuleSpec | None, force: bool) -> ModuleSpec | None:
    """The name is also that of a recommender model, so a file is told by what it calls."""
    source = real and hasattr(real.loader, "get_source") and real.loader.get_source(name)  # type: ignore[union-attr]
    if source and "dcn_v2_forward" in source:
        return _with_loan(real, _dcn_v2_extension, force)
    # FairMOT expects it installed, and CenterNet's own copy needs an autograd that torch has dropped.
    if (name == "dcn_v2" and not real) or (source and "dcn_v2_func import" in source):
        return stand_in_spec(name, _step("dcnv2", "fill_module"))
    return real


def find_spec(name: str, find_real: Callable[[], ModuleSpec | None], force: bool) -> ModuleSpec | None:
    """For the modules whose names are not known in full. None leaves a name to others."""
    last = name.rpartition(".")[2]
    if last == "deformable_aggregation_ext":
        return (None if force else find_real()) or stand_in_spec(name, _step("sparse4d", "fill_extension"))
    if last.startswith("dcn_v2"):
        return _dcn_v2_spec(name, find_real(), force)
    for ending, loan in _LOANS.items():
        if f".{name}".endswith(ending):
            return _with_loan(find_real(), loan, force)
    return None
