"""Writing a user's file: whole or not at all, through its symbolic links, and with its permissions kept."""

from __future__ import annotations

import contextlib
import os
import shutil
import sys
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import BinaryIO, TypeVar

_Result = TypeVar("_Result")

_ON_WINDOWS = sys.platform == "win32"
_PATIENCE_SECONDS, _PAUSE_SECONDS = 5.0, 0.01


def _patiently(action: Callable[[], _Result]) -> _Result:
    """Windows refuses to replace a file that anyone has open, and to open one that is being replaced."""
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while _ON_WINDOWS and time.monotonic() < deadline:
        with contextlib.suppress(PermissionError):
            return action()
        time.sleep(_PAUSE_SECONDS)
    return action()


def read_whole(path: Path) -> bytes:
    """For a file that another process may be replacing."""
    return _patiently(path.read_bytes)


@contextlib.contextmanager
def draft_in(folder: Path) -> Iterator[BinaryIO]:
    """A new file, one rename away from `folder`. Removed unless published."""
    scratch = folder / f".rtkernels-{os.urandom(6).hex()}"
    # Private until it has its final mode. On Windows, a file would keep a private folder's access list.
    scratch.mkdir(0o777 if _ON_WINDOWS else 0o700)
    try:
        with open(scratch / "draft", "wb") as draft:
            yield draft
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


def publish(drafts: dict[Path, BinaryIO], like: Path) -> None:
    """Renames each draft, in order, once all are on disk. They get the owner and mode of `like`, if any."""
    for draft in drafts.values():
        draft.flush()
        os.fsync(draft.fileno())
        draft.close()
        if not _ON_WINDOWS and like.exists():
            status = like.stat()
            for owner in (-1, status.st_uid):  # only root may give a file away
                with contextlib.suppress(OSError):
                    os.chown(draft.name, owner, status.st_gid)
            shutil.copymode(like, draft.name)
    for target, draft in drafts.items():
        _patiently(partial(os.replace, draft.name, target))


def write_whole(path: str | os.PathLike[str], content: bytes) -> None:
    if os.path.exists(path) and not os.path.isfile(path):  # a device or pipe, or a folder's own error
        Path(path).write_bytes(content)
        return
    target = Path(os.path.realpath(path))
    with draft_in(target.parent) as draft:
        draft.write(content)
        publish({target: draft}, like=target)
