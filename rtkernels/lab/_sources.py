"""CUDA source as text to edit, and errors that quote the line at fault."""

from __future__ import annotations

import re
from collections.abc import Mapping
from functools import partial

from rtkernels.lab._display import preformatted
from rtkernels.runtime.cuda import nvrtc
from rtkernels.runtime.cuda import source as files
from rtkernels.runtime.cuda.launch import CompileError
from rtkernels.runtime.errors import Unsupported

MISSING_CRT = 'cannot open source file "crt/'  # <mma.h> needs them, and they are a package of their own
_MOST_ERRORS = 3
# NVRTC writes `file(line): error: ...`.
_ERROR = re.compile(r"^([^\s:(]+)\((\d+)\): (?:\w+ )?error[^:]*: (.*)", re.MULTILINE)
_PLACE = re.compile(r"(?P<file>[\w.]+\.cuh?)[:(](?P<line>\d+)|line (?P<at>\d+) of \"?(?P<of>[\w.]+\.cuh?)")


class Source(str):
    """The text of one of the built-in kernels' files."""

    __module__ = "rtkernels.lab"  # the name that pickles store

    file: str

    def edit(self, old: str, new: str) -> Source:
        """A copy with `old` replaced. Unlike `replace`, it insists on exactly one occurrence."""
        if self.count(old) != 1:
            raise ValueError(f"{old!r} occurs {self.count(old)} times in {self.file}; expected once")
        return _named(self.replace(old, new), self.file)

    def _repr_html_(self) -> str:
        return preformatted("\n".join(f"{n:3}  {line}" for n, line in enumerate(self.splitlines(), 1)))


def _named(text: str, file: str) -> Source:
    named = Source(text)
    named.file = file
    return named


def source(file: str) -> Source:
    """A built-in kernel's CUDA source, such as "attention_forward.cu", or a header that it includes."""
    known = sorted(files.paths())
    for name in (file, f"{file}.cu"):
        if name in known:
            return _named(files.read(name), name)
    raise ValueError(f"there is no source {file!r}; expected one of {', '.join(known)}")


def by_file(text: str, file: str) -> dict[str, str]:
    """The files that a text's `#line` directives say it is made of, with blanks for missing lines."""
    found: dict[str, dict[int, str]] = {}
    number = 1
    for line in text.split("\n"):
        if directive := re.fullmatch(r'#line (\d{1,6}) "(.*)"', line):
            number, file = int(directive[1]), directive[2]
        else:
            found.setdefault(file, {})[number] = line
            number += 1
    return {
        name: "\n".join(lines.get(n, "") for n in range(1, max(lines) + 1)) for name, lines in found.items()
    }


def _quoted(file: str, line: int, edited: Mapping[str, str]) -> str:
    known = file in edited or file in files.paths()
    lines = (edited[file] if file in edited else files.read(file)).split("\n") if known else []
    return f"\n{line:>6} | {lines[line - 1].strip()}" if 0 < line <= len(lines) else ""


def _places(text: str) -> list[tuple[str, int]]:
    return [(m["file"] or m["of"], int(m["line"] or m["at"])) for m in _PLACE.finditer(text)]


def _compile_message(log: str, edited: Mapping[str, str]) -> str:
    errors = [(m[1], int(m[2]), m[3]) for m in _ERROR.finditer(log)]
    parts = [f"{file}, line {n}: {what}{_quoted(file, n, edited)}" for file, n, what in errors[:_MOST_ERRORS]]
    if errors and errors[0][0] not in edited:  # inside a template, perhaps, that the user's line instantiates
        for file, n in [place for place in _places(log) if place[0] in edited][:1]:
            parts.insert(1, f"reached from {file}, line {n}:{_quoted(file, n, edited)}")
    if len(errors) > _MOST_ERRORS:
        parts.append(f"and {len(errors) - _MOST_ERRORS} more errors")
    return "\n".join(parts) or log


def explained(error: RuntimeError, edited: Mapping[str, str], opening: str = "") -> RuntimeError:
    """A `CompileError` or `KernelFault` again, quoting the user's line. `edited` are the user's files."""
    message = str(error)
    if isinstance(error, Unsupported):
        message += "".join(_quoted(*place, edited) for place in _places(message)[:1])
    elif isinstance(error, CompileError) and MISSING_CRT in message:
        package = "nvidia-cuda-nvcc-cu12" if nvrtc.version() < (13, 0) else "nvidia-cuda-crt"
        message = f"NVRTC lacks CUDA's crt headers; `pip install {package}` brings them\n{message}"
    elif isinstance(error, CompileError):
        message = _compile_message(message, edited)
    elif places := _places(message):
        message += _quoted(*min(places, key=lambda place: place[0] not in edited), edited)
    again = type(error)(message := opening + message)
    # IPython shows this in place of a traceback through our own frames.
    vars(again)["_render_traceback_"] = partial(list, [f"{type(error).__name__}: {message}"])
    return again
