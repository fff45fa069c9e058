"""Reuses the memory of large CPU tensors, since faulting in fresh pages can take a third of a call.

A result is an ordinary tensor on an ordinary storage, to which we keep one reference. The storage is used
again only if ours is the last and it is as we made it; and only for the same size, so that no stale bytes
lie beyond a tensor.
"""

from __future__ import annotations

import os
import sys
import threading
import weakref

import torch
from torch import Tensor

from rtkernels.runtime.arrays import Shape
from rtkernels.runtime.host import HUGE_PAGE, prefer_huge_pages
from rtkernels.torch import private

LEAST_BYTES = 2 * HUGE_PAGE  # the C library reuses smaller blocks well enough


def _most_bytes() -> int:
    setting = os.environ.get("RTKERNELS_KEPT_MB") or "256"
    if not setting.isdecimal():
        raise ValueError(f"RTKERNELS_KEPT_MB is {setting!r}; expected a whole number")
    return int(setting) * 10**6


_MOST_BYTES = _most_bytes()


class _Block:
    def __init__(self, size: int) -> None:
        self.storage = torch.UntypedStorage(size, device="cpu")
        self.size, self._address = size, self.storage.data_ptr()
        prefer_huge_pages(self._address, size)
        self._when_idle = self._holders()

    def _holders(self) -> tuple[int, int]:
        """Tensors, and Python's references to the storage object, which all who ask for it share."""
        return private.storage_users(self.storage), sys.getrefcount(self.storage)

    def is_idle(self) -> bool:
        return self._holders() == self._when_idle

    def is_altered(self) -> bool:
        """Resized, moved to shared memory, fixed in size by `numpy()`, or a key in someone's cache."""
        storage = self.storage
        moved = storage.nbytes() != self.size or storage.data_ptr() != self._address
        return moved or storage.is_shared() or not storage.resizable() or weakref.getweakrefcount(storage) > 0


_blocks: list[_Block] = []  # least recently used first, whether idle or not
_lock = threading.Lock()  # never waited for, so neither a fork nor a signal handler can hang on it


def _block_of(size: int) -> _Block:
    found = None
    for block in [block for block in _blocks if block.is_idle()]:
        if block.is_altered():
            _blocks.remove(block)
        elif block.size == size:
            found = block
    if found:
        _blocks.remove(found)
    while _blocks and sum(block.size for block in _blocks) + size > _MOST_BYTES:
        del _blocks[0]
    _blocks.append(found or _Block(size))
    return _blocks[-1]


def empty(shape: Shape, strides: Shape, dtype: torch.dtype, size: int) -> Tensor | None:
    """An uninitialised tensor of `size` bytes, or None where the caller should allocate as usual."""
    if size > _MOST_BYTES or not _lock.acquire(blocking=False):
        return None
    try:
        return torch.empty(0, dtype=dtype, device="cpu").set_(_block_of(size).storage, 0, shape, strides)
    finally:
        _lock.release()


def release() -> None:
    with _lock:
        _blocks.clear()
