import json
import runpy
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import rtkernels
from rtkernels import _photo
from rtkernels._measure import timing, workloads
from rtkernels._measure.timing import Contest, hold
from rtkernels.cli import demo, main
from rtkernels.ops.tuning import LAUNCH


@pytest.fixture
def small_demo(monkeypatch, tmp_path):
    monkeypatch.setattr(demo, "_SIDE", 48)
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("size", [(1, 1), (300, 2), (40, 61)])
def test_demo_takes_any_shape(small_demo, capsys, size):
    Image.effect_noise(size, 60).save("in.png")
    assert main(["demo", "in.png"]) == 0
    assert capsys.readouterr().out.count("speed-up") == 2
    assert Image.open("rtkernels-demo.png").width > 900


@pytest.mark.parametrize("content", [None, b"", b"plain text", "truncated", "folder"])
def test_demo_explains_an_unreadable_file_in_one_line(small_demo, capsys, content):
    if content == "folder":
        Path("in.jpg").mkdir()
    elif content is not None:
        whole = Path(_photo.__file__).with_name("coffee.jpg").read_bytes()
        Path("in.jpg").write_bytes(whole[:5000] if content == "truncated" else content)
    assert main(["demo", "in.jpg"]) == 1
    output = capsys.readouterr()
    assert not output.out and output.err.count("\n") == 1 and "cannot read in.jpg" in output.err
    assert not Path("rtkernels-demo.png").exists()


def test_demo_never_replaces_its_input(small_demo, capsys):
    Image.new("RGB", (9, 9)).save("in.png")
    before = Path("in.png").read_bytes()
    assert main(["demo", "in.png", "-o", "./in.png"]) == 1
    assert Path("in.png").read_bytes() == before and "would replace" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("mode", "colour", "expected"),
    [
        ("L", 51, [0.2] * 3),
        ("LA", (0, 51), [0.8] * 3),
        ("RGBA", (255, 0, 0, 0), [1] * 3),
        ("CMYK", (0, 255, 255, 0), [1, 0, 0]),
        ("1", 1, [1] * 3),
    ],
)
def test_photo_modes(tmp_path, mode, colour, expected):
    Image.new(mode, (3, 2), colour).save(tmp_path / "in.tiff")
    np.testing.assert_allclose(
        _photo.load(tmp_path / "in.tiff"), np.broadcast_to(np.reshape(expected, (3, 1, 1)), (3, 2, 3))
    )


def test_photo_is_turned_upright_and_deep_grey_is_not_clipped(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6  # the camera was turned a quarter clockwise
    Image.fromarray(np.array([[0, 13107, 65535]], np.uint16)).save(tmp_path / "in.png", exif=exif)
    np.testing.assert_allclose(_photo.load(tmp_path / "in.png")[0], [[0], [0.2], [1]])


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


def test_the_gpu_sweep_runs_in_the_emulator(monkeypatch):
    script = runpy.run_path(str(Path(__file__).parents[2] / "scripts" / "gpu_sweep.py"))
    space = script["SPACE"]
    assert set(space) == {name for name in LAUNCH if name.startswith(("attention", "roi"))}
    for name in set(space) - {"attention_forward_lanes"}:
        del space[name]
    monkeypatch.setitem(
        workloads.WORKLOADS, "encoder", lambda: workloads.attention(((3, 3), (2, 2)), 1, None, heads=1)
    )
    monkeypatch.setattr(timing, "_TURN_SECONDS", 1e-9)
    with rtkernels.backend("emulator"):
        ((name, ratios),) = script["sweep"]("cpu", 0)
    assert (
        name == "attention_forward_lanes"
        and set(ratios) == {4, 32}
        and np.isfinite(list(ratios.values())).all()
    )
