"""DOTA_devkit's `polyiou`, a SWIG wrapper round the compiled `_polyiou`. We stand in for the wrapper."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from types import ModuleType

from rtkernels.compat._import_hooks import stand_in_spec


class VectorDouble(list[float]):
    def __init__(self, numbers: Iterable[float] = ()) -> None:
        super().__init__(map(float, numbers))

    push_back, size = list.append, list.__len__


def iou_poly(p: Sequence[float], q: Sequence[float]) -> float:
    """The IoU of two quadrilaterals. Numbers after the eighth, such as a score, are not read."""
    import numpy as np

    import rtkernels

    if min(len(p), len(q)) < 8:
        raise ValueError(f"iou_poly got {len(p)} and {len(q)} numbers; expected 8 for each quadrilateral")
    pair = np.array([[p[:8]], [q[:8]]], np.float64)
    return float(rtkernels.box_iou_quadri(pair[0], pair[1], aligned=True)[0])


def _fill(module: ModuleType) -> None:
    vars(module).update(VectorDouble=VectorDouble, iou_poly=iou_poly)


def find_polyiou(name: str, path: Sequence[str] | None, force: bool) -> ModuleSpec | None:
    """Ours where the wrapper is there but not built, or was never generated. Any other `polyiou` stays."""
    if found := PathFinder.find_spec(name, path):
        wrapper = Path(found.origin or "")
        if wrapper.name != "polyiou.py" or b"_polyiou.iou_poly" not in wrapper.read_bytes():
            return None
        if not force and (PathFinder.find_spec("_polyiou", path) or PathFinder.find_spec("_polyiou")):
            return None
    elif name != "polyiou" and not name.endswith("DOTA_devkit.polyiou"):
        return None
    return stand_in_spec(name, _fill)
