"""Turns each of an extension's files into PTX: from the cache, or with NVRTC on all cores."""

from __future__ import annotations

import os
import re
import zlib
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import nullcontext
from functools import cache
from hashlib import sha256
from pathlib import Path

from rtkernels.cpp_extension import declarations, includes, repairs, sources
from rtkernels.cpp_extension.recipe import Flags
from rtkernels.cpp_extension.sources import Unit
from rtkernels.runtime import caches, forks
from rtkernels.runtime.cuda import nvrtc
from rtkernels.runtime.cuda.toolkit import OWN_HEADERS
from rtkernels.runtime.errors import CompileError, Unsupported

START = "rtkernels_begin"  # of each file that has something to do when the extension loads
_OPTIONS = ("-default-device", "-rdc=true", "-lineinfo", "-w", "-DRTKERNELS_EXTENSION")
_MOST_COMPILERS = 8  # each may take a gigabyte
_SHADOWED = {"cuda/std/cstdint": "#include <rtkernels/host/cstdint.h>"}
_NO_OPERATORS = "#define RTKERNELS_METHODS\n#define RTKERNELS_FUNCTIONS\n"
_OUR_NAME_FOR_A_FILE = re.compile(r'(?<![\w./])\./[^\s("]+')
_THEIRS = r"at|c10|torch|std|cub|thrust|py|pybind11|caffe2"
_LACKING = (
    rf'(?:namespace|class) "((?:{_THEIRS})\b[^"]*)" has no member (?:class |template )?"(\w+)"',
    r'identifier "()((?:cu[A-Zdbsfr]|AT_|C10_|TORCH_|TH[A-Z]|PYBIND11_|Py[A-Z_])\w*)" is undefined',
    r'(?:cannot|could not) open source file "()([^"]+)"',
)


@cache
def _own_digest() -> str:
    """Of all that decides what PTX a source gives. torch is no part of it."""
    modules = declarations, declarations.schemas, includes, repairs, sources
    texts = [Path(path or "").read_bytes() for path in (__file__, *(each.__file__ for each in modules))]
    return sha256(nvrtc.identity().encode() + b"".join(texts)).hexdigest()


def _key(unit: Unit, architecture: int) -> str:
    settings = (
        _own_digest(),
        architecture,
        unit.flags.macros,
        unit.flags.options,
        unit.first_includes,
        sorted(unit.included),
    )
    return sha256("\0".join([repr(settings), *unit.files, *unit.files.values()]).encode()).hexdigest()


def _opening(unit: Unit) -> tuple[str, str]:
    """What precedes a source: our headers with the macros that are for them, and then the other flags."""
    code = re.sub(sources.NOT_CODE, " ", "\n".join([*unit.files.values(), *unit.flags.macros.values()]))
    words = {*re.findall(r"[A-Za-z_]\w*", code)}
    macros = {f"#define {name} {text}": name for name, text in unit.flags.macros.items()}
    early = [line for line, name in macros.items() if name.startswith("_") or name == "NDEBUG"]
    early += declarations.macros(code, words) if includes.TORCH in unit.included else []
    headers = [f"#include <{name}>" for name in includes.opening(unit.included, words)]
    return "\n".join([*early, *headers, ""]), "\n".join([*macros, unit.first_includes])


def _lacking(error: str, opening: str) -> str | None:
    """The library's name that this error is about. The compiler may show it only in the line of source."""
    for pattern in _LACKING:
        if found := re.search(pattern, error.partition("\n")[0]):
            return f"{found[1]}::{found[2]}".lstrip(":")
    ours = " ".join(path.read_text(encoding="utf-8") for path in OWN_HEADERS.rglob("*") if path.is_file())
    known = {*re.findall(r"\w+", f"{ours} {opening} thrust")}
    named = re.findall(r"(?<![\w:])(?:at|c10|torch|std|thrust|py|pybind11)(?:::\w+)+", error)
    return next((name for name in named if not known >= {*name.split("::")}), None)


