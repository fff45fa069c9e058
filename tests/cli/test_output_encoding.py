"""A command can name any path, whatever the encoding of its output."""

import io
import sys

from rtkernels.cli import main


def test_a_path_outside_the_code_page(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(io.BytesIO(), "cp1252", write_through=True))
    monkeypatch.setenv("RTKERNELS_TUNING", str(tmp_path / "é模型.json"))
    assert main(["tune", "--reset"]) == 0
    assert sys.stdout.buffer.getvalue().strip().endswith(b"\xe9\\u6a21\\u578b.json")
