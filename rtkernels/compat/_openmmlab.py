"""Mends what today's torch broke in OpenMMLab's own Python, with a compiled mmcv too."""

from __future__ import annotations

import functools
import pickle
import sys
from types import ModuleType
from typing import Any

import numpy as np
import torch

_STATISTICS = ("min", "max", "mean", "current")
_DTYPE_CODES = "?U" + np.typecodes["AllInteger"] + np.typecodes["Float"]


def _history_buffer() -> type | None:
    return getattr(sys.modules.get("mmengine.logging.history_buffer"), "HistoryBuffer", None)


def _statistic(owner: object, name: str) -> Any:
    """In place of `getattr`, which pickles a HistoryBuffer's methods but could reach any code."""
    if owner is None or owner is not _history_buffer() or name not in _STATISTICS:
        raise pickle.UnpicklingError(
            f"getattr is allowed only for HistoryBuffer's statistics, not for {name!r}"
        )
    return getattr(owner, name)


def allow_checkpoint_data(module: ModuleType) -> None:
    """Let torch's safe loader read the logs and best scores that are saved beside the weights."""
    if torch.__version__ < "2.6":  # Until then it was not the default.
        return
    allowed: list[Any] = [np.ndarray, np.dtype, bytes, *{type(np.dtype(code)) for code in _DTYPE_CODES}]
    for rebuild in (np.zeros(0).__reduce__()[0], np.float64().__reduce__()[0]):
        # NumPy 1 and 2 write different names.
        allowed += [(rebuild, f"numpy.{core}.multiarray.{rebuild.__name__}") for core in ("core", "_core")]  # type: ignore[union-attr]
    if history_buffer := _history_buffer():
        allowed += [history_buffer, (_statistic, "builtins.getattr")]
    torch.serialization.add_safe_globals(allowed)


@functools.cache
def _copying_stream(device: int) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


def mend_scatter(module: ModuleType) -> None:
    """mmcv 1.x asks torch for a stream by a GPU's number, where torch now takes only a device."""
    vars(module)["_get_stream"] = _copying_stream


def mend_distributed(module: ModuleType) -> None:
    """mmcv 1.x reads a switch that torch has removed."""
    module.MMDistributedDataParallel._use_replicated_tensor_module = False
