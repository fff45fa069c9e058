"""Where compiled code is kept between processes: one folder for each kind, one file for each entry.

An entry's name must say everything that its content depends on. Then any number of versions, installations
and machines can share a folder, and none replaces another's entries. Every entry is disposable.
"""

from __future__ import annotations

import os
from contextlib import suppress
from functools import cache
from hashlib import sha256
from pathlib import Path

from rtkernels.runtime import files

MOST_BYTES = 256 * 2**20  # of each kind
_SEAL_BYTES = sha256().digest_size


def folder(kind: str) -> Path:
    """It may not exist yet, and may be read-only, as in a container whose cache was filled at build time."""
    chosen = os.environ.get("NUMBA_CACHE_DIR") or os.environ.get("XDG_CACHE_HOME")
    return Path(chosen or os.path.expanduser("~/.cache"), "rtkernels", kind)


def load(kind: str, name: str) -> bytes | None:
    """None if the entry is missing or damaged: loading damaged machine code can kill the process."""
    path = folder(kind) / name
    try:
        sealed = path.read_bytes()
    except OSError:
        return None
    content, seal = sealed[:-_SEAL_BYTES], sealed[-_SEAL_BYTES:]
    if sha256(content).digest() != seal:
        return None
    with suppress(OSError):
        os.utime(path)  # so that it is pruned last
    return content


def store(kind: str, name: str, content: bytes) -> None:
    """Does nothing where the folder is full or cannot be written."""
    with suppress(OSError):
        (place := folder(kind)).mkdir(parents=True, exist_ok=True)
        _prune(place)
        files.write_whole(place / name, content + sha256(content).digest())


@cache
def _prune(place: Path) -> None:
    """Keeps the entries that were used last. Age alone evicts none, or an old image would lose them all."""
    entries = []
    for entry in os.scandir(place):
        with suppress(OSError):  # another process may be pruning too
            entries.append((entry.stat().st_mtime, entry.stat().st_size, entry.path))
    total = 0
    for _, size, path in sorted(entries, reverse=True):
        total += size
        if total > MOST_BYTES:
            with suppress(OSError):
                os.unlink(path)
