import dataclasses
import json
import sys

import torch

from rtkernels.cli import main
from rtkernels.tune import timing
from rtkernels.tune.timing import Contest, hold
from rtkernels.verify.records import records


def test_bench_writes_a_table_and_json(tmp_path, capsys):
    assert (
        main(
            [
                "bench",
                "rf-detr forward+backward",
                "--device",
                "cpu",
                "--seconds",
                "0",
                "--json",
                str(tmp_path / "out.json"),
            ]
        )
        == 0
    )
    (row,) = json.loads((tmp_path / "out.json").read_text())["rows"]
    timings = {entry["name"]: entry for entry in row["timings"]}
    assert timings["rtkernels"]["ratio"] == 1 and timings["grid_sample"]["error"] < 1e-4
    assert timings["grid_sample"]["peak_megabytes"] is not None and row["notes"]["memory floor ms"] > 0
    assert "grid_sample" in capsys.readouterr().out


def test_bench_names_an_unknown_row(capsys):
    assert main(["bench", "nonesuch"]) == 1 and "nonesuch" in capsys.readouterr().err


def test_a_wrong_or_failing_contender_is_not_timed():
    ones = torch.ones(3)
    runs = {
        "ours": lambda: ones,
        "wrong": lambda: ones * 1.01,
        "nan": lambda: ones * torch.nan,
        "broken": lambda: 1 / 0,
        "right": ones.clone,
    }
    assert [t.name for t in hold(Contest(runs), seconds=0) if t.milliseconds] == ["ours", "right"]


def test_the_rows_that_were_finished_survive_an_interruption(monkeypatch, tmp_path):
    def interrupt():
        raise KeyboardInterrupt

    rows = {"first": lambda: Contest({"ours": lambda: torch.ones(1)}), "second": interrupt}
    monkeypatch.setitem(records(), "iou", dataclasses.replace(records()["iou"], rows=lambda device: rows))
    assert (
        main(["bench", "boxes", "--device", "cpu", "--seconds", "0", "--json", str(tmp_path / "out")]) == 130
    )
    assert [row["row"] for row in json.loads((tmp_path / "out").read_text())["rows"]] == ["first"]


def test_on_windows_there_is_a_time_but_no_memory_figure(monkeypatch):
    contest = Contest({"ours": lambda: torch.ones(1)})
    with monkeypatch.context() as patch:
        patch.setattr(sys, "platform", "win32")
        patch.setattr(timing.ctypes, "CDLL", len)  # as there, a TypeError for None
        (found,) = hold(contest, seconds=0)
    assert found.milliseconds > 0 and found.peak_megabytes is None
