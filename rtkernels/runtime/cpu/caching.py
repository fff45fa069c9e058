"""Keeps what Numba compiles in `runtime.caches`, under a name that holds no path and no time.

Numba's own cache does not serve: it watches only a function's own file, while a kernel is traced through
many, and it starts afresh when that file moves.
"""

from __future__ import annotations

import hashlib
import pickle
import sys
from pathlib import Path
from typing import Any

import llvmlite
import numba
from numba.core import caching, compiler, serialize

from rtkernels.runtime import caches

_PACKAGE = Path(__file__).parents[2]
# A weight function's own arithmetic is in its kernels' names, as `Filter.cuda_profile`.
_TRACED = "runtime/cpu/*.py", "runtime/arrays.py", "ops/*/*.py", "lab/_filter_compiler.py"
# In an operator's folder. A file that is not named here counts, which at worst costs a needless compile.
_NEVER_TRACED = "__init__", "cuda", "derivatives", "onnx", "record", "reference"


def digest(*parts: bytes) -> str:
    return hashlib.sha256(b"\0".join(parts)).hexdigest()[:16]


def traced_files() -> list[Path]:
    """Those whose code or constants can end up in a kernel."""
    found = [path for pattern in _TRACED for path in sorted(_PACKAGE.glob(pattern)) if path.is_file()]
    return [path for path in found if not path.name.startswith(_NEVER_TRACED)]


_SOURCES = digest(*map(Path.read_bytes, traced_files()))


class _Entry(caching.NullCache):
    """The cache of one function with one signature."""

    def __init__(self, name: str) -> None:
        self.name = name

    def _file(self, codegen: Any) -> str:
        tools = numba.__version__, llvmlite.__version__, sys.implementation.cache_tag, sys.platform
        return f"{self.name}_{digest(repr((_SOURCES, tools, codegen.magic_tuple())).encode())}"

    def _report(self, event: str) -> None:
        if numba.config.DEBUG_CACHE:
            print(f"[cache] data {event}: {self.name}")

    def load_overload(self, signature: Any, context: Any) -> Any:
        content = caches.load("cpu", self._file(context.codegen()))
        if content is None:
            return None
        self._report("loaded")
        context.refresh()
        return compiler.CompileResult._rebuild(context, *pickle.loads(content))

    def save_overload(self, signature: Any, result: Any) -> None:
        self._report("compiled")
        caches.store("cpu", self._file(result.codegen), serialize.dumps(result._reduce()))


def cached(uncompiled: Any, name: str) -> Any:
    """Gives a Numba dispatcher or C callback its cache. `name` says what it is specialised on."""
    uncompiled._cache = _Entry(name)
    return uncompiled
