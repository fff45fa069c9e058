"""Cuts a kernel out of an extension's PTX, away from the host code, and assembles it for a GPU.

A module holds one kernel, so that only those that are launched are assembled. The exception is kernels that
use the same variable, since each module would have a copy of its own.
"""

from __future__ import annotations

import ctypes
import re
from collections.abc import Callable
from functools import cache
from hashlib import sha256
from typing import NamedTuple

from rtkernels.cpp_extension import names
from rtkernels.runtime import caches, forks, ptx
from rtkernels.runtime.cuda import nvrtc
from rtkernels.runtime.errors import CompileError, Unsupported
from rtkernels.runtime.ptx import syntax
from rtkernels.runtime.ptx.linking import Linked
from rtkernels.runtime.ptx.syntax import Function, Item, Variable

_FROM_THE_DRIVER = ("vprintf", "__assertfail", "malloc", "free")
_NEVER_WRITTEN = re.compile(r"\$str|__unnamed|__cudart|__const|_ZTV")
_WORD = re.compile(r"(?<![\w$%.])[A-Za-z_$][\w$]*")
_LINE_NOTE = re.compile(r"^\s*\.loc\b.*\n", re.MULTILINE)
_PTX_INPUT = 2


class Part(NamedTuple):
    key: str  # the same for all the symbols of one module
    image: Callable[[], bytes]


def name_on_gpu(symbol: str) -> str:
    """The program tells two files' static names apart with a dot, which PTX does not allow."""
    return symbol.replace(".", "$")


def _reached(linked: Linked, root: Item) -> list[Item]:
    """What a kernel needs. Our own `malloc` is for host code, and the driver has another."""
    found = [root]
    for item in found:  # which grows
        if item.name not in _FROM_THE_DRIVER:
            found += [each for each in dict.fromkeys(linked.used_by(item)) if each not in found]
    return found


def _variables(items: list[Item]) -> set[Item]:
    return {
        x
        for x in items
        if isinstance(x, Variable) and x.space != "shared" and not _NEVER_WRITTEN.match(x.name)
    }


def _members(linked: Linked, root: Item) -> list[Item]:
    """The root, with every kernel that is tied to it by variables."""
    members = dict.fromkeys(_reached(linked, root))
    if _variables([*members]):
        others = [_reached(linked, each) for each in linked.functions if each.is_kernel and each.body]
        while tied := [items for items in others if _variables(items) & members.keys()]:
            others = [items for items in others if items not in tied]
            members |= dict.fromkeys(item for items in tied for item in items)
    return [item for item in linked.names if item in members]


def cut(linked: Linked, symbol: str) -> str:
    """The PTX of the module that has this kernel or variable."""
    members = _members(linked, linked.by_name[symbol])
    declarations, variables, bodies = [], [], []

    def text_of(item: Item, text: str) -> str:
        """With the program's names, and without its linkage and line numbers."""
        own = {each.name: name_on_gpu(linked.names[each]) for each in [item, *linked.used_by(item)]}
        if any(old != new for old, new in own.items()):
            text = _WORD.sub(lambda word: own.get(word[0], word[0]), text)
        return _LINE_NOTE.sub("", re.sub(r"^\.(?:visible|weak|extern|common)\s+", "", text))

    for item in members:
        is_launch = isinstance(item, Function) and item.name.startswith("__cudaCDP2")
        if item.name in _FROM_THE_DRIVER and isinstance(item, Function):
            declarations.append(f".extern .func {item.head};")
        elif is_launch or not syntax.is_defined(item):
            what = (
                "launches a kernel"
                if is_launch
                else f"uses {names.spoken(item.name)}, which kernels do not have"
            )
            raise Unsupported(f"{names.spoken(symbol)} {what}")
        elif isinstance(item, Variable):
            linkage = (
                ".extern " if item.linkage == "extern" else "" if item.space == "shared" else ".visible "
            )
            variables.append((bool(item.uses), linkage + text_of(item, item.text)))
        else:
            declarations += [] if item.is_kernel else [text_of(item, f".func {item.head};")]
            bodies.append(".visible " * item.is_kernel + text_of(item, item.text))
    preamble = linked.modules[0].preamble
    return "\n".join(
        [preamble, *declarations, *(text for _, text in sorted(variables, key=lambda x: x[0])), *bodies, ""]
    )


@cache
def _linker() -> ctypes.CDLL | None:
    """nvJitLink, which torch brings, if it is new enough for NVRTC's PTX."""
    from cuda.pathfinder import load_nvidia_dynamic_lib

    major, minor = ctypes.c_uint(), ctypes.c_uint()
    try:
        library = ctypes.CDLL(str(load_nvidia_dynamic_lib("nvJitLink").abs_path))
        library.nvJitLinkVersion(ctypes.byref(major), ctypes.byref(minor))
    except (RuntimeError, AttributeError):
        return None
    return library if major.value == nvrtc.version()[0] and minor.value >= nvrtc.version()[1] else None


def assembled(text: str, architecture: int) -> bytes:
    """Machine code, or else the PTX itself, which a driver assembles if it is as new as NVRTC."""
    if not (library := _linker()) or architecture not in nvrtc.architectures():
        return text.encode() + b"\0"
    handle, size, source = ctypes.c_void_p(), ctypes.c_size_t(), text.encode() + b"\0"

    def output(what: str) -> bytes:
        getattr(library, f"nvJitLinkGet{what}Size")(handle, ctypes.byref(size))
        getattr(library, f"nvJitLinkGet{what}")(
            handle, content := ctypes.create_string_buffer(size.value + 1)
        )
        return content.raw[:-1]

    with forks.postponed:
        library.nvJitLinkCreate(
            ctypes.byref(handle), 1, (ctypes.c_char_p * 1)(f"-arch=sm_{architecture}".encode())
        )
        try:
            failed = library.nvJitLinkAddData(
                handle, _PTX_INPUT, source, ctypes.c_size_t(len(source)), b"kernel"
            )
            if failed or library.nvJitLinkComplete(handle):
                raise CompileError(output("ErrorLog").rstrip(b"\0").decode(errors="replace"))
            return output("LinkedCubin")
        finally:
            library.nvJitLinkDestroy(ctypes.byref(handle))


def part_with(program: ptx.Program, symbol: str, architecture: int) -> Part:
    """By way of the disk, so that a later process need not read the program's PTX."""

    def cached(key: str, make: Callable[[], bytes]) -> bytes:
        if (content := caches.load("cubins", key)) is None:
            caches.store("cubins", key, content := make())
        return content

    def digest(*parts: object) -> str:
        return sha256(repr((program.digest, architecture, _own_source(), *parts)).encode()).hexdigest()

    def members() -> bytes:
        return digest(
            [program.linked.names[x] for x in _members(program.linked, program.linked.by_name[symbol])]
        ).encode()

    key = cached(digest(symbol), members).decode()
    return Part(key, lambda: cached(key, lambda: assembled(cut(program.linked, symbol), architecture)))


@cache
def _own_source() -> str:
    with open(__file__, "rb") as file:
        return sha256(file.read()).hexdigest()
