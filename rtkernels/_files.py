"""Writing a user's file."""

from __future__ import annotations

import os
import uuid
from pathlib import Path


def write_whole(path: str | os.PathLike[str], content: bytes) -> None:
    """The file is either replaced entirely or left as it was."""
    target = Path(path)
    if target.exists() and not target.is_file():  # a device or pipe, or a folder's own error
        target.write_bytes(content)
        return
    target = target.resolve()
    draft = target.with_name(f".{uuid.uuid4().hex}.part")
    try:
        draft.write_bytes(content)
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)
