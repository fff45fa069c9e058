"""Builds the emulator's scheduler and kernels with g++, and caches the libraries on disk."""

from __future__ import annotations

import atexit
import ctypes
import hashlib
import os
import platform
import re
import shutil
import subprocess
import tempfile
from functools import cache
from pathlib import Path

from rtkernels.runtime import forks, seals
from rtkernels.runtime.emulator.lacks import NotEmulated, explain
from rtkernels.runtime.launch import CompileError, CudaKernel

_HERE = Path(__file__).parent
_FLAGS = ["-std=c++17", "-shared", "-fPIC", "-pipe", "-fno-strict-aliasing", "-U_FORTIFY_SOURCE", "-w"]
# The sanitizers only plant calls. Their run-time libraries stay out: memory_checks.h answers the calls.
_KERNEL_FLAGS = [
    "-O1",
    "-gdwarf-4",  # addr2line takes the wrong file names from version 5
    "-g1",
    "-fsanitize=thread,alignment,bounds,integer-divide-by-zero",
    "--param=tsan-instrument-func-entry-exit=0",
    "-fstack-clash-protection",  # or a large frame would step over the guard pages
    "-fno-exceptions",
    "-fno-threadsafe-statics",
    "-fno-gnu-unique",
    "-fvisibility=hidden",
    "-ffp-contract=off",
    "-nostdlib",
    "-nostdinc",
    f"-I{_HERE}",
    f"-I{_HERE / 'include'}",
]
# Without these g++ splits a vector load into its fields, each of which would count as a request.
_WHOLE_ACCESSES = ["-fno-tree-sra", "-fno-tree-fre"]
_DYNAMIC_SHARED = re.compile(
    r"\b(?:extern +__shared__|__shared__ +extern)\b(?: +__align__\([^;\n]*\))?([^;\n]*?)(\w+) *\[ *\]"
)


@cache
def _folder() -> Path:
    try:
        folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "rtkernels" / "emulator"
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except (OSError, RuntimeError):
        folder, creator = Path(tempfile.mkdtemp(prefix="rtkernels-")), os.getpid()
        atexit.register(lambda: shutil.rmtree(folder, True) if os.getpid() == creator else None)
    return folder


@cache
def _own_sources() -> str:
    return "".join(path.read_text() for path in sorted([*_HERE.rglob("*.h"), *_HERE.glob("*.cpp")]))


def _run(command: list[str], text: str = "") -> subprocess.CompletedProcess[str]:
    with forks.postponed:  # a child would hold the pipes open, and so stall this thread
        return subprocess.run(command, input=text, capture_output=True, encoding="utf-8", errors="replace")


def _build(text: str, flags: list[str]) -> Path:
    key = hashlib.sha256(repr((text, flags, _own_sources(), platform.machine())).encode()).hexdigest()
    library = _folder() / f"{key[:32]}.so"
    if seals.is_intact(library):
        return library
    if not shutil.which("g++"):
        raise RuntimeError("the emulator needs g++ on PATH (Debian and Ubuntu: apt-get install g++)")
    with tempfile.TemporaryDirectory(dir=_folder()) as scratch:
        built = Path(scratch) / "library.so"
        result = _run(["g++", *_FLAGS, "-o", str(built), "-x", "c++", "-", "-x", "none", *flags], text)
        if result.returncode:
            raise CompileError(result.stderr)
        seals.seal(built)
        built.replace(library)  # atomic, for processes that share a cold cache
    return library


@cache
def _scheduler_path() -> Path:
    return _build('#include "scheduler.cpp"', ["-O2", f"-I{_HERE}", "-ldl", "-lrt", "-pthread"])


@cache
def scheduler() -> ctypes.CDLL:
    library = ctypes.CDLL(str(_scheduler_path()))
    library.emulate.restype = ctypes.c_char_p
    library.fault_offset.restype = ctypes.c_size_t
    return library


def kernel_library(kernel: CudaKernel, architecture: int, counted: bool = False) -> ctypes.CDLL:
    flags = _KERNEL_FLAGS + _WHOLE_ACCESSES * counted
    body = _DYNAMIC_SHARED.sub(r"auto* const \2 = (\1*)emulator_dynamic_shared", kernel.text)
    text = f'#include "device.h"\n{body}\n#line 1 "emulator"\nEXPORT_KERNEL({kernel.entry})\n'
    libraries = [str(_scheduler_path()), "-lm", "-lc", "-lgcc"]
    try:
        path = _build(text, [*flags, f"-D__CUDA_ARCH__={architecture * 10}", *libraries])
    except CompileError as error:
        raise explain(kernel, architecture, str(error)) from None
    try:
        return ctypes.CDLL(str(path))
    except OSError as error:
        raise NotEmulated(f"the emulator lacks a function that {kernel.entry} calls: {error}") from None


def source_lines(library: ctypes.CDLL, offset: int) -> str:
    """Where in the CUDA source a fault happened, innermost call first, if binutils can tell."""
    if not offset or not shutil.which("addr2line"):
        return ""
    output = _run(["addr2line", "-i", "-s", "-e", library._name, hex(offset)]).stdout
    places = re.findall(r"^(?!\w+\.h:|emulator|\?)(.+?:\d+)", output, re.MULTILINE)
    return f" at {', from '.join(places)}" if places else ""
