"""The Python objects that C++ refers to. Each has a record, `Held` in rtkernels/host/wire.h.

A tensor's record has its data pointer, shape and device, so that host code need not ask Python for them.
"""

from __future__ import annotations

import ctypes
import struct
from functools import cache
from typing import Any

import torch
from torch import Tensor

from rtkernels.cpp_extension.memory import Memory, words_at
from rtkernels.runtime.ptx import Region

_DTYPE_NAMES = "uint8 int8 int16 int32 int64 float16 float32 float64 complex32 complex64 complex128 bool"
_DTYPE_NUMBERS = {name: number for number, name in enumerate(_DTYPE_NAMES.split())}
_DTYPE_NUMBERS |= {
    "bfloat16": 15,
    "float8_e5m2": 23,
    "float8_e4m3fn": 24,
    "uint16": 27,
    "uint32": 28,
    "uint64": 29,
}
DTYPES = {number: getattr(torch, name) for name, number in _DTYPE_NUMBERS.items() if hasattr(torch, name)}
DTYPE_NUMBERS = {dtype: number for number, dtype in DTYPES.items()}

_RECORD_WORDS, _RECORDS_AT_ONCE, _MOST_AXES = 64, 64, 28
REFERENCES, EXPOSED = 0, 1  # words of a record
_DESCRIBE = [struct.Struct(f"{5 + 2 * rank}q").pack_into for rank in range(_MOST_AXES + 1)]
_BYTES_BETWEEN_SWEEPS = 1 << 20
_new = tuple.__new__  # a third of the time of a NamedTuple's own


@cache
def _name(position: int) -> str:
    return f"tensor argument {position + 1}" if position >= 0 else "a tensor"


class Mismatch(TypeError):
    """A Python value is not of the C++ type that is wanted."""


class Record:
    __slots__ = ("address", "as_cuda", "gpu", "item", "position", "region", "unused_since", "words")
    item: Any
    region: Region | None  # of a tensor that has elements
    gpu: int  # -1 unless it is a tensor on a GPU
    as_cuda: bool  # whether a CPU tensor passes for a CUDA one; see guises.py
    position: int  # among the tensors that the running call was given, or -1
    unused_since: int | None  # the number of launches when it was first seen with no references

    def __init__(self, address: int) -> None:
        self.address, self.words = address, words_at(address, _RECORD_WORDS)


class Held:
    def __init__(self, memory: Memory) -> None:
        self.records: dict[int, Record] = {}  # by the object's id
        self.at: dict[int, Record] = {}  # by address, whether in use or not
        self._memory, self._regions = memory, memory.regions
        self._unused: list[Record] = []
        self._cost = 0  # roughly the bytes that were taken on since the last sweep

    def _more_records(self) -> None:
        begin = ctypes.addressof(
            self._memory.permanent(_RECORD_WORDS * _RECORDS_AT_ONCE, "the tensors' records")
        )
        self._unused = [Record(begin + 8 * _RECORD_WORDS * n) for n in range(_RECORDS_AT_ONCE)]
        self.at |= {record.address: record for record in self._unused}

    def hold(self, item: Any, as_cuda: bool = False, position: int = -1) -> Record:
        """An object that is held already keeps its guise, and a tensor is described afresh."""
        if (record := self.records.get(id(item))) is not None:
            if isinstance(item, Tensor) and self.describe(record):
                self.describe_all()  # its views have moved with it
            return record
        if not self._unused:
            self._more_records()
        self.records[id(item)] = record = self._unused.pop()
        record.item, record.as_cuda, record.position = item, as_cuda, position
        record.region = record.unused_since = None
        record.gpu = -1
        if isinstance(item, Tensor):
            self.describe(record)
        self._cost += 4096
        return record

    def describe(self, record: Record) -> bool:
        """Fills in a tensor's record. Gives whether its memory has moved."""
        tensor, before = record.item, record.region
        if tensor.is_cpu:
            kind, index = record.as_cuda, record.as_cuda - 1
        elif tensor.is_cuda:
            kind, index = True, tensor.get_device()
            record.gpu = index
        else:
            raise Mismatch("a tensor on the CPU or on a CUDA GPU")
        try:
            data, sizes, strides, dtype = tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype
            rank, span = len(strides), tensor.nbytes
            _DESCRIBE[rank](record.words, 16, data, DTYPE_NUMBERS[dtype], kind, index, rank, *sizes, *strides)
        except (RuntimeError, LookupError):
            raise Mismatch(f"a dense tensor of a common dtype, with at most {_MOST_AXES} axes") from None
        if not tensor.is_contiguous():
            span = dtype.itemsize * (1 + sum((n - 1) * step for n, step in zip(sizes, strides, strict=True)))
        if before:
            if before[:2] == (data, data + span):
                return False
            self._forget_region(record)
        if span:
            if not data:
                raise Mismatch("a tensor that has memory")
            name = _name(record.position)
            record.region = region = _new(Region, (data, data + span, name, True, dtype.itemsize, False, 0))
            self._cost += span
            if record.gpu < 0:
                self._regions.add(region)
        return before is not None

    def describe_all(self) -> None:
        for record in self.records.values():
            if isinstance(record.item, Tensor):
                self.describe(record)

    def _forget_region(self, record: Record) -> None:
        if record.region and record.gpu < 0:
            self._regions.remove(record.region)
        record.region = None

    def drop(self, record: Record) -> None:
        self._forget_region(record)
        del self.records[id(record.item)]
        record.item = None
        record.words[REFERENCES] = record.words[EXPOSED] = 0
        self._unused.append(record)

    def sweep(self) -> None:
        """After a call."""
        for record in reversed([*self.records.values()]):
            record.position = -1
            if record.words[REFERENCES] <= 0:
                self.drop(record)
        self._cost = 0

    def sweep_within_call(self, launches: int) -> None:
        """A tensor whose pointer was taken outlives one more launch, since a GPU forgives that use of it."""
        if self._cost < _BYTES_BETWEEN_SWEEPS:
            return
        self._cost = -4096 * len(self.records)
        for record in [*self.records.values()]:
            if record.words[REFERENCES] > 0 or record.position >= 0:
                record.unused_since = None
            elif not record.words[EXPOSED] or record.unused_since not in (None, launches):
                self.drop(record)
            else:
                record.unused_since = launches
