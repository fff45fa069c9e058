"""Python's end of the wire, the buffer through which values pass to and from C++. See rtkernels/host/wire.h.

What C++ writes has a tag before each value. What Python writes has none, since C++ has said which *kind* it
expects: a name such as "int32", or a tuple such as ("list", "Tensor").
"""

from __future__ import annotations

import ctypes
import operator
import struct
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from rtkernels.cpp_extension.held import DTYPE_NUMBERS, DTYPES, Held, Mismatch
from rtkernels.cpp_extension.memory import Memory

# The words of `Shared`, in rtkernels/library/shared.h.
WIRE, CAPACITY, POSITION, QUESTIONS, LOCATED_AT, LOCATED, OPEN_LAUNCHES, LAUNCHES = 0, 1, 2, 3, 4, 5, 6, 8
LAUNCH_HEAD_WORDS, LAUNCH_WORDS, MOST_OPEN_LAUNCHES = 8, 8 + 4096, 4
_BOOL, _INT, _REAL = 1, 2, 4  # the tags that a Scalar may have
FORMATS = [torch.contiguous_format, torch.preserve_format, torch.channels_last, torch.channels_last_3d]
_WORD, _DOUBLE = struct.Struct("q"), struct.Struct("d")

Kind = Any
Writer = Callable[["Wire", Any], None]


class Options(NamedTuple):
    """`at::TensorOptions`, or a device. None is a field that was not set."""

    dtype: torch.dtype | None = None
    device_type: int | None = None  # 0 is the CPU
    device_index: int | None = None
    requires_grad: int | None = None
    pinned: int | None = None
    memory_format: torch.memory_format | None = None


def _options(word: int) -> Options:
    dtype, *middle, layout, _, _ = (None if x < 0 else x for x in struct.unpack("8b", _WORD.pack(word)))
    return Options(DTYPES.get(dtype), *middle, None if layout is None else FORMATS[layout])  # type: ignore[arg-type,call-arg]


class Wire:
    """`function_from` makes a Python function of a C++ one: from its address, its closure and its kinds."""

    def __init__(self, memory: Memory, held: Held, function_from: Callable[[int, int, Any], Any]) -> None:
        self.memory, self.held, self.function_from = memory, held, function_from
        self.shared = memory.permanent(LAUNCHES + MOST_OPEN_LAUNCHES * LAUNCH_WORDS, "the launches")
        self.types: dict[int, Any] = {}  # the bound classes and enums, by their identity in C++
        self.out: list[int] = []  # what is to be written
        self.converts = True  # whether an argument may be converted, as an integer to a float
        # Each tensor that is written takes the lowest bit as its guise. One that is read tells of its own.
        self.guises, self.position, self.gpu = 0, -1, -1
        self.guise_read: bool | None = None
        self._words: Any = ()
        self._at = 0
        self.grow(512)

    def grow(self, least: int) -> None:
        old, self._words = (
            self._words,
            self.memory.permanent(max(least, 2 * len(self._words)), "a message to Python"),
        )
        ctypes.memmove(self._words, bytes(old), 8 * len(old))
        self.shared[WIRE], self.shared[CAPACITY] = ctypes.addressof(self._words), len(self._words)

    def send(self) -> None:
        words, self.out = self.out, []
        if len(words) > len(self._words):
            self.grow(len(words))
        struct.pack_into(f"{len(words)}q", self._words, 0, *words)
        self.shared[POSITION] = 0

    def receive(self) -> list[Any]:
        self._at, self.guise_read, end, values = 0, None, self.shared[POSITION], []
        if not 0 <= end <= len(self._words):
            raise RuntimeError("the extension has overwritten memory that is not its own")
        while self._at < end:
            values.append(_READERS[self.word()](self))
        return values

    def word(self) -> int:
        self._at += 1
        return self._words[self._at - 1]

    def values(self, count: int) -> list[Any]:
        return [_READERS[self.word()](self) for _ in range(count)]

    def _text(self) -> str:
        length = self.word()
        start, self._at = 8 * self._at, self._at + (length + 7) // 8
        return str(memoryview(self._words).cast("B")[start : start + length], "utf-8", "replace")

    def _held(self) -> Any:
        if (record := self.held.at.get(self.word())) is None:
            return None
        if record.item is None:
            raise RuntimeError("the extension uses a tensor that it no longer holds")
        if isinstance(record.item, Tensor):
            self.guise_read = self.guise_read or record.as_cuda
        return record.item

    def bound(self, identity: int) -> Any:
        if identity not in self.types:
            raise TypeError("a C++ type that the extension has not bound cannot pass to or from Python")
        return self.types[identity]

    def _device(self) -> Options:
        index, kind = divmod(self.word(), 256)
        return Options(None, kind, index - 1 if index else None)

    def _dict(self) -> dict[Any, Any]:
        items = self.values(self.word())
        return dict(zip(items[::2], items[1::2], strict=True))


