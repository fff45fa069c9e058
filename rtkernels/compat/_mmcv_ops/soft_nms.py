"""Soft-NMS and `nms_match`. mmcv brings their boxes to the CPU, where NumPy's small steps cost the least.

Taking one box at a time would be slow in Python. But scores only fall, so a box that no better one can lower
already has its final score, and many are settled in each round.
"""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from rtkernels.compat._mmcv_ops._shared import widened

_NAIVE, _LINEAR = 0, 1
_LEADERS = 128  # The best boxes, which a round compares with each other.


def _columns(boxes: Tensor, offset: int) -> np.ndarray:
    """[5, N]: left, top, right, bottom and area."""
    left, top, right, bottom = widened(boxes.detach()).numpy().T
    return np.stack(
        [left, top, right + offset, bottom + offset, (right - left + offset) * (bottom - top + offset)]
    )


def _overlaps(first: np.ndarray, second: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The pairs that overlap, by the first's index and then the second's, and their IoU."""
    touch = first[0, :, None] < second[2]
    touch &= first[2, :, None] > second[0]
    touch &= first[1, :, None] < second[3]
    touch &= first[3, :, None] > second[1]
    rows, columns = np.divmod(np.flatnonzero(touch), second.shape[1])
    a, b = first.take(rows, 1), second.take(columns, 1)
    width, height = np.maximum(np.minimum(a[2:4], b[2:4]) - np.maximum(a[:2], b[:2]), 0)
    shared = width * height
    return rows, columns, shared / np.maximum(a[4] + b[4] - shared, np.finfo(shared.dtype).tiny)


def _settle(
    boxes: np.ndarray, scores: np.ndarray, decay: Callable[[np.ndarray], np.ndarray], least: float
) -> np.ndarray:
    """Lower `scores` in place, and give the boxes that stay at `least` or above, best first."""
    waiting = np.flatnonzero(scores >= least)
    settled = [waiting[:0]]
    while len(waiting):
        waiting = waiting[np.argsort(-scores[waiting], kind="stable")]
        live = boxes.take(waiting, 1)
        leaders = live[:, :_LEADERS]
        better, worse, ious = _overlaps(leaders, leaders)
        waits = np.arange(len(waiting)) >= _LEADERS
        waits[worse[(better < worse) & (decay(ious) < 1)]] = True
        settled.append(waiting[~waits])
        waiting = waiting[waits]
        _, lowered, ious = _overlaps(live.compress(~waits, 1), live.compress(waits, 1))
        np.multiply.at(scores, waiting[lowered], decay(ious).astype(scores.dtype))
        waiting = waiting[scores[waiting] >= least]
    kept = np.sort(np.concatenate(settled))
    return kept[np.argsort(-scores[kept], kind="stable")]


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

    def decay(ious: np.ndarray) -> np.ndarray:
        if method in (_NAIVE, _LINEAR):
            return 1 - (ious >= iou_threshold) * (ious if method == _LINEAR else np.ones_like(ious))
        return np.exp(ious * ious / -sigma)

    # In float64, so that the order in which a score is lowered does not show in the result.
    lowered = scores.detach().double().numpy().copy()
    kept = _settle(_columns(boxes, offset), lowered, decay, min_score)
    if len(lowered) and not len(kept):
        kept = np.array([lowered.argmax()])  # mmcv keeps the best box whatever its score.
    indices = torch.from_numpy(kept)
    dets[: len(kept), :4] = boxes.detach()[indices]
    dets[: len(kept), 4] = torch.from_numpy(lowered[kept])
    return indices


def nms_match(dets: Tensor, iou_threshold: float) -> list[list[int]]:
    """Each box that NMS keeps, followed by those that it suppresses, all from best to worst."""
    order = dets[:, 4].argsort(descending=True, stable=True)
    if iou_threshold <= 0:
        return [order.tolist()]
    boxes = _columns(dets[order, :4], 0)
    owners = np.arange(len(order))
    waiting = owners.copy()
    while len(waiting):
        leaders, waiting = waiting[:_LEADERS], waiting[_LEADERS:]
        better, worse, ious = _overlaps(*[boxes.take(leaders, 1)] * 2)
        close = (better < worse) & (ious >= iou_threshold)
        for winner, loser in zip(
            leaders[better[close]].tolist(), leaders[worse[close]].tolist(), strict=True
        ):
            if owners[winner] == winner and owners[loser] == loser:
                owners[loser] = winner
        kept = leaders[owners[leaders] == leaders]
        better, worse, ious = _overlaps(boxes.take(kept, 1), boxes.take(waiting, 1))
        close = ious >= iou_threshold
        np.minimum.at(owners, waiting[worse[close]], kept[better[close]])
        waiting = waiting[owners[waiting] == waiting]
    groups: dict[int, list[int]] = {}
    for owner, index in zip(owners.tolist(), order.tolist(), strict=True):
        groups.setdefault(owner, []).append(index)
    return list(groups.values())


FUNCTIONS = (softnms, nms_match)
