"""The memory that translated code may touch."""

from __future__ import annotations

import ctypes
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from rtkernels.runtime.ptx.state import REGION, REGION_LIST

_WORDS = REGION.size // 8


class Region(NamedTuple):
    """`name` is for messages. The checker looks for races in items of `itemsize` bytes."""

    begin: int
    end: int
    name: str
    writable: bool = True
    itemsize: int = 1
    shared: bool = False
    history: int = 0  # the address of what the checker remembers about each item


class Regions:
    """Python may change it while a function runs, from a call that the function makes."""

    def __init__(self, regions: Iterable[Region] = ()) -> None:
        self._regions: list[Region] = []
        self.stack: Region | None = None  # of the function that is running with these
        self._table = (ctypes.c_int64 * (16 * _WORDS))()
        self._list = (ctypes.c_int64 * (REGION_LIST.size // 8))(ctypes.addressof(self._table))
        self.address = ctypes.addressof(self._list)
        for region in regions:
            self.add(region)

    def __iter__(self) -> Iterator[Region]:
        return iter(self._regions)

    def _write(self, index: int) -> None:
        begin, end, _, writable, itemsize, shared, history = self._regions[index]
        REGION.words.pack_into(
            self._table, index * REGION.size, begin, end, writable, shared, itemsize, history
        )

    def add(self, region: Region) -> None:
        if (count := len(self._regions)) * _WORDS == len(self._table):
            self._table = (ctypes.c_int64 * (2 * len(self._table)))(*self._table)
            self._list[0] = ctypes.addressof(self._table)
        self._regions.append(region)
        self._write(count)
        self._list[1] = count + 1

    def remove(self, region: Region) -> None:
        index, last = self._regions.index(region), self._regions.pop()
        if index < len(self._regions):
            self._regions[index] = last
            self._write(index)
        self._list[1] = len(self._regions)
