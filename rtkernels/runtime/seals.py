"""A checksum at the end of each cache file, since loading damaged machine code can kill the process.

Both pickle and the dynamic loader ignore bytes past the end of what they read.
"""

from __future__ import annotations

from hashlib import sha256
from pathlib import Path


def is_intact(path: Path) -> bool:
    try:
        content = path.read_bytes()
    except OSError:
        return False
    return sha256(content[:-32]).digest() == content[-32:]


def seal(path: Path) -> None:
    with path.open("r+b") as file:
        file.write(sha256(file.read()).digest())
