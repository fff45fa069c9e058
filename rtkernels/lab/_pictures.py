"""Pictures of where the operators sample."""

from __future__ import annotations

import math
import os
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

import rtkernels
from rtkernels._photo import load
from rtkernels.lab._display import figure, require
from rtkernels.lab._inputs import as_tensor, borders_of, make_call
from rtkernels.ops.attention.plain_form import unfuse
from rtkernels.ops.checks import expect_choice
from rtkernels.runtime import emulator, route
from rtkernels.verify.calls import Call

_BORDERS = {  # where a location, from 0 to 1 inside the map, is read
    "zeros": lambda x: x,
    "clamp": lambda x: x.clip(0, 1),
    "wrap": lambda x: x % 1,
    "reflect": lambda x: 1 - abs(x % 2 - 1),
}
_MOST_NAMED_QUERIES = 10  # as many as there are distinct colours
_MOST_CROPS = 8
_MOST_DOTS = 2500  # of one box; more would only paint it over


def photo(path: str | os.PathLike[str] | None = None, longest_side: int | None = None) -> Tensor:
    """An image file as float32 [3, H, W], from 0 to 1. The default is a public-domain photograph."""
    return torch.from_numpy(load(path, longest_side))


def _on_cpu(array: Any) -> Tensor:
    return torch.as_tensor(as_tensor(array if hasattr(array, "__dlpack__") else np.asarray(array))).cpu()


def _as_images(image: Any) -> Tensor:
    """[B, C, H, W] from 0 to 1, with one channel or three. Other feature maps show their first three."""
    pixels = _on_cpu(image)
    if pixels.dim() not in (2, 3, 4) or 0 in pixels.shape:
        raise ValueError(f"image has shape {list(pixels.shape)}; expected [H, W], [C, H, W] or [B, C, H, W]")
    if pixels.dim() == 3 and pixels.shape[2] in (3, 4) and pixels.shape[0] > 4:
        pixels = pixels.permute(2, 0, 1)
    pixels = pixels[(None,) * (4 - pixels.dim())]
    channels, white = 3 if pixels.shape[1] >= 3 else 1, 255 if pixels.dtype == torch.uint8 else 1
    pixels = (pixels[:, :channels].float() / white).nan_to_num(0, 0, 0)
    low, high = pixels.min(), pixels.max()
    return pixels if low >= 0 and high <= 1 else (pixels - low) / (high - low).clamp(min=1e-30)


def _draw(axes: Any, image: Tensor, **options: Any) -> None:
    axes.imshow(image.expand(3, -1, -1).permute(1, 2, 0).clamp(0, 1).numpy(), **options)
    axes.set(xticks=[], yticks=[])


def _samples(call: Call, batch: int, queries: list[int]) -> tuple[Any, list[Any], list[Any]]:
    """The levels' sizes, and for each level its locations [Q, H, P, 2] and weights [Q, H, P]."""
    call = call.on("cpu")
    with rtkernels.backend("emulator"), emulator.dry_run():
        call.run()  # for the operator's own checks of the arguments
    images, count = call.args[2].shape[:2]
    if not -images <= batch < images or not all(-count <= query < count for query in queries) or not queries:
        raise IndexError(
            f"batch is {batch} and query {queries}; there are {images} images of {count} queries"
        )
    shapes = np.asarray(call.args[1])
    arrays = [x[batch, queries][None].double().numpy() for x in call.args[2:]]
    locations, weights = unfuse(shapes, *arrays)[:2] if len(arrays) == 3 else arrays
    ends = np.cumsum(call.kwargs.get("points_per_level") or [weights.shape[4]] * len(shapes))[:-1]
    weights = weights.reshape(len(queries), weights.shape[2], -1)
    return shapes, np.split(locations.reshape(*weights.shape, 2), ends, 2), np.split(weights, ends, 2)


def _where_read(locations: Any, borders: Sequence[str]) -> Any:
    finite = np.where(np.isfinite(locations), locations, np.nan)
    return np.stack([_BORDERS[border](finite[..., axis]) for axis, border in enumerate(borders)], -1)


def _scatter(axes: Any, points: Any, weights: Any, largest_area: float, **style: Any) -> Any:
    """Discs for weights from 0 to 1, and triangles for negative ones. A style may be one for each point."""
    points, weights = points.reshape(-1, 2), weights.ravel()
    drawn = ~np.isnan(points).any(1)
    areas = min(2, largest_area / 5) + largest_area * abs(weights[drawn])
    style = {name: x.ravel()[drawn] if isinstance(x, np.ndarray) else x for name, x in style.items()}
    dots = axes.scatter(*points[drawn].T, areas, edgecolors="black", **style)
    if (weights < 0).any():
        markers = map(require("matplotlib.markers").MarkerStyle, "ov")
        paths = [marker.get_path().transformed(marker.get_transform()) for marker in markers]
        dots.set_paths([paths[int(weight < 0)] for weight in weights[drawn]])
    return dots


