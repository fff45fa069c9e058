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
from rtkernels.lab._display import figure
from rtkernels.lab._inputs import as_tensor, make_call
from rtkernels.runtime import emulator
from rtkernels.testing.calls import Call
from rtkernels.testing.photo import load
from rtkernels.testing.plain_forms import unfuse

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
    pixels = pixels[:, : 3 if pixels.shape[1] >= 3 else 1].float() / (
        255 if pixels.dtype == torch.uint8 else 1
    )
    pixels = pixels.nan_to_num(0, 0, 0)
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


def show_points(
    image: Any, inputs: Call | tuple[Any, ...], query: int | Sequence[int] = 0, batch: int = 0
) -> Any:
    """A Matplotlib figure of where a query samples, level by level. A dot's area is its weight.

    Dots are coloured by head, or with several queries by query.

    Args:
        image: what the levels were computed from; each panel shows it at that level's size.
        inputs: a captured attention call, or a tuple of `ms_deform_attn`'s four arguments.
    """
    call = make_call("ms_deform_attn", inputs) if isinstance(inputs, tuple) else inputs
    if not isinstance(call, Call) or not call.function.startswith("ms_deform_attn"):
        raise TypeError(
            "inputs must be one captured attention call, or a tuple of ms_deform_attn's arguments"
        )
    queries = np.atleast_1d(np.asarray(query)).tolist()
    shapes, locations, weights = _samples(call, batch, queries)
    images = _as_images(image)
    shown = images[[batch if len(images) > 1 else 0]]
    sizes = [np.nan_to_num(abs(level)) for level in weights]
    largest, total = (
        max(level.max(initial=0) for level in sizes) or 1,
        sum(level.sum() for level in sizes) or 1,
    )
    columns = len(shapes) if len(shapes) <= 3 else 2 if len(shapes) == 4 else 3
    rows, width = math.ceil(len(shapes) / columns), min(5, 11 / columns)
    picture = figure(width * columns, (width * shown.shape[2] / shown.shape[3] + 0.35) * rows + 0.4)
    groups = (
        [f"query {q}" for q in queries]
        if len(queries) > 1
        else [f"head {h}" for h in range(sizes[0].shape[1])]
    )
    for level, (height, width) in enumerate(shapes.tolist()):
        axes = picture.add_subplot(rows, columns, level + 1)
        coarse = torch.nn.functional.interpolate(shown, (max(height, 1), max(width, 1)), mode="area")[0]
        _draw(axes, 0.35 + 0.65 * coarse, extent=(0, 1, 1, 0), interpolation="nearest")
        points, areas = (x if len(queries) > 1 else x[0] for x in (locations[level], sizes[level]))
        for index, group in enumerate(groups):
            x, y = points[index].reshape(-1, 2).T
            dots = 2 + 100 / math.sqrt(len(queries)) * areas[index].ravel() / largest
            axes.scatter(x, y, dots, f"C{index % 10}", edgecolors="black", linewidths=0.5, label=group)
        axes.set(xlim=(0, 1), ylim=(1, 0), aspect=shown.shape[2] / shown.shape[3])
        share = sizes[level].sum() / total
        axes.set_title(f"level {level}: {height}×{width}, {share:.0%} of the weight", fontsize="medium")
    legend = picture.legend(
        *axes.get_legend_handles_labels(), loc="outside lower center", ncols=8, frameon=False
    )
    for handle in legend.legend_handles:
        handle.set_sizes([50])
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
    for place, row in enumerate(chosen):
        box, colour = [*(rois[row, 1:5] * spatial_scale).tolist(), rois[row, 5].item()], f"C{place % 10}"
        box[:4] = (
            [box[0] - 0.5, box[1] - 0.5, *box[2:4]] if aligned else [*box[:2], *(max(n, 1) for n in box[2:4])]
        )
        counts = [
            bins * (sampling_ratio if sampling_ratio > 0 else max(math.ceil(side / bins), 0))
            for side, bins in ((box[2], bins_across), (box[3], bins_down))
        ]
        if 0 < math.prod(counts) <= _MOST_DOTS:
            u, v = np.meshgrid(*((np.arange(count) + 0.5) / count - 0.5 for count in counts))
            area = min(9, 1200 / u.size + 1)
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
