from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from rtkernels import _photo
from rtkernels.cli import demo, main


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
