"""Reads photographs. coffee.jpg is by Rachel Michetti, courtesy of Pikolo Espresso Bar, under CC0."""

from __future__ import annotations

import os
import warnings
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageOps

CREDIT = "coffee cup by Rachel Michetti, public domain (CC0)"
_MOST_PIXELS = 2**29  # Pillow's own limit is below what phones take
_NO_DATA_TAG = 42113  # where a GeoTIFF names the value of its gaps


def _scaled_to_range(image: Image.Image) -> Image.Image:
    """Deep greyscale, which Pillow's conversion would clip. Gaps are black."""
    grey = np.asarray(image, np.float32)
    known = (abs(grey) < 1e38) & (grey != float(image.getexif().get(_NO_DATA_TAG, "nan")))
    low, high = grey.min(where=known, initial=1e38), grey.max(where=known, initial=-1e38)
    shares = (np.where(known, grey, low) - low) / (high - low) if high > low else known & (grey != 0)
    return Image.fromarray((shares * 255.0).round().astype(np.uint8))


def load(path: str | os.PathLike[str] | None = None, longest_side: int | None = None) -> Any:
    """float32 [3, H, W] from 0 to 1: upright, with transparency over white. ValueError if unreadable."""
    path = Path(__file__).with_name("coffee.jpg") if path is None else path
    usual_limit, Image.MAX_IMAGE_PIXELS = Image.MAX_IMAGE_PIXELS, _MOST_PIXELS
    try:
        # Not by name: Pillow would map a raw TIFF into memory, and scramble one that is stored turned.
        with warnings.catch_warnings(), open(path, "rb") as file:
            warnings.simplefilter("error", Image.DecompressionBombWarning)
            with Image.open(file) as stored:
                if longest_side:  # a JPEG can be decoded at a fraction of its size
                    stored.draft(None, (2 * longest_side, 2 * longest_side))
                ImageOps.exif_transpose(stored, in_place=True)
                image = _scaled_to_range(stored) if stored.mode.startswith(("I", "F")) else stored
                image = image.convert("RGBA" if image.has_transparency_data else "RGB")
    except (Image.DecompressionBombError, Image.DecompressionBombWarning):
        raise ValueError(f"cannot read {path}: the limit is {_MOST_PIXELS:,} pixels") from None
    except Image.UnidentifiedImageError:
        raise ValueError(f"cannot read {path}: not an image in a format that Pillow knows") from None
    except (OSError, ValueError, SyntaxError) as error:
        raise ValueError(f"cannot read {path}: {getattr(error, 'strerror', None) or error}") from None
    finally:
        Image.MAX_IMAGE_PIXELS = usual_limit
    if longest_side:
        image.thumbnail((longest_side, longest_side))
    image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return np.ascontiguousarray(np.asarray(image, np.float32)[..., :3].transpose(2, 0, 1)) / 255
