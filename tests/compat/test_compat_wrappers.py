"""Runs wrapped/check_*.py against the real ultralytics and rfdetr, which the Makefile installs."""

import sys
from pathlib import Path

from commands import execute

HERE = Path(__file__).parent


def test_ultralytics_and_rfdetr():
    # The last one calls install(), which lasts as long as its process.
    files = [
        HERE / "wrapped" / f"check_{name}.py" for name in ("patch", "train", "export", "pickles", "install")
    ]
    command = sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", *files
    assert "skipped" not in execute(*command, path=[HERE, HERE.parent / "released"]).stdout