def _add_legend(picture: Any, names: Sequence[str], negative: bool) -> None:
    keys = [(name, "o", f"C{index % 10}") for index, name in enumerate(names)]
    keys += [("negative weight", "v", "white")] * negative
    line = require("matplotlib.lines").Line2D
    handles = [
        line([], [], label=name, marker=marker, color=colour, linestyle="", markeredgecolor="black")
        for name, marker, colour in keys
    ]
    if handles:
        columns = math.ceil(len(handles) / math.ceil(len(handles) / (picture.get_figwidth() // 1.1)))
        picture.legend(
            handles=handles,
            loc="outside lower center",
            ncols=columns,
            frameon=False,
            columnspacing=0.6,
            handletextpad=0,
        )


def show_points(
    image: Any,
    inputs: Call | tuple[Any, ...],
    query: int | Sequence[int] = 0,
    batch: int = 0,
    *,
    border: str | tuple[str, str] | None = None,
) -> Any:
    """A Matplotlib figure of where a query samples, level by level.

    A dot's area is its weight, and a negative one is a triangle. Dots are coloured by head, or with several
    queries by query.

    Args:
        image: what the levels were computed from; each panel shows it at that level's size.
        inputs: a captured attention call, or a tuple of `ms_deform_attn`'s four arguments.
        border: as a `Sampler`'s; a point outside the map is drawn where it reads. The default is that of
            the sampler under which the call was captured, or else of the one in force.
    """
    call = make_call("ms_deform_attn", inputs) if isinstance(inputs, tuple) else inputs
    if not isinstance(call, Call) or not call.function.startswith("ms_deform_attn"):
        raise TypeError(
            "inputs must be one captured attention call, or a tuple of ms_deform_attn's arguments"
        )
    if call.kwargs.get("method") == "discrete":  # which no sampler changes
        border = border or "clamp"
    border = border or call.borders or borders_of(route.current.route) or "zeros"
    pair = border if isinstance(border, (list, tuple)) and len(border) == 2 else (border, border)
    borders = [expect_choice("border", side, _BORDERS) for side in pair]
    queries = np.atleast_1d(np.asarray(query)).tolist()
    shapes, locations, weights = _samples(call, batch, queries)
    images = _as_images(image)
    shown = images[[batch if len(images) > 1 else 0]]
    weights = [np.nan_to_num(level, posinf=0, neginf=0) for level in weights]
    largest = max(abs(level).max(initial=0) for level in weights) or 1
    total = sum(abs(level).sum() for level in weights) or 1
    columns = len(shapes) if len(shapes) <= 3 else 2 if len(shapes) == 4 else 3
    rows, width = math.ceil(len(shapes) / columns), min(5, 11 / columns)
    picture = figure(width * columns, (width * shown.shape[2] / shown.shape[3] + 0.35) * rows + 0.4)
    crowded, area = len(queries) > _MOST_NAMED_QUERIES, 100 / math.sqrt(len(queries))
    by_head, heads = len(queries) == 1, weights[0].shape[1]
    names = [f"head {h}" for h in range(heads)] if by_head else [f"query {q}" for q in queries]
    for level, (height, width) in enumerate(shapes.tolist()):
        axes = picture.add_subplot(rows, columns, level + 1)
        coarse = torch.nn.functional.interpolate(shown, (max(height, 1), max(width, 1)), mode="area")[0]
        # Small dots have no outline, so they need a grey picture to stand out from.
        backdrop = 0.7 + 0.3 * coarse.mean(0, keepdim=True) if crowded else 0.35 + 0.65 * coarse
        _draw(axes, backdrop, extent=(0, 1, 1, 0), interpolation="nearest")
        points, shares = _where_read(locations[level], borders), weights[level] / largest
        if crowded:
            by_query = np.broadcast_to(np.array(queries)[:, None, None], shares.shape)
            scale = {"cmap": "turbo", "vmin": min(queries), "vmax": max(queries)}
            dots = _scatter(
                axes, points, shares, 2 * area, c=by_query, linewidths=0.4 * (shares < 0), **scale
            )
        else:
            for index in range(len(names)):
                group = (0, index) if by_head else index
                _scatter(axes, points[group], shares[group], area, color=f"C{index % 10}", linewidths=0.5)
        axes.set(xlim=(0, 1), ylim=(1, 0), aspect=shown.shape[2] / shown.shape[3])
        share = abs(weights[level]).sum() / total
        axes.set_title(f"level {level}: {height}×{width}, {share:.0%} of the weight", fontsize="medium")
        if outside := shares.size - ((points >= 0) & (points <= 1)).all(-1).sum():
            axes.set_xlabel(f"{outside} of {shares.size} points lie outside")
    if crowded:
        picture.colorbar(dots, ax=picture.axes, label="query", shrink=0.8, aspect=30)
    _add_legend(picture, [] if crowded else names, any((level < 0).any() for level in weights))
    return picture


def _box_points(box: list[float], u: Any, v: Any, clockwise: bool) -> tuple[Any, Any]:
    """From shares of the box's sides, -0.5 to 0.5, to the picture's x and y."""
    x, y, width, height, angle = box
    cos, sin = math.cos(angle), math.sin(-angle if clockwise else angle)
    return x + u * width * cos + v * height * sin, y - u * width * sin + v * height * cos


def show_boxes(
    image: Any,
    rois: Any,
    output_size: int | Sequence[int],
    spatial_scale: float = 1.0,
    sampling_ratio: int = 0,
    aligned: bool = True,
    clockwise: bool = False,
    *,
    batch: int = 0,
) -> Any:
    """A Matplotlib figure of one image's boxes with their sample grids, and of the first eight crops.

    It takes `roi_align_rotated`'s arguments. A box's thick side is its crop's top.
    """
    images, rois = _as_images(image), _on_cpu(rois).float()
    if not 0 <= batch < len(images):
        raise IndexError(f"batch is {batch}; there are {len(images)} images")
    crops = rtkernels.roi_align_rotated(
        images, rois, output_size, spatial_scale, sampling_ratio, aligned, clockwise
    )
    chosen = [row for row, index in enumerate(rois[:, 0].tolist()) if int(index) == batch]
    shown, (bins_down, bins_across) = chosen[:_MOST_CROPS], crops.shape[2:]
    crop_height = min(2.0, 8 / max(len(shown), 1) * bins_down / bins_across) + 0.3
    heights = [min(5.5, 8 * images.shape[2] / images.shape[3]), *([crop_height] if shown else [])]
    picture = figure(8, sum(heights))
    grid = picture.add_gridspec(len(heights), max(len(shown), 1), height_ratios=heights)
    axes = picture.add_subplot(grid[0, :])
    _draw(axes, images[batch])
    axes.autoscale(False)
    notes = [f"crops of the first {len(shown)} of {len(chosen)} boxes"] * (len(shown) < len(chosen))
    notes += [f"not drawn: {len(rois) - len(chosen)} in other images"] * (len(chosen) < len(rois))
    axes.set_xlabel("; ".join(notes))
    for place, row in enumerate(chosen):
        box, colour = [*(rois[row, 1:5] * spatial_scale).tolist(), rois[row, 5].item()], f"C{place % 10}"
        if aligned:
            box[:2] = box[0] - 0.5, box[1] - 0.5
        else:
            box[2:4] = max(box[2], 1), max(box[3], 1)
        counts = [
            bins * (sampling_ratio if sampling_ratio > 0 else max(math.ceil(side / bins), 0))
            for side, bins in ((box[2], bins_across), (box[3], bins_down))
        ]
        if 0 < math.prod(counts) <= _MOST_DOTS:
            u, v = np.meshgrid(*((np.arange(count) + 0.5) / count - 0.5 for count in counts))
            points_per_pixel = 72 * heights[0] / images.shape[2]
            room = abs(box[2] * box[3]) / u.size * points_per_pixel**2
            area = min(9, 1200 / u.size + 1, room / 4)
            axes.scatter(*_box_points(box, u.ravel(), v.ravel(), clockwise), area, "white", linewidths=0)
        x, y = _box_points(box, np.array([-1, 1, 1, -1, -1]) / 2, np.array([-1, -1, 1, 1, -1]) / 2, clockwise)
        axes.plot(x, y, color=colour, linewidth=1.5)
        axes.plot(x[:2], y[:2], color=colour, linewidth=4)
        if row in shown:
            panel = picture.add_subplot(grid[1, place])
            _draw(panel, crops[row], interpolation="nearest")
            panel.set_title(f"box {row}", fontsize="medium")
            panel.spines[:].set(color=colour, linewidth=2)
            panel.spines["top"].set_linewidth(5)
    return picture