def _accessed(getter: str, owner: Any, key: Any) -> Any:
    return getattr(owner, key) if getter == "getattr" else owner[key]


# In the order of `Tag`.
_READERS: list[Callable[[Wire], Any]] = [
    lambda wire: None,
    lambda wire: bool(wire.word()),
    Wire.word,
    lambda wire: wire.word() % 2**64,
    lambda wire: _DOUBLE.unpack(_WORD.pack(wire.word()))[0],
    Wire._text,
    Wire._held,
    lambda wire: wire.values(wire.word()),
    lambda wire: tuple(wire.values(wire.word())),
    Wire._dict,
    lambda wire: DTYPES.get(wire.word()),
    Wire._device,
    lambda wire: _options(wire.word()),
    lambda wire: FORMATS[wire.word()],
    lambda wire: [torch.strided, torch.sparse_coo][wire.word()],
    lambda wire: slice(wire.word(), wire.word(), wire.word()),
    lambda wire: ...,
    lambda wire: wire.bound(wire.word())._from_cpp(wire.word(), wire.word()),
    lambda wire: wire.bound(wire.word())(wire.word()),
    lambda wire: wire.function_from(wire.word(), wire.word(), *wire.values(1)),
    lambda wire: _accessed(*wire.values(3)),
]


def _write_object(wire: Wire, value: Any) -> None:
    if isinstance(value, Tensor):
        _write_tensor(wire, value)
    else:
        wire.out.append(0 if value is None else wire.held.hold(value).address)


def _write_tensor(wire: Wire, value: Any) -> None:
    if not isinstance(value, Tensor):
        if value is None and wire.position < 0:  # an undefined tensor, which only torch may give
            return wire.out.append(0)
        raise Mismatch("Tensor")
    record = wire.held.hold(value, wire.guises & 1 == 1, wire.position)
    wire.out.append(record.address)
    if wire.position >= 0:
        wire.guises >>= 1
        wire.position += 1
        if wire.gpu < 0:
            wire.gpu = record.gpu


def _integer_writer(low: int, high: int) -> Writer:
    def write(wire: Wire, value: Any) -> None:
        if type(value) is not int:
            is_number = hasattr(value, "__index__") or (wire.converts and hasattr(value, "__int__"))
            if isinstance(value, float | np.floating) or not is_number:
                raise Mismatch("int")
            value = _converted(int, value)
        if not low <= value < high:
            raise Mismatch(f"int from {low} to {high - 1}")
        wire.out.append(value if value < 2**63 else value - 2**64)

    return write


def _converted(kind: type, value: Any) -> Any:
    try:
        return kind(value)
    except (TypeError, ValueError, RuntimeError, OverflowError):
        raise Mismatch(kind.__name__) from None


def _write_float(wire: Wire, value: Any) -> None:
    if not isinstance(value, float):
        if not wire.converts or not hasattr(value, "__float__"):
            raise Mismatch("float")
        value = _converted(float, value)
    wire.out += _WORD.unpack(_DOUBLE.pack(value))


def _write_bool(wire: Wire, value: Any) -> None:
    if not isinstance(value, bool | np.bool_) and not (wire.converts and hasattr(value, "__bool__")):
        raise Mismatch("bool")
    wire.out.append(_converted(bool, value))


