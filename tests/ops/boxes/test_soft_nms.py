"""The vector kernels of soft-NMS, bit for bit against one box at a time."""

import numba
import numpy as np
import pytest

from rtkernels.ops.boxes.cpu_soft_nms import nms_match, soft_nms

exp = numba.njit(lambda x: np.exp(x))  # The C library's. NumPy has its own.


def scene(seed, dtype):
    """Whole numbers, so that many scores and overlaps are equal; and in some scenes, numbers that are not."""
    random = np.random.default_rng(seed)
    count = random.integers(70)
    corners = random.integers(0, 12, (count, 2))
    sizes, scores = random.integers(0, 14, (count, 2)), random.integers(-1, 9, count) / 8
    rows = np.column_stack([corners, corners + sizes, scores]).astype(dtype)
    odd = random.random(rows.shape) < 0.03 * (seed % 3 == 0)
    rows[odd] = random.choice([np.nan, np.inf, -np.inf], odd.sum())
    return rows, random.integers(3, size=count)


def iou(a, b, offset):
    width, height = np.maximum(np.minimum(a[2:4], b[2:4]) - np.maximum(a[:2], b[:2]) + offset, 0)
    areas = [(x[2] - x[0] + offset) * (x[3] - x[1] + offset) for x in (a, b)]
    return width * height / (areas[0] + areas[1] - width * height)


def one_at_a_time(rows, waiting, method, threshold, sigma, least, offset):
    """Lowers the scores in place. The best box swaps with the first, and the last fills a hole."""
    kept, number = [], rows.dtype.type
    while waiting:
        best = max(range(len(waiting)), key=lambda place: rows[waiting[place], 4])
        if rows[waiting[best], 4] < least:
            break
        waiting[0], waiting[best] = waiting[best], waiting[0]
        kept.append(waiting.pop(0))
        place = 0
        while place < len(waiting):
            row = rows[waiting[place]]
            overlap = iou(rows[kept[-1]], row, offset)
            if method == "gaussian" and overlap > 0:
                row[4] *= number(exp(-(overlap * overlap) / sigma))
            elif method != "gaussian" and overlap >= threshold:
                row[4] *= number(1) - overlap if method == "linear" else number(0)
            if row[4] < least:
                waiting[place] = waiting[-1]
                waiting.pop()
            else:
                place += 1
    return kept


@pytest.mark.parametrize("method", ["naive", "linear", "gaussian"])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@np.errstate(all="ignore")
def test_soft_nms_has_the_bits_and_order_of_a_plain_loop(method, dtype):
    for seed in range(20):
        rows, labels = scene(seed, dtype)
        settings = np.array([0.25, (0.5, 0.004)[seed % 5 == 0], (0.02, -1)[seed % 4 == 0], seed % 2], dtype)
        for given in (None, labels):
            dets, indices = soft_nms(rows[:, :4].copy(), rows[:, 4].copy(), given, method, *settings.tolist())
            lowered, kept = rows.copy(), []
            for label in range(3):
                members = np.flatnonzero((0 * labels if given is None else labels) == label).tolist()
                kept += one_at_a_time(lowered, members, method, *settings)
            if given is not None:
                kept.sort(key=lambda at: (0, 0) if np.isnan(lowered[at, 4]) else (1, -lowered[at, 4]))
            assert indices.tolist() == kept
            np.testing.assert_array_equal(dets, lowered[kept])


def test_the_gaussian_has_the_c_librarys_last_bit():
    # Each class is a box inside another, whose overlap is its width. A few in 10,000 are hard to round.
    count = 50_000
    widths = np.random.default_rng(0).integers(1, 2**23, count).astype(np.float32) / 2**23
    boxes = np.tile(np.float32([0, 0, 1, 1]), (2 * count, 1))
    boxes[count:, 2] = widths
    scores, labels = np.repeat(np.float32([2, 1]), count), np.tile(np.arange(count), 2)
    dets, indices = soft_nms(boxes, scores, labels, "gaussian", 0, 0.125, 0, 0)
    expected = [exp(x) for x in -(widths * widths) * 8]
    assert dets[indices.argsort(), 4][count:].tolist() == expected


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@np.errstate(all="ignore")
def test_nms_match_equals_a_plain_loop(dtype):
    for seed in range(20):
        rows, threshold = scene(seed, dtype)[0], (0.25, 0)[seed % 4 == 0]
        left = sorted(range(len(rows)), key=lambda at: (0, 0) if np.isnan(rows[at, 4]) else (1, -rows[at, 4]))
        groups = []
        while left:
            groups.append([left[0], *[at for at in left[1:] if iou(rows[left[0]], rows[at], 0) >= threshold]])
            left = [at for at in left if at not in groups[-1]]
        members, sizes = nms_match(rows, threshold)
        assert members.tolist() == [at for group in groups for at in group]
        assert sizes == [*map(len, groups)]
