"""The memory that an extension's code may touch: its heap, what it got from cudaMalloc, and its tensors."""

from __future__ import annotations

import ctypes
from bisect import bisect_right
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from rtkernels.runtime.ptx import Region, Regions

_HEADER = 16  # as in library/wire.cpp: the word before a block of the heap is its size, or 0 once it is freed


class Block(NamedTuple):
    region: Region
    content: Tensor  # bytes
    item_bytes: int = 0  # of a chunk of the heap, which holds many small blocks
    is_for_kernels: bool = False


def words_at(address: int, count: int) -> Any:
    return (ctypes.c_int64 * count).from_address(address)


class Memory:
    def __init__(self, variables: Region) -> None:
        self.regions = Regions([variables])  # what host code may touch
        self.blocks: dict[int, Block] = {}  # by the address that the extension was given
        self.for_kernels: dict[int, Block] = {}
        self.roots: set[int] = set()  # blocks of the heap that Python points to
        self.recent: list[int] = []  # the blocks that the running call made
        self._variables = variables
        self._permanent: list[Any] = []

    def permanent(self, words: int, name: str) -> Any:
        """Zeroed words, aligned to 64 bytes, that last as long as the extension."""
        self._permanent.append(owner := np.zeros(words + 8, np.int64))
        begin = owner.ctypes.data + -owner.ctypes.data % 64
        self.regions.add(Region(begin, begin + 8 * words, name))
        return words_at(begin, words)

    def _add(self, address: int, block: Block) -> int:
        self.blocks[address] = block
        if block.content.is_cpu:
            self.regions.add(block.region)
        if block.is_for_kernels:
            self.for_kernels[address] = block
        if not block.item_bytes:
            self.recent.append(address)
        return address

    def for_heap(self, size: int, item_bytes: int) -> int:
        """A chunk, or else one large block, which has its header before the address."""
        if size >= 2**48:
            raise RuntimeError(f"std::bad_alloc: the extension asked for {size} bytes")
        header = 0 if item_bytes else _HEADER
        content = torch.empty(size + header, dtype=torch.uint8, device="cpu")
        region = Region(content.data_ptr(), content.data_ptr() + len(content), "a block of the heap")
        return self._add(
            region.begin + header, Block(region, content.zero_() if item_bytes else content, item_bytes)
        )

    def for_device(self, content: Tensor, name: str = "memory from cudaMalloc") -> int:
        region = Region(content.data_ptr(), content.data_ptr() + len(content), name)
        return self._add(region.begin, Block(region, content, is_for_kernels=True))

    def free(self, address: int) -> None:
        if address not in self.blocks:
            raise RuntimeError(f"the extension frees the address {address:#x}, which is not allocated")
        self.for_kernels.pop(address, None)
        if (block := self.blocks.pop(address)).content.is_cpu:
            self.regions.remove(block.region)

    def reachable(self, others: Iterable[int]) -> set[int]:
        """Of the blocks' addresses and `others`, those that the variables lead to through the heap.

        An error runs no destructors. So what a failed call made is freed unless it is among these.
        """
        spans = {address: block.region.end for address, block in self.blocks.items()}
        spans |= {address: address + 1 for address in others}
        starts, found = sorted(spans), set()
        lowest, highest = min(starts, default=0), max(spans.values(), default=0)
        pending = [np.array([*self.roots], np.int64), _scanned(self._variables.begin, self._variables.end)]
        while pending:
            words = pending.pop()
            for word in np.unique(words[(words >= lowest) & (words < highest)]).tolist():
                start = starts[bisect_right(starts, word) - 1]
                block, end = self.blocks.get(start), spans[start]
                if word >= end:
                    continue
                if block and block.item_bytes:
                    start = word - (word - start) % block.item_bytes + _HEADER
                    end = start + min(words_at(start - 8, 1)[0], block.item_bytes - _HEADER)
                if start not in found and block and not block.is_for_kernels:
                    pending.append(_scanned(start, end))
                found.add(start)
        return found


def _scanned(begin: int, end: int) -> Any:
    return np.frombuffer(words_at(begin, max(end - begin, 0) // 8), np.int64)
