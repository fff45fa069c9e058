"""Turns a file of cuda_src/ into one self-contained text, and reads a kernel's signature from it."""

from __future__ import annotations

import re
import struct
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import NamedTuple

_PACKAGE = Path(__file__).parents[2]
# Inside the package in a wheel, beside it in a checkout.
CUDA_SRC = _PACKAGE / "cuda_src" if (_PACKAGE / "cuda_src").is_dir() else _PACKAGE.parent / "cuda_src"

C_TYPES = {
    "float16": "__half",
    "bfloat16": "__nv_bfloat16",
    "float32": "float",
    "float64": "double",
    "int8": "signed char",
    "int16": "short",
    "int32": "int",
    "int64": "long long",
    "uint8": "unsigned char",
    "uint16": "unsigned short",
    "uint32": "unsigned int",
    "uint64": "unsigned long long",
    "bool": "bool",
}
_DTYPES = {c_type: dtype for dtype, c_type in C_TYPES.items()} | {
    "half": "float16",
    "nv_bfloat16": "bfloat16",
    "unsigned": "uint32",
    "long": f"int{8 * struct.calcsize('l')}",  # NVRTC follows the host, so 32 bits on Windows
    "unsigned long": f"uint{8 * struct.calcsize('L')}",
    "size_t": "uint64",
}
_DTYPES |= {f"{dtype}_t": dtype for dtype in C_TYPES if "int" in dtype}
_INCLUDE = re.compile(r'\s*#\s*include\s+"([^"]+)"')
_COMMENT = re.compile(r"//[^\n]*|/\*.*?\*/", re.DOTALL)
_ALIAS = re.compile(r"\busing\s+(\w+)\s*=\s*([\w ]+);|\btypedef\s+([\w ]+?)\s+(\w+)\s*;")
_LIST = re.compile(r"List\s*<(.+),\s*(\w+)\s*>")


@cache
def paths() -> dict[str, Path]:
    """Our CUDA files by bare name, which is how includes, variants and tuning files know them."""
    found: dict[str, Path] = {}
    for path in sorted(CUDA_SRC.glob("*/*.cu*")):
        if path.parent.name != "include" and found.setdefault(path.name, path) != path:
            raise RuntimeError(f"{path} and {found[path.name]} have the same name; rename one")
    return found


@cache
def read(name: str) -> str:
    return paths()[name].read_text(encoding="utf-8")


def assemble(name: str, macros: Mapping[str, object], sources: Mapping[str, str]) -> str:
    """Inline our headers, which CuPy's cache key would miss. `sources` replace files by name."""
    lines = []
    for macro, value in macros.items():
        text = str(int(value) if isinstance(value, bool) else value)
        if not macro.isidentifier() or re.search(r"[\r\n]|\\$", text):
            raise ValueError(f"macro {macro!r} = {text!r}: expected a C identifier and a one-line value")
        lines.append(f"#define {macro} {text}")
    # These headers double the compile time, so only kernels that use their types get them.
    lines += [f"#define USES_{d.upper()} 1" for d in ("float16", "bfloat16") if C_TYPES[d] in macros.values()]
    included = set()

    def inline(file: str) -> None:
        included.add(file)
        quoted = re.sub(r'["\\\r\n]', "_", file)
        lines.append(f'#line 1 "{quoted}"')
        for number, line in enumerate((sources[file] if file in sources else read(file)).split("\n"), 1):
            header = _INCLUDE.match(line)
            if header and (header[1] in sources or header[1] in paths()):
                if header[1] not in included:
                    inline(header[1])
                lines.append(f'#line {number + 1} "{quoted}"')
            else:
                lines.append(line)

    # Not included by the kernels themselves, whose text is what users' saved tunings are tied to.
    if macros.get("REAL_T") == "double":
        inline("double_atomics.cuh")
    inline(name)
    return "\n".join(lines) + "\n"


class Parameter(NamedTuple):
    name: str
    dtype: str | None  # None for void*
    pointer: bool
    const: bool
    length: int | None  # of a List<T, N> or a vector such as float3, which is passed by value
    alignment: int = 1  # in bytes, of the value or of what is pointed to, where an element's is too little
    other_dtype: str | None = None  # that a pointer takes too
    rank: int | None = None  # of a PackedTensorAccessor: a pointer, then as many sizes and strides
    index_dtype: str = "int64"  # of those sizes and strides


def signature(text: str, entry: str, macros: Mapping[str, object]) -> tuple[Parameter, ...]:
    """For our own kernels, which are declared plainly. The lab asks the compiler about a user's."""
    code = _COMMENT.sub(" ", text)
    found = re.search(rf'extern\s+"C"[^;]*?__global__[^;{{]*?\b{re.escape(entry)}\s*\(([^)]*)\)', code)
    if not found:
        raise ValueError(f'the source has no extern "C" __global__ function named {entry}')
    names = {m[1] or m[4]: m[2] or m[3] for m in _ALIAS.finditer(code)}
    names |= dict(re.findall(r"^[ \t]*#[ \t]*define[ \t]+(\w+)[ \t]+([\w ]+?)[ \t]*$", code, re.MULTILINE))
    names |= {macro: str(value) for macro, value in macros.items()}

    def expand(word: str) -> str:
        for _ in names:
            if word not in names:
                break
            word = names[word]
        return word

    def parse(declaration: str) -> Parameter:
        as_pointer = re.sub(r"(\w+)\s*\[\w*\]$", r"* \1", declaration.strip())
        kind, name, *_ = *re.split(r"(?=\b\w+$)", as_pointer), "unnamed"
        as_list = _LIST.search(kind)
        kind = as_list[1] if as_list else kind
        words = re.findall(r"\w+", kind.partition("*")[0])
        c_type = expand(" ".join(word for word in words if word not in ("const", "volatile", "std")))
        dtype = _DTYPES.get(c_type)
        if kind.count("*") > 1 or (dtype is None and c_type != "void"):
            raise TypeError(
                f"{entry}: cannot pass `{declaration.strip()}`; expected a number or a pointer to numbers"
            )
        length = int(expand(as_list[2])) if as_list else None
        return Parameter(name, dtype, "*" in kind, "const" in words, length)

    declarations = re.split(r",(?![^<]*>)", found[1])
    return tuple(parse(d) for d in declarations if d.strip() not in ("", "void"))
