"""Compiles CUDA source with NVRTC, for any architecture and without a GPU."""

from __future__ import annotations

import ctypes
import json
import os
import re
import zlib
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from functools import cache
from hashlib import sha256
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from rtkernels.runtime import caches, forks
from rtkernels.runtime.cuda import toolkit
from rtkernels.runtime.errors import CompileError

ARCHITECTURES = (75, 80, 90, 120)
# What a kernel gets on a GPU, where CuPy adds the last two.
KERNEL_OPTIONS = ("--std=c++17", "-ftz=true", "--device-as-default-execution-space")


class _Kernel(Protocol):
    """What compiling needs of a `CudaKernel`."""

    text: str
    entry: str
    names: tuple[str, ...]


class Compiled(NamedTuple):
    ptx: str
    log: str
    lowered: dict[str, str]  # the symbol of each name that was asked for, such as "k<5>"
    cubin: bytes = b""  # only for a real architecture, "sm_90" and not "compute_90"


@dataclass(frozen=True)
class Report:
    architecture: int
    registers: int
    shared_bytes: int
    stack_bytes: int
    spill_bytes: int
    ptx: str = field(repr=False)
    cubin: bytes = field(repr=False)


@cache
def version() -> tuple[int, int]:
    major, minor = ctypes.c_int(), ctypes.c_int()
    toolkit.library().nvrtcVersion(ctypes.byref(major), ctypes.byref(minor))
    return major.value, minor.value


def architectures() -> list[int]:
    count = ctypes.c_int()
    toolkit.library().nvrtcGetNumSupportedArchs(ctypes.byref(count))
    toolkit.library().nvrtcGetSupportedArchs(numbers := (ctypes.c_int * count.value)())
    return list(numbers)


def _strings(texts: Sequence[str]) -> Any:
    return (ctypes.c_char_p * len(texts))(*map(str.encode, texts))


def _output(program: ctypes.c_void_p, what: str) -> bytes:
    size = ctypes.c_size_t()
    getattr(toolkit.library(), f"nvrtcGet{what}Size")(program, ctypes.byref(size))
    getattr(toolkit.library(), f"nvrtcGet{what}")(program, content := ctypes.create_string_buffer(size.value))
    return content.raw


def _text(program: ctypes.c_void_p, what: str) -> str:
    return _output(program, what).rstrip(b"\0").decode(errors="replace")


def compile_source(
    source: str,
    file: str,
    options: Sequence[str],
    names: Sequence[str] = (),
    headers: Mapping[str, str] | None = None,
    guard: AbstractContextManager[Any] = forks.postponed,
) -> Compiled:
    """`names` are C++ names of kernels or variables, which this instantiates. `headers` are texts by name.

    To compile on several threads at once, hold `forks.postponed` around them all, and give another `guard`.
    """
    nvrtc, program, headers = toolkit.library(), ctypes.c_void_p(), headers or {}
    options = [*options, *(f"-I{folder}" for folder in toolkit.include_folders())]
    texts = _strings([*headers.values()]), _strings([*headers])
    if nvrtc.nvrtcCreateProgram(ctypes.byref(program), source.encode(), file.encode(), len(headers), *texts):
        raise CompileError(f"NVRTC cannot take {file}")
    try:
        for name in names:
            nvrtc.nvrtcAddNameExpression(program, name.encode())
        with guard:
            failed = nvrtc.nvrtcCompileProgram(program, len(options), _strings(options))
        log, lowered = _text(program, "ProgramLog"), {}
        if failed:
            raise CompileError(log)
        for name in names:
            nvrtc.nvrtcGetLoweredName(program, name.encode(), ctypes.byref(symbol := ctypes.c_char_p()))
            lowered[name] = (symbol.value or b"").decode()
        return Compiled(_text(program, "PTX"), log, lowered, _output(program, "CUBIN"))
    finally:
        nvrtc.nvrtcDestroyProgram(ctypes.byref(program))


@cache
def identity() -> str:
    """Changes with NVRTC and with the headers that any source may include. For the keys of caches."""
    digest = sha256(repr((version(), os.name)).encode())  # `long` has 32 bits on Windows
    for path in sorted(filter(Path.is_file, toolkit.OWN_HEADERS.rglob("*"))):
        digest.update(path.name.encode() + path.read_bytes())
    for folder in toolkit.include_folders():
        for stamp in ("cuda_runtime_api.h", "crt/mma.h", "cub/version.cuh"):  # each differs by release
            if (path := Path(folder, stamp)).is_file():
                digest.update(path.read_bytes())
    return digest.hexdigest()


def cached_ptx(source: str, file: str, options: Sequence[str], names: Sequence[str] = ()) -> Compiled:
    """As `compile_source`, by way of the disk, for a source that includes no files of the user's."""
    key = sha256(repr((identity(), source, file, [*options], [*names])).encode()).hexdigest()
    if stored := caches.load("ptx", key):
        return Compiled(*json.loads(zlib.decompress(stored)))
    compiled = compile_source(source, file, options, names)
    caches.store("ptx", key, zlib.compress(json.dumps(compiled[:3]).encode(), 1))
    return compiled


def compile_for(kernel: _Kernel, architecture: int) -> Report:
    """Down to machine code, as CuPy would for such a card, with the resources that it uses."""
    options = [*KERNEL_OPTIONS, f"-arch=sm_{architecture}", "--ptxas-options=-v"]
    if version() >= (12, 9):  # these cache through the driver, and a hit has no report from ptxas
        options.append("--no-cache")
    ptx, log, lowered, cubin = compile_source(kernel.text, "main.cu", options, kernel.names)
    symbol = lowered[kernel.names[0]] if kernel.names else kernel.entry
    section = log.partition(f"Compiling entry function '{symbol}'")[2].partition("Compiling entry")[0]
    if "registers" not in section:
        raise CompileError(f"NVRTC reported nothing on a kernel named {kernel.entry}:\n{log}")

    def figure(unit: str) -> int:
        found = re.search(rf"(\d+) {unit}", section)
        return int(found[1]) if found else 0

    spills = figure("bytes spill stores") + figure("bytes spill loads")
    used = figure("registers"), figure("bytes smem"), figure("bytes stack frame"), spills
    return Report(architecture, *used, ptx, cubin)
