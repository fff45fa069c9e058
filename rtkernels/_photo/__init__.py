"""Reads photographs. coffee.jpg is by Rachel Michetti, courtesy of Pikolo Espresso Bar, under CC0."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageOps

CREDIT = "coffee cup by Rachel Michetti, public domain (CC0)"


def load(path: str | os.PathLike[str] | None = None, longest_side: int | None = None) -> Any:
    """float32 [3, H, W] from 0 to 1: upright, with transparency over white. ValueError if unreadable."""
    path = Path(__file__).with_name("coffee.jpg") if path is None else path
    try:
        with Image.open(path) as stored:
            image = ImageOps.exif_transpose(stored)
            if image.mode.startswith(("I", "F")):  # deep greyscale, which Pillow's conversion would clip
                grey = np.nan_to_num(np.asarray(image, np.float32), posinf=0).clip(0)
                image = Image.fromarray((grey * (255 / (grey.max() or 1))).round().astype(np.uint8))
            image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    except Image.UnidentifiedImageError:
        raise ValueError(f"cannot read {path}: not an image in a format that Pillow knows") from None
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise ValueError(f"cannot read {path}: {getattr(error, 'strerror', None) or error}") from None
    if longest_side:
        image.thumbnail((longest_side, longest_side))
    return np.ascontiguousarray(np.asarray(image, np.float32)[..., :3].transpose(2, 0, 1)) / 255
