"""The two functions that CUDA's runtime gives every kernel: `printf`, and the one behind `assert`."""

from __future__ import annotations

import ctypes
import re
import struct
from collections.abc import Callable, Sequence

from rtkernels.runtime.errors import KernelFault
from rtkernels.runtime.ptx.regions import Region

CONVERSION = re.compile(r"%([-+ #0]*)(\*|\d*)(?:\.(\*|\d*))?(hh|h|ll|l|L|z|j|t)?([diouxXeEfFgGaAcsp%])")
_INTEGERS = {"hh": "b", "h": "h", None: "i", "l": "l"}  # any other length is 64 bits


class _Memory:
    """Reads only what the kernel itself may read."""

    def __init__(self, regions: Sequence[Region]) -> None:
        self._regions = regions

    def _room(self, address: int) -> int:
        return max((each.end - address for each in self._regions if each.begin <= address), default=0)

    def number(self, address: int, code: str) -> float:
        if self._room(address) < (size := struct.calcsize(code)):
            raise KernelFault("printf's format asks for more arguments than it was given")
        return struct.unpack(code, ctypes.string_at(address, size))[0]

    def text(self, address: int) -> str:
        if not address:
            return "(null)"
        if (room := self._room(address)) < 1:
            raise KernelFault(f"out-of-bounds read of a string at address {address:#x}")
        return (ctypes.c_char * room).from_address(address).value.decode(errors="replace")


def formatted(regions: Sequence[Region], pattern: int, values: int) -> str:
    """As C would. The arguments lie at the address `values`, each aligned to its size."""
    memory = _Memory(regions)

    def take(code: str) -> float:
        nonlocal values
        size = max(struct.calcsize(code), 4)
        values += -values % size + size
        return memory.number(values - size, code)

    def convert(found: re.Match[str]) -> str:
        flags, width, precision, length, kind = found.groups()
        if kind == "%":
            return "%"
        width = take("i") if width == "*" else width
        precision = take("i") if precision == "*" else precision
        layout = f"%{flags}{width}" + (
            "" if precision is None or str(precision)[:1] == "-" else f".{precision}"
        )
        if kind in "diouxX":
            code = _INTEGERS.get(length, "q")
            return (layout + kind) % take(code if kind in "di" else code.upper())
        if kind in "eEfFgG":
            return (layout + kind) % take("d")
        texts: dict[str, Callable[[], str]] = {
            "c": lambda: chr(int(take("B"))),
            "s": lambda: memory.text(int(take("Q"))),
            "p": lambda: hex(int(take("Q"))),
            "a": lambda: take("d").hex(),
            "A": lambda: take("d").hex().upper(),
        }
        return (layout + "s") % texts[kind]()

    return CONVERSION.sub(convert, memory.text(pattern))


def _vprintf(regions: Sequence[Region], arguments: int) -> str:
    _, pattern, values = struct.unpack("iQQ", ctypes.string_at(arguments, 24))
    ctypes.c_int.from_address(arguments).value = 0
    return formatted(regions, pattern, values)


def _assertion_failed(regions: Sequence[Region], arguments: int) -> str:
    claim = ctypes.c_uint64.from_address(arguments).value
    raise KernelFault(f"the assertion `{_Memory(regions).text(claim)}` failed")


BUILT_IN = {"vprintf": _vprintf, "__assertfail": _assertion_failed}
