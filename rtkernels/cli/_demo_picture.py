"""Draws the demo's picture, with Pillow alone."""

from __future__ import annotations

import math

from PIL import Image, ImageDraw, ImageFont
from torch import Tensor

_COLOURS = ("#00c2ff", "#7ddc1f", "#ffd400", "#ff5fd2", "#00e0a8", "#b49bff")
_MARGIN, _CAPTION, _LEAST_COLUMN = 12, 30, 320


def _image(channels: Tensor) -> Image.Image:
    return Image.fromarray((channels.clamp(0, 1) * 255).round().byte().permute(1, 2, 0).cpu().numpy())


def _with_boxes(image: Image.Image, rois: Tensor) -> Image.Image:
    """The edge that becomes a crop's top is drawn thicker."""
    pen = ImageDraw.Draw(image)
    for (_, x, y, width, height, angle), colour in zip(rois.tolist(), _COLOURS, strict=True):
        cos, sin = math.cos(angle), math.sin(angle)
        offsets = [(u * width / 2, v * height / 2) for u, v in ((-1, -1), (1, -1), (1, 1), (-1, 1), (-1, -1))]
        corners = [(x + u * cos + v * sin, y - u * sin + v * cos) for u, v in offsets]
        pen.line(corners, colour, 2)
        pen.line(corners[:2], colour, 5)
    return image


def draw(photo: Tensor, rois: Tensor, crops: Tensor, attention: Tensor, gradient: Tensor) -> Image.Image:
    strength = gradient.abs().mean(0, keepdim=True)
    brightness = (strength / strength.max().clamp(min=1e-12)).sqrt()
    panels = {
        "Rotated boxes": _with_boxes(_image(photo), rois),
        "Deformable attention over the pyramid": _image(attention),
        "Gradient through crops and attention": _image(brightness.expand(3, -1, -1)),
    }
    column, top = max(photo.shape[2], _LEAST_COLUMN) + _MARGIN, 2 * _CAPTION + photo.shape[1]
    page = Image.new("RGB", (3 * column + _MARGIN, top + crops.shape[2] + _MARGIN), "white")
    pen, font = ImageDraw.Draw(page), ImageFont.load_default(16)
    for position, (caption, panel) in enumerate(panels.items()):
        pen.text((_MARGIN + position * column, 7), caption, "black", font)
        page.paste(panel, (_MARGIN + position * column, _CAPTION))
    pen.text((_MARGIN, top - 23), "Their crops, by rotated RoIAlign", "black", font)
    for position, (crop, colour) in enumerate(zip(crops, _COLOURS, strict=True)):
        left = _MARGIN + position * column // 2
        page.paste(_image(crop), (left, top))
        pen.line([(left, top), (left + crop.shape[2] - 1, top)], colour, 5)
    return page
