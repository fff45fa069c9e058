"""Adds files to a wheel, and to its RECORD, from which `pip uninstall` learns of them."""

from __future__ import annotations

import base64
import csv
import hashlib
import io
import zipfile
from collections.abc import Mapping, Set
from pathlib import Path


def _row(name: str, content: bytes) -> list[str]:
    digest = base64.urlsafe_b64encode(hashlib.sha256(content).digest()).rstrip(b"=").decode()
    return [name, f"sha256={digest}", str(len(content))]


def amend(wheel: Path, added: Mapping[str, bytes], dropped: Set[str]) -> None:
    amended, rows = wheel.with_suffix(".amended"), io.StringIO()
    with zipfile.ZipFile(wheel) as old, zipfile.ZipFile(amended, "w", zipfile.ZIP_DEFLATED) as new:
        [record] = (x for x in old.namelist() if x.endswith(".dist-info/RECORD") and x.count("/") == 1)
        writer, left_out = csv.writer(rows, lineterminator="\n"), {record, *added, *dropped}
        for name, content in added.items():
            new.writestr(name, content)
            writer.writerow(_row(name, content))
        for entry in old.infolist():
            if entry.filename not in left_out:
                new.writestr(entry, content := old.read(entry))
                writer.writerow(_row(entry.filename, content))
        writer.writerow([record, "", ""])
        new.writestr(record, rows.getvalue())
    amended.replace(wheel)
