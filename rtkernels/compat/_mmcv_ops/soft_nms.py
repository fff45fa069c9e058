"""Soft-NMS and `nms_match`. mmcv brings their boxes to the CPU, where Numba compiles the two loops here."""

from __future__ import annotations

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rtkernels.compat._composing import widened

_NAIVE, _LINEAR = 0, 1
_SCORE = 4  # The column after left, top, right and bottom.


def _iou(rows: Any, first: int, second: int, offset: Any) -> Any:
    """In the rows' own precision. Two boxes with no area give NaN, which passes no threshold."""
    zero = offset - offset
    width = max(zero, min(rows[first, 2], rows[second, 2]) - max(rows[first, 0], rows[second, 0]) + offset)
    height = max(zero, min(rows[first, 3], rows[second, 3]) - max(rows[first, 1], rows[second, 1]) + offset)
    area1 = (rows[first, 2] - rows[first, 0] + offset) * (rows[first, 3] - rows[first, 1] + offset)
    area2 = (rows[second, 2] - rows[second, 0] + offset) * (rows[second, 3] - rows[second, 1] + offset)
    return width * height / (area1 + area2 - width * height)


def _lower_scores(
    rows: Any, indices: Any, method: int, threshold: Any, sigma: Any, least: Any, offset: Any
) -> int:
    """Brings the rows that stay to the front, with their indices, and returns their number.

    A row that goes is replaced by the last one. That decides the order of equal scores, which is mmcv's.
    """
    count, settled = len(rows), 0
    while settled < count:
        best = settled
        for other in range(settled + 1, count):
            if rows[other, _SCORE] > rows[best, _SCORE]:
                best = other
        if rows[best, _SCORE] < least:
            break
        for column in range(_SCORE + 1):
            rows[settled, column], rows[best, column] = rows[best, column], rows[settled, column]
        indices[settled], indices[best] = indices[best], indices[settled]
        other = settled + 1
        while other < count:
            iou = _iou(rows, settled, other, offset)
            if method == _NAIVE:
                if iou >= threshold:
                    rows[other, _SCORE] *= 0
            elif method == _LINEAR:
                if iou >= threshold:
                    rows[other, _SCORE] *= np.float32(1) - iou
            elif iou > 0:
                rows[other, _SCORE] *= np.exp(-(iou * iou) / sigma)
            if rows[other, _SCORE] < least:
                count -= 1
                for column in range(_SCORE + 1):
                    rows[other, column] = rows[count, column]
                indices[other] = indices[count]
            else:
                other += 1
        settled += 1
    return settled


def _find_owners(rows: Any, owners: Any, threshold: Any, offset: Any) -> None:
    """For rows from best to worst. Each starts as its own owner, and ends with the row that suppresses it."""
    for better in range(len(rows)):
        if owners[better] == better:
            for worse in range(better + 1, len(rows)):
                if owners[worse] == worse and _iou(rows, better, worse, offset) >= threshold:
                    owners[worse] = better


@functools.cache
def _compiled(loop: Callable[..., Any], dtype: np.dtype[Any]) -> Callable[..., Any]:
    import numba.extending

    from rtkernels.runtime.cpu.caching import cached, digest

    numba.extending.register_jitable(error_model="numpy", inline="always")(_iou)
    name = f"mmcv{loop.__name__}_{dtype}_{digest(Path(__file__).read_bytes())}"
    return cached(numba.njit(loop, error_model="numpy", nogil=True), name)


def _rows(boxes: Tensor, scores: Tensor) -> np.ndarray:
    """A copy, of a shape that the loops can trust."""
    if scores.dim() != 1 or boxes.shape != (len(scores), 4):
        shapes = f"{list(boxes.shape)} and {list(scores.shape)}"
        raise ValueError(f"boxes and scores have shapes {shapes}; expected [N, 4] and [N]")
    return torch.cat([widened(boxes), widened(scores)[:, None]], 1).detach().contiguous().numpy()


def softnms(
    boxes: Tensor,
    scores: Tensor,
    dets: Tensor,
    iou_threshold: float,
    sigma: float,
    min_score: float,
    method: int,
    offset: int,
) -> Tensor:
    rows = _rows(boxes, scores)
    indices = np.arange(len(rows), dtype=np.int64)
    settings = np.array([iou_threshold, sigma, min_score, offset], rows.dtype)
    count = _compiled(_lower_scores, rows.dtype)(rows, indices, int(method), *settings)
    dets[:count] = torch.from_numpy(rows[:count])
    return torch.from_numpy(indices[:count])


def nms_match(dets: Tensor, iou_threshold: float) -> list[list[int]]:
    """Each box that NMS keeps, followed by those that it suppresses, all from best to worst."""
    order = dets[:, _SCORE].argsort(descending=True, stable=True)
    rows, owners = _rows(dets[order, :_SCORE], dets[order, _SCORE]), np.arange(len(order), dtype=np.int64)
    _compiled(_find_owners, rows.dtype)(rows, owners, *np.array([iou_threshold, 0], rows.dtype))
    groups: dict[int, list[int]] = {}
    for owner, index in zip(owners.tolist(), order.tolist(), strict=True):
        groups.setdefault(owner, []).append(index)
    return list(groups.values())


FUNCTIONS = (softnms, nms_match)
