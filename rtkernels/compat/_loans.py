"""Files that cannot load as they stand. Each is lent what it lacks, for as long as it loads and no longer."""

from __future__ import annotations

import collections
import collections.abc
import importlib
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from types import ModuleType, SimpleNamespace
from typing import Any

from rtkernels.compat._import_hooks import is_stand_in, lazy, loaded, made, source_of

Loan = Callable[[ModuleType, bool], AbstractContextManager[None]]  # of the module, and `force`


@contextmanager
def _lent(table: dict[str, Any], name: str, loan: Any) -> Iterator[None]:
    before = {name: table[name]} if name in table else {}
    table[name] = loan
    try:
        yield
    finally:
        del table[name]
        table.update(before)


def _sequence(module: ModuleType, force: bool) -> AbstractContextManager[None]:
    """mmrotate 1.0.0rc1 imports `collections.Sequence`, which Python 3.10 removed."""
    return _lent(vars(collections), "Sequence", collections.abc.Sequence)


@contextmanager
def _readable_torchvision_version(module: ModuleType, force: bool) -> Iterator[None]:
    """Deformable DETR reads three characters of it, and so takes 0.29 for 0.2. Others have this file name."""
    if "float(torchvision.__version__[:3])" not in source_of(module.__spec__):
        yield
        return
    torchvision = importlib.import_module("torchvision")
    with _lent(vars(torchvision), "__version__", "0.9"):
        yield
    # Its `interpolate` asks again at each call.
    vars(module)["torchvision"] = SimpleNamespace(**vars(torchvision) | {"__version__": "0.9"})


def _dcnv3_version(module: ModuleType, force: bool) -> AbstractContextManager[None]:
    """InternImage asks pkg_resources, which setuptools has dropped, for the version that was built."""
    answer = SimpleNamespace(get_distribution=lambda name: SimpleNamespace(version="1.1"))
    return _lent(sys.modules, "pkg_resources", answer) if is_stand_in(loaded("DCNv3")) else nullcontext()


def _known_gpu(module: ModuleType, force: bool) -> AbstractContextManager[None]:
    """DCNv4 refuses to load without a GPU from its list, and then has no use for the answer."""
    if not is_stand_in(loaded("DCNv4.ext")):
        return nullcontext()
    cuda = vars(importlib.import_module("torch.cuda"))
    return _lent(cuda, "get_device_properties", lambda device: SimpleNamespace(major=8, minor=0))


@contextmanager
def _detectron2_extension(module: ModuleType, force: bool) -> Iterator[None]:
    """If `_C` stayed, detectron2 would take it for a whole build, and ask it for its compiler."""
    if not force and loaded("detectron2._C"):
        yield
        return
    extension = made("detectron2._C", lazy("_deformable.convolution", "fill_detectron2"))
    with _lent(vars(sys.modules["detectron2"]), "_C", extension):
        yield
    lazy("_deformable.convolution", "adjust_detectron2")(module)


def dcn_v2_extension(module: ModuleType, force: bool) -> AbstractContextManager[None]:
    """Many projects call their extension `_ext`, so the name is not ours to keep."""
    if not force and hasattr(loaded("_ext"), "dcn_v2_forward"):
        return nullcontext()
    return _lent(sys.modules, "_ext", made("_ext", lazy("_deformable.dcnv2", "fill_extension")))


_LOANS: dict[str, Loan] = {  # by how the module's name ends
    ".mmrotate.models.detectors.refine_single_stage": _sequence,
    ".util.misc": _readable_torchvision_version,
    ".dcnv3_func": _dcnv3_version,
    ".DCNv4.functions.flash_deform_attn_func": _known_gpu,
    ".detectron2.layers.deform_conv": _detectron2_extension,
}


def loan_for(name: str) -> Loan | None:
    return next((loan for ending, loan in _LOANS.items() if f".{name}".endswith(ending)), None)
