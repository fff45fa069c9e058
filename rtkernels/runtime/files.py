"""Writing a user's file: whole or not at all, through its symbolic links, and with its permissions kept."""

from __future__ import annotations

import contextlib
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO


@contextlib.contextmanager
def draft_in(folder: Path) -> Iterator[BinaryIO]:
    """A new file that nobody else can read, one rename away from `folder`. Removed unless published."""
    scratch = tempfile.TemporaryDirectory(prefix=".rtkernels-", dir=folder)
    with scratch, open(Path(scratch.name, "draft"), "wb") as draft:
        yield draft


def publish(drafts: dict[Path, BinaryIO], like: Path) -> None:
    """Renames each draft, in order, once all are on disk. They get the owner and mode of `like`, if any."""
    for draft in drafts.values():
        draft.flush()
        os.fsync(draft.fileno())
        draft.close()
        if like.exists():
            status = like.stat()
            for owner in (-1, status.st_uid):  # only root may give a file away, and Windows has no chown
                with contextlib.suppress(OSError, AttributeError):
                    os.chown(draft.name, owner, status.st_gid)
            shutil.copymode(like, draft.name)
    for target, draft in drafts.items():
        os.replace(draft.name, target)


def write_whole(path: str | os.PathLike[str], content: bytes) -> None:
    if os.path.exists(path) and not os.path.isfile(path):  # a device or pipe, or a folder's own error
        Path(path).write_bytes(content)
        return
    target = Path(os.path.realpath(path))
    with draft_in(target.parent) as draft:
        draft.write(content)
        publish({target: draft}, like=target)
