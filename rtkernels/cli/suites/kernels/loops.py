"""The jobs of kernels.cu as plain Numba loops: one result at a time, `prange` outermost, no atomics."""

from __future__ import annotations

from typing import Any

import numpy as np
from numba import njit, prange

_compiled: Any = njit(parallel=True)


@_compiled
def ball_query(points: Any, centres: Any, found: Any, n: int, m: int, most: int, radius: float) -> None:
    limit = np.float32(radius) * np.float32(radius)
    for job in prange(len(points) * m):
        image, centre, count = job // m, job % m, 0
        x, y, z = centres[image, centre, 0], centres[image, centre, 1], centres[image, centre, 2]
        for k in range(n):
            dx, dy, dz = points[image, k, 0] - x, points[image, k, 1] - y, points[image, k, 2] - z
            if dx * dx + dy * dy + dz * dz < limit:
                found[image, centre, count] = k
                count += 1
                if count == most:
                    break


@_compiled
def splat(image: Any, flow: Any, out: Any, channels: int, height: int, width: int) -> None:
    one = np.float32(1)
    for c in prange(channels):
        for y in range(height):
            for x in range(width):
                to_x, to_y = np.float32(x) + flow[0, y, x], np.float32(y) + flow[1, y, x]
                left, top = int(np.floor(to_x)), int(np.floor(to_y))
                for row in range(top, top + 2):
                    for column in range(left, left + 2):
                        if 0 <= row < height and 0 <= column < width:
                            across, down = (
                                one - abs(to_x - np.float32(column)),
                                one - abs(to_y - np.float32(row)),
                            )
                            out[c, row, column] += image[c, y, x] * across * down


@_compiled
def correlation(a: Any, b: Any, out: Any, channels: int, height: int, width: int) -> None:
    for shift in prange(81):
        for y in range(height):
            for x in range(width):
                other_x, other_y = x + np.int64(shift) % 9 - 4, y + np.int64(shift) // 9 - 4
                total = np.float32(0)
                if 0 <= other_x < width and 0 <= other_y < height:
                    for c in range(channels):
                        total += a[c, y, x] * b[c, other_y, other_x]
                out[shift, y, x] = total


@_compiled
def tiled_distance(a: Any, b: Any, out: Any, n: int, depth: int) -> None:
    for row in prange(n):
        for column in range(n):
            total = np.float32(0)
            for k in range(depth):
                difference = a[row, k] - b[column, k]
                total += difference * difference
            out[row, column] = total


@_compiled
def softmax(x: Any, y: Any, columns: int) -> None:
    for row in prange(len(x)):
        top, total = np.float32(-1e30), np.float32(0)
        for k in range(columns):
            top = max(top, x[row, k])
        for k in range(columns):
            y[row, k] = np.exp(x[row, k] - top)
            total += y[row, k]
        for k in range(columns):
            y[row, k] /= total


@_compiled
def farthest_points(points: Any, nearest: Any, picked: Any, n: int, m: int) -> None:
    for cloud in prange(len(points)):
        last = 0
        for pick in range(1, m):
            x, y, z = points[cloud, last, 0], points[cloud, last, 1], points[cloud, last, 2]
            best = np.float32(-1)
            for k in range(n):
                dx, dy, dz = points[cloud, k, 0] - x, points[cloud, k, 1] - y, points[cloud, k, 2] - z
                distance = min(nearest[cloud, k], dx * dx + dy * dy + dz * dz)
                nearest[cloud, k] = distance
                if distance > best:
                    best, last = distance, k
            picked[cloud, pick] = last