def _explained(unit: Unit, log: str, opening: str) -> CompileError:
    """With the user's own paths and words. What we lack is told alone, since other errors follow from it."""
    log = _OUR_NAME_FOR_A_FILE.sub(lambda name: os.path.normpath(os.path.join(unit.root, name[0])), log)
    log = log.replace(sources.THRUST, "thrust").replace("rtkernels::Throw() =", "throw").strip()
    if first := repairs.ERROR.search(log):
        error = "\n".join(log[first.start() :].split("\n")[:3])
        if name := _lacking(error, opening):
            lack = f"`{name}` is not among what rtkernels offers an extension, nor in its include paths"
            return Unsupported(f"{first[1]}:{first[2]}: {lack}.\n{error}")
    return CompileError(log)


def _with_one_start(ptx: str) -> str:
    """Adds a function that calls all of RTKERNELS_AT_START's. Translating each by itself would be slow."""
    starts = dict.fromkeys(re.findall(r"(?m)^\.func (\S*rtkernels_start_[\w$]*)\(\)\s*\{", ptx))
    calls = "".join(f"call.uni {name}, ();\n" for name in starts)
    code, mark, notes = ptx.partition("\t.file")
    return f"{code}.func {START}()\n{{\n{calls}ret;\n}}\n{mark}{notes}" if starts else ptx


def _compile(unit: Unit, opening: tuple[str, str], architecture: int) -> str:
    files = {name: sources.reworded(text, unit.flags.is_cuda) for name, text in unit.files.items()}
    options = [*_OPTIONS, *unit.flags.options, f"-arch=compute_{architecture}"]
    hidden: set[str] = set()
    while True:
        renames = "".join(f"#define {name} rtkernels_{name}\n" for name in hidden)
        before = renames + opening[0] + "".join(f"#undef {name}\n" for name in hidden) + opening[1]
        source = f"#include <rtkernels opening>\n#line 1\n{files[unit.name]}\n"
        headers = {**files, **_SHADOWED, "rtkernels opening": before}
        try:
            ptx = nvrtc.compile_source(source, unit.name, options, (), headers, guard=nullcontext()).ptx
        except CompileError as error:
            clashes = repairs.clashing_names(str(error)) - hidden
            hidden |= clashes
            if not repairs.repair(files, str(error)) and not clashes:
                raise _explained(unit, str(error), before) from None
        else:
            # NVRTC puts the working folder before each name.
            return re.sub(r'(?m)^(\s*\.file\s+\d+\s+")[^"\n]*?[/\\]\./', r"\1", _with_one_start(ptx))


def library() -> list[Unit]:
    """The bodies of what our headers declare. Every extension is linked with them."""
    flags, units = Flags(False, {}, [], options=["--std=c++17"]), []
    for path in sorted(OWN_HEADERS.glob("rtkernels/library/*.cpp")):
        text = f"{_NO_OPERATORS}#include <rtkernels/library/{path.name}>"
        units.append(Unit("", flags, {f"./rtkernels_{path.name}": text}))
    return units


def compiled(
    units: Sequence[Unit], architecture: int, report: Callable[[str], None] | None = None
) -> list[str]:
    """The PTX of each. `report` is told the name of each file that had to be compiled, once it is done."""
    keys = [_key(unit, architecture) for unit in units]
    stored = {key: caches.load("extensions", key) for key in keys}
    texts = {key: zlib.decompress(content).decode() for key, content in stored.items() if content}
    missing = {key: unit for key, unit in zip(keys, units, strict=True) if key not in texts}

    def work(key: str, opening: tuple[str, str]) -> str:
        # Another process that started at the same time may have got there first.
        if content := caches.load("extensions", key):
            texts[key] = zlib.decompress(content).decode()
        else:
            texts[key] = _compile(missing[key], opening, architecture)
            caches.store("extensions", key, zlib.compress(texts[key].encode(), 1))
        return missing[key].name[2:]

    if missing:
        with forks.postponed:
            pool = ThreadPoolExecutor(min(os.cpu_count() or 1, _MOST_COMPILERS))
            try:
                for done in as_completed(
                    [pool.submit(work, key, _opening(unit)) for key, unit in missing.items()]
                ):
                    name = done.result()
                    if report:
                        report(name)
            finally:
                pool.shutdown(cancel_futures=True)
    return [texts[key] for key in keys]
