"""`rtkernels demo`: both operators on a photograph, forward and backward."""

from __future__ import annotations

import argparse
import io
import math
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from PIL import Image
from torch import Tensor
from torch.nn.functional import avg_pool2d, interpolate

import rtkernels
from rtkernels._photo import CREDIT, load
from rtkernels.cli import CommandError, _demo_picture
from rtkernels.ops.attention.record import grid_sample_attention, pixel_centres
from rtkernels.runtime.files import write_whole
from rtkernels.tune.timing import median_milliseconds, relative_error

_SIDE, _CROP, _LEVELS = 480, (112, 152), 3
_TOLERANCE = 1e-3
# Centre as a share of the width and height, size as a share of the shorter side, and degrees.
_BOXES = [
    (0.48, 0.29, 0.62, 0.46, 0),
    (0.63, 0.62, 0.50, 0.37, 65),
    (0.36, 0.68, 0.34, 0.25, -30),
    (0.85, 0.25, 0.30, 0.22, 40),
    (0.16, 0.45, 0.38, 0.28, -75),
    (0.50, 0.50, 0.95, 0.70, 160),
]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("image", nargs="?", type=Path, help=f"default: {CREDIT}")
    about = "the picture, in the format that its extension names; default: %(default)s"
    parser.add_argument("-o", "--output", type=Path, default=Path("rtkernels-demo.png"), help=about)


class _Scene:
    """Boxes on the photograph, and one attention query per pixel: a swirl that blurs outwards."""

    def __init__(self, photo: Tensor) -> None:
        height, width = self.size = photo.shape[2:]
        short = min(height, width)
        boxes = [
            (0, x * width, y * height, w * short, h * short, math.radians(a)) for x, y, w, h, a in _BOXES
        ]
        self.levels = [(math.ceil(height / 4**i), math.ceil(width / 4**i)) for i in range(_LEVELS)]
        offsets = torch.view_as_complex((pixel_centres([self.size]) - 0.5) * torch.tensor([width, height]))
        radius = offsets.abs() / (max(height, width) / 2)
        swirled = torch.view_as_real(offsets * torch.exp(2.5j * torch.exp(-6 * radius**2)))
        ring = torch.tensor([(-0.3, -0.3), (0.3, -0.3), (-0.3, 0.3), (0.3, 0.3)])
        spreads = torch.stack([ring * 4**level for level in range(_LEVELS)])
        locations = (swirled[:, None, None] + spreads) / torch.tensor([width, height]) + 0.5
        logits = -4 * (torch.arange(_LEVELS) - 1.6 * radius[:, None] ** 2) ** 2
        weights = logits.softmax(1)[..., None].repeat(1, 1, len(ring)) / len(ring)
        self.rois = torch.tensor(boxes).to(photo.device)
        self.locations, self.weights = (x[None, :, None].to(photo.device) for x in (locations, weights))

    def pyramid(self, photo: Tensor) -> Tensor:
        levels = [avg_pool2d(photo, 4**i, ceil_mode=True) for i in range(_LEVELS)]
        return torch.cat([level.flatten(2) for level in levels], 2).mT[:, :, None].contiguous()

    def attend(self, value: Tensor, function: Callable[..., Tensor] = rtkernels.ms_deform_attn) -> Tensor:
        return function(value, self.levels, self.locations.to(value), self.weights.to(value))

    def crop(self, image: Tensor) -> Tensor:
        return rtkernels.roi_align_rotated(image, self.rois.to(image), _CROP)

    def run(self, photo: Tensor) -> dict[str, Tensor]:
        photo = photo.detach().requires_grad_()
        swirl = self.attend(self.pyramid(photo)).mT.unflatten(2, self.size)
        self.crop(swirl).square().sum().backward()
        assert photo.grad is not None
        return {"crops": self.crop(photo).detach(), "attention": swirl.detach(), "gradient": photo.grad}


def _by_reference(function: Callable[[Tensor], Any], photo: Tensor) -> Any:
    with rtkernels.backend("reference"):
        return function(photo)


def _race(name: str, ours: Callable[..., Any], rival: str, theirs: Callable[..., Any], x: Tensor) -> None:
    runs = {"ours": lambda: ours(x), "theirs": lambda: theirs(x)}
    fast, slow = median_milliseconds(runs, x.device.type, 0.5).values()
    print(f"{name}: {fast:.2f} ms, {rival} {slow:.2f} ms, speed-up {slow / fast:.1f}x")


def _read(args: argparse.Namespace) -> Tensor:
    try:
        photo = torch.from_numpy(load(args.image, _SIDE))[None]
    except ValueError as error:
        raise CommandError(error) from None
    if args.image and args.output.exists() and args.output.samefile(args.image):
        raise CommandError(f"the picture would replace {args.image}; choose another --output")
    size = [max(16, round(side * _SIDE / max(photo.shape[2:]))) for side in photo.shape[2:]]
    return interpolate(photo, size, mode="bilinear")


def _encoded(picture: Image.Image, path: Path) -> bytes:
    try:
        picture.save(file := io.BytesIO(), Image.registered_extensions()[path.suffix.lower() or ".png"])
    except (KeyError, OSError, ValueError):
        raise CommandError(f"cannot write a picture as {path.suffix}; use .png or .jpg, say") from None
    return file.getvalue()


def _device() -> str:
    if not torch.cuda.is_available():
        return "cpu"
    try:
        rtkernels.roi_align_rotated(
            torch.ones(1, 3, 2, 2, device="cuda"), torch.zeros(1, 6, device="cuda"), 1
        )
    except RuntimeError as error:
        print(f"Leaving the GPU out: {error}")
        return "cpu"
    return "cuda"


def run(args: argparse.Namespace) -> int:
    _encoded(Image.new("RGB", (16, 16)), args.output)  # refuses a format before the work, not after
    photo = _read(args)
    photo = photo.to(device := _device())
    print(f"Photograph: {args.image or CREDIT}, at {photo.shape[3]}x{photo.shape[2]} on {device}.")
    print("The first run compiles the kernels, which takes a few seconds.", flush=True)
    scene = _Scene(photo)
    found, expected = scene.run(photo), _by_reference(scene.run, photo.double())
    errors = {name: relative_error(found[name], expected[name]) for name in found}
    differences = ", ".join(f"{name} {error:.0e}" for name, error in errors.items())
    print(f"Difference from the float64 reference: {differences}")

    _race("Rotated RoIAlign", scene.crop, "plain PyTorch", partial(_by_reference, scene.crop), photo)
    by_grid_sample = partial(scene.attend, function=grid_sample_attention)
    _race("Deformable attention", scene.attend, "grid_sample", by_grid_sample, scene.pyramid(photo))

    picture = _demo_picture.draw(
        photo[0], scene.rois, found["crops"], found["attention"][0], found["gradient"][0]
    )
    try:
        write_whole(args.output, _encoded(picture, args.output))
    except OSError as error:
        raise CommandError(f"cannot write {args.output}: {error.strerror}") from None
    print(f"Wrote {args.output}. `rtkernels bench` times real detectors' workloads.")
    if max(errors.values()) > _TOLERANCE:
        raise CommandError("the results differ from the reference; run `rtkernels check`")
    return 0
