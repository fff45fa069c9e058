"""Numba's disk cache, made to notice edits to any of our files, and to mend and tidy itself."""

from __future__ import annotations

import hashlib
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from numba.core.caching import FunctionCache

from rtkernels.runtime import seals


def digest(*parts: bytes) -> str:
    return hashlib.sha256(b"\0".join(parts)).hexdigest()[:16]


# Numba watches only a function's own file, while a kernel is traced through many.
_sources = filter(Path.is_file, sorted(Path(__file__).parents[2].rglob("*.py")))
PACKAGE_DIGEST = digest(*map(Path.read_bytes, _sources))


def compile_cached(function: Any, name: str, decorator: Callable[..., Any]) -> Any:
    """`decorator(cache=...)(function)`, with cache files of its own: processes race on a shared index."""
    function.__qualname__ = name = f"{name}_{PACKAGE_DIGEST}"
    try:
        folder = Path(FunctionCache(function).cache_path)  # holds only this installation's kernels
        for file in folder.glob("*.nb[ic]"):
            if PACKAGE_DIGEST not in file.name or (name in file.name and not seals.is_intact(file)):
                file.unlink(missing_ok=True)
        compiled = decorator(cache=True)(function)
    except Exception:  # An unwritable or full cache. A real error comes again below.
        return decorator(cache=False)(function)
    with suppress(OSError):
        for file in folder.glob(f"*{name}*.nb[ic]"):
            if not seals.is_intact(file):
                seals.seal(file)
    return compiled
