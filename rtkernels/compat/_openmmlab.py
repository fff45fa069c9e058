"""Mends what today's torch broke in OpenMMLab's own Python, with a compiled mmcv too."""

from __future__ import annotations

import functools
import pickle
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import ModuleType
from typing import Any

import numpy as np
import torch

_STATISTICS = ("min", "max", "mean", "current")
_DTYPE_CODES = "?U" + np.typecodes["AllInteger"] + np.typecodes["Float"]
_loading = threading.RLock()  # One load must not take from torch's list what another still needs.


def _history_buffer() -> type | None:
    return getattr(sys.modules.get("mmengine.logging.history_buffer"), "HistoryBuffer", None)


def _statistic(owner: object, name: str) -> Any:
    """In place of `getattr`, which pickles a HistoryBuffer's methods but could reach any code."""
    if owner is None or owner is not _history_buffer() or name not in _STATISTICS:
        raise pickle.UnpicklingError(
            f"getattr is allowed only for HistoryBuffer's statistics, not for {name!r}"
        )
    return getattr(owner, name)


def _name(entry: Any) -> str:
    """What a pickle calls one of torch's safe globals."""
    return entry[1] if isinstance(entry, tuple) else f"{entry.__module__}.{entry.__qualname__}"


@contextmanager
def _checkpoint_data_allowed() -> Iterator[None]:
    """A name that the program has allowed keeps the program's meaning, during the block and after it."""
    allowed: list[Any] = [np.ndarray, np.dtype, bytes, *{type(np.dtype(code)) for code in _DTYPE_CODES}]
    for rebuild in (np.zeros(0).__reduce__()[0], np.float64().__reduce__()[0]):
        # NumPy 1 and 2 write different names.
        allowed += [(rebuild, f"numpy.{core}.multiarray.{rebuild.__name__}") for core in ("core", "_core")]  # type: ignore[union-attr]
    if history_buffer := _history_buffer():
        allowed += [history_buffer, (_statistic, "builtins.getattr")]
    with _loading:
        taken = set(map(_name, torch.serialization.get_safe_globals()))
        with torch.serialization.safe_globals([entry for entry in allowed if _name(entry) not in taken]):
            yield


def allow_checkpoint_data(module: ModuleType) -> None:
    """While this loader runs, torch's safe one reads the logs and best scores saved beside the weights."""
    load = module.CheckpointLoader.load_checkpoint.__func__
    # Until 2.6 the safe loader was not the default.
    if torch.__version__ >= "2.6" and not hasattr(load, "__wrapped__"):
        module.CheckpointLoader.load_checkpoint = classmethod(_checkpoint_data_allowed()(load))


@functools.cache
def _copying_stream(device: int) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


def mend_scatter(module: ModuleType) -> None:
    """mmcv 1.x asks torch for a stream by a GPU's number, where torch now takes only a device."""
    vars(module)["_get_stream"] = _copying_stream


def mend_distributed(module: ModuleType) -> None:
    """mmcv 1.x reads a switch that torch has removed."""
    module.MMDistributedDataParallel._use_replicated_tensor_module = False
