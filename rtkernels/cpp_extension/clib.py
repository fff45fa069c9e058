"""Python's half of the C and C++ libraries: errors, output, numbers as text, and the time."""

from __future__ import annotations

import os
import re
import sys
import time
import warnings
from typing import Any, NoReturn

from rtkernels.cpp_extension.extension import Extension, service
from rtkernels.runtime.ptx import printing


# Every failure is a RuntimeError. Where torch or pybind11 would raise another kind, it is that too.
class RuntimeValueError(RuntimeError, ValueError):
    pass


class RuntimeIndexError(RuntimeError, IndexError):
    pass


class RuntimeTypeError(RuntimeError, TypeError):
    pass


_ERRORS = {"ValueError": RuntimeValueError, "IndexError": RuntimeIndexError, "TypeError": RuntimeTypeError}
_NUMBER = re.compile(r"\s*[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?")


@service
def fail(_: Extension, kind: str, message: str, *values: Any) -> NoReturn:
    raise _ERRORS.get(kind, RuntimeError)(message.format(*values) if values else message)


@service
def leave(extension: Extension, status: int | None = None) -> NoReturn:
    """What the call has printed says why."""
    how = "abort()" if status is None else f"exit({status})"
    said = "".join(text for _, text in extension.said).strip()
    extension.said.clear()
    raise RuntimeError(f"{said} (the extension called {how})" if said else f"the extension called {how}")


@service
def write(extension: Extension, file: int, text: str) -> None:
    extension.say(sys.stderr if file == 2 else sys.stdout, text)


@service
def warn(_: Extension, message: str) -> None:
    warnings.warn(message, stacklevel=1)


@service
def formatted(_: Extension, pattern: str, values: list[Any]) -> str:
    """As `printf`, for values that have kept their types."""
    remaining = iter(values)

    def convert(found: re.Match[str]) -> str:
        flags, width, precision, length, kind = found.groups()
        if kind == "%":
            return "%"
        width = next(remaining, 0) if width == "*" else width
        precision = next(remaining, 0) if precision == "*" else precision
        layout, value = (
            f"%{flags}{width}" + ("" if precision is None else f".{precision}"),
            next(remaining, ""),
        )
        if kind == "s" or not isinstance(value, int | float):
            return f"{layout}s" % (value,)
        if kind in "ouxX":
            value = int(value) % 2 ** (32 if length in (None, "h", "hh") else 64)
        return hex(int(value)) if kind == "p" else (layout + {"a": "g", "A": "G"}.get(kind, kind)) % value

    return printing.CONVERSION.sub(convert, pattern)


@service
def leading_number(_: Extension, text: str, must_have_one: bool) -> float:
    if not (found := _NUMBER.match(text)) and must_have_one:
        raise RuntimeValueError(f"{text!r} is not a number")
    return float(found[0]) if found else 0.0


@service
def environment(_: Extension, name: str) -> str:
    return os.environ.get(name, "")


@service
def nanoseconds(_: Extension) -> int:
    return time.time_ns()


@service
def local_time(_: Extension, pattern: str, seconds: int) -> str:
    return time.strftime(pattern, time.localtime(seconds))
