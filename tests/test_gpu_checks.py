"""scripts/gpu_checks.sh, over a Python that only says how it was called."""

import pytest
from commands import ROOT, execute

PYTHON = """#!/bin/sh
[ "$1" = -c ] && exit
echo "$@"
echo "tuning: $RTKERNELS_TUNING"
[ "$4" = slow ] && exec sleep 60
exit 0
"""


@pytest.fixture
def report(tmp_path, monkeypatch):
    (tmp_path / "python").write_text(PYTHON)
    (tmp_path / "python").chmod(0o755)
    monkeypatch.setenv("PYTHON", str(tmp_path / "python"))
    monkeypatch.setenv("OUT", str(tmp_path / "report"))
    return tmp_path / "report"


def test_a_part_that_runs_out_of_time_keeps_its_log_and_the_next_runs(report, monkeypatch):
    monkeypatch.setenv("PART_SECONDS", "2")
    execute("scripts/gpu_checks.sh", "bench-slow", "tests", status=1)
    assert (report / "summary.log").read_text() == "== bench-slow: exit 124, out of time\n== tests: exit 0\n"
    assert f"--json {report}/bench-slow.json" in (report / "bench-slow.log").read_text()
    files = [word for word in (report / "tests.log").read_text().split() if word.endswith(".py")]
    assert files and all((ROOT / file).is_file() for file in files)


def test_tuning_goes_to_the_report(report):
    execute("scripts/gpu_checks.sh", "tune")
    command, file = (report / "tune.log").read_text().splitlines()
    assert command.startswith("-m rtkernels tune") and file == f"tuning: {report}/tuning.json"


def test_an_unknown_part_is_refused_before_any_runs(report):
    assert "'nonesuch'" in execute("scripts/gpu_checks.sh", "tune", "nonesuch", status=2).stderr
    assert not report.exists()
