"""Two of the jobs of kernels.cu for NVIDIA Warp, thread for thread. Warp reads these annotations itself."""
# mypy: ignore-errors

from collections.abc import Callable
from typing import Any

import numpy as np
import warp as wp

wp.config.log_level = wp.LOG_ERROR  # or its messages would break up the table


@wp.kernel(enable_backward=False)
def splat(
    image: wp.array3d(dtype=float), flow: wp.array3d(dtype=float), out: wp.array3d(dtype=float),
    channels: int, height: int, width: int,
) -> None:  # fmt: skip
    c, y, x = wp.tid()
    to_x, to_y = float(x) + flow[0, y, x], float(y) + flow[1, y, x]
    left, top = int(wp.floor(to_x)), int(wp.floor(to_y))
    for row in range(top, top + 2):
        for column in range(left, left + 2):
            if row >= 0 and row < height and column >= 0 and column < width:
                share = (1.0 - wp.abs(to_x - float(column))) * (1.0 - wp.abs(to_y - float(row)))
                wp.atomic_add(out, c, row, column, image[c, y, x] * share)


@wp.kernel(enable_backward=False)
def correlation(
    a: wp.array3d(dtype=float), b: wp.array3d(dtype=float), out: wp.array3d(dtype=float),
    channels: int, height: int, width: int,
) -> None:  # fmt: skip
    shift, y, x = wp.tid()
    other_x, other_y = x + shift % 9 - 4, y + shift // 9 - 4
    total = float(0)
    if other_x >= 0 and other_x < width and other_y >= 0 and other_y < height:
        for c in range(channels):
            total += a[c, y, x] * b[c, other_y, other_x]
    out[shift, y, x] = total


def launcher(kernel: Any) -> Callable[..., None]:
    """On the CPU, with a thread for each element of the third argument. No array is copied."""

    def launch(*arguments: Any) -> None:
        given = [
            wp.array(x, float, device="cpu", copy=False) if isinstance(x, np.ndarray) else x
            for x in arguments
        ]
        wp.launch(kernel, arguments[2].shape, given, device="cpu")

    return launch