def _write_scalar(wire: Wire, value: Any) -> None:
    value = value.item() if isinstance(value, np.generic | Tensor) and not value.ndim else value
    wire.out.append(_BOOL if isinstance(value, bool) else _INT if isinstance(value, int) else _REAL)
    _WRITERS["int64" if isinstance(value, int) else "float"](wire, value)


def _write_text(wire: Wire, value: Any) -> None:
    if not isinstance(value, str | bytes):
        raise Mismatch("str")
    data = value.encode() if isinstance(value, str) else value
    wire.out += [len(data), *memoryview(data + bytes(-len(data) % 8)).cast("q")]


def _write_device(wire: Wire, value: Any) -> None:
    if not isinstance(value, torch.device) or value.type not in ("cpu", "cuda"):
        raise Mismatch("torch.device")
    wire.out += [value.type == "cuda", -1 if value.index is None else value.index]


def _choice_writer(name: str, numbers: Mapping[Any, int]) -> Writer:
    def write(wire: Wire, value: Any) -> None:
        if type(value).__name__ != name or value not in numbers:
            raise Mismatch(f"torch.{name}")
        wire.out.append(numbers[value])

    return write


_WRITERS: dict[str, Writer] = {
    "None": lambda wire, value: None,
    "Tensor": _write_tensor,
    "object": _write_object,
    "int32": _integer_writer(-(2**31), 2**31),
    "uint32": _integer_writer(0, 2**32),
    "int64": _integer_writer(-(2**63), 2**63),
    "uint64": _integer_writer(0, 2**64),
    "float": _write_float,
    "bool": _write_bool,
    "Scalar": _write_scalar,
    "str": _write_text,
    "device": _write_device,
    "dtype": _choice_writer("dtype", DTYPE_NUMBERS),
    "memory_format": _choice_writer("memory_format", {each: n for n, each in enumerate(FORMATS)}),
}


def _items(kind: Kind, value: Any, count: int | None = None) -> Any:
    is_sequence = isinstance(value, Sequence) or (isinstance(value, np.ndarray | Tensor) and value.ndim)
    if not is_sequence or isinstance(value, str | bytes) or count not in (None, len(value)):
        raise Mismatch(spoken(kind))
    return value


def _write_compound(kind: Kind, wire: Wire, value: Any) -> None:
    form, inner = kind[0], kind[1:]
    pairs: Any = ()
    if form == "optional":
        wire.out.append(value is not None)
        pairs = [(inner[0], value)] * (value is not None)
    elif form == "list":
        wire.out.append(len(_items(kind, value)))
        pairs = ((inner[0], item) for item in value)
    elif form in ("array", "tuple"):
        inner = inner if form == "tuple" else [inner[0]] * inner[1]
        pairs = zip(inner, _items(kind, value, len(inner)), strict=True)
    elif form == "dict" and isinstance(value, Mapping):
        wire.out.append(len(value))
        pairs = (pair for item in value.items() for pair in zip(inner, item, strict=True))
    elif form in ("class", "enum") and isinstance(value, wire.bound(inner[0])):
        wire.out += value._in_cpp if form == "class" else [operator.index(value)]
    else:
        raise Mismatch("dict" if form == "dict" else wire.bound(inner[0]).__name__)
    for each, item in pairs:
        writer(each)(wire, item)


@cache
def writer(kind: Kind) -> Writer:
    """It adds a value's words to `wire.out`, or raises `Mismatch`."""
    return _WRITERS[kind] if isinstance(kind, str) else lambda wire, value: _write_compound(kind, wire, value)


def spoken(kind: Kind) -> str:
    """As a Python annotation."""
    if isinstance(kind, str):
        return "int" if "int" in kind else kind
    if kind[0] in ("class", "enum"):
        return "object"
    inner = ", ".join(spoken(each) for each in kind[1:] if not isinstance(each, int))
    return f"{inner} | None" if kind[0] == "optional" else f"{kind[0].replace('array', 'list')}[{inner}]"
