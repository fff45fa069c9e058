from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from rtkernels import _photo as photo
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
        whole = Path(photo.__file__).with_name("coffee.jpg").read_bytes()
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
        photo.load(tmp_path / "in.tiff"), np.broadcast_to(np.reshape(expected, (3, 1, 1)), (3, 2, 3))
    )


@pytest.mark.parametrize("name", ["in.png", "in.tiff"])
def test_photo_is_turned_upright_and_deep_grey_is_not_clipped(tmp_path, name):
    exif = Image.Exif()
    exif[0x0112] = 6  # the camera was turned a quarter clockwise
    Image.fromarray(np.array([[0, 13107, 65535]], np.uint16)).save(tmp_path / name, exif=exif)
    np.testing.assert_allclose(photo.load(tmp_path / name)[0], [[0], [0.2], [1]])


@pytest.mark.parametrize(("name", "kind"), [("x.jpg", "JPEG"), ("x.TIF", "TIFF"), ("x", "PNG")])
def test_demo_writes_the_format_that_the_name_says(small_demo, name, kind):
    assert main(["demo", "-o", name]) == 0
    assert Image.open(name).format == kind


@pytest.mark.parametrize("name", ["x.svg", "x.psd", "x.xbm"])
def test_demo_refuses_at_once_a_format_that_it_cannot_write(small_demo, capsys, name):
    assert main(["demo", "-o", name]) == 1
    output = capsys.readouterr()
    assert not output.out and Path(name).suffix in output.err and not Path(name).exists()


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        (np.float32([-11, -9, -1]), [0, 0.2, 1]),
        (np.int32([-10, -6, 10]), [0, 0.2, 1]),
        (np.float32([1000, 1002, 1010]), [0, 0.2, 1]),
        (np.float32([np.nan, np.inf, -3.4e38, -9999, -6, -5, -1]), [0, 0, 0, 0, 0, 0.2, 1]),
        (np.float32([-3, -3]), [1, 1]),
        (np.float32([0, np.nan]), [0, 0]),
        (np.float32([np.nan]), [0]),
    ],
)
@pytest.mark.filterwarnings("error")
def test_deep_grey_is_scaled_to_its_range(tmp_path, values, expected):
    Image.fromarray(values[None]).save(tmp_path / "in.tiff", tiffinfo={42113: "-9999"})  # GeoTIFF's gaps
    np.testing.assert_allclose(photo.load(tmp_path / "in.tiff")[0, 0], expected)


@pytest.mark.filterwarnings("error")
def test_a_200_megapixel_photograph_loads(tmp_path):
    image, limit = Image.new("L", (16320, 12240), 51), Image.MAX_IMAGE_PIXELS
    image.paste(255, (0, 0, 8160, 12240))
    image.save(tmp_path / "in.jpg")
    loaded = photo.load(tmp_path / "in.jpg", 48)
    assert loaded.shape == (3, 36, 48) and limit == Image.MAX_IMAGE_PIXELS
    np.testing.assert_allclose(loaded[0, 0, [0, -1]], [1, 0.2])


@pytest.mark.parametrize("side", [30_000, 60_000])
def test_a_picture_past_the_limit_is_refused_by_its_header(tmp_path, side):
    (tmp_path / "in.pgm").write_text(f"P5 {side} {side} 255 ")
    with pytest.raises(ValueError, match="the limit is 536,870,912 pixels"):
        photo.load(tmp_path / "in.pgm")
