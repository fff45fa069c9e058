"""The arguments and launch shapes with which kernels.cu is timed and tested."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

SOURCE = Path(__file__).with_name("kernels.cu").read_text()


class Job(NamedTuple):
    """`written` has what each argument that changes starts as, by position. The last is the result."""

    arguments: tuple[Any, ...]
    blocks: Any
    threads: Any
    written: dict[int, float]

    def runner(self, function: Callable[..., Any]) -> Callable[[], Any]:
        def run() -> Any:
            for position, start in self.written.items():
                self.arguments[position].fill(start)
            function(*self.arguments)
            return self.arguments[max(self.written)].copy()

        return run


def job(name: str, shrink: int = 1) -> Job:
    """`shrink` is a power of two up to 8, by which the sizes are divided."""
    random = np.random.default_rng(0)

    def normal(*shape: int) -> Any:
        return random.standard_normal(shape, np.float32)

    def cloud(*shape: int) -> Any:
        """On a grid, so that distances are exact whether or not their sums are fused."""
        return (random.integers(0, 1024, (*shape, 3)) / 1024).astype(np.float32)

    n, m, side = 16384 // shrink, 1024 // shrink, 256 // shrink
    if name == "ball_query":
        found = np.empty((4, m, 32), np.int32)
        return Job((cloud(4, n), cloud(4, m), found, n, m, 32, 0.0625), (-(-m // 256), 4), 256, {2: 0})
    if name == "splat":
        flow = 8 * np.sin(np.indices((side, side), np.float32) / 20) + normal(2, side, side)
        arguments = normal(32, side, side), flow, normal(32, side, side), 32, side, side
        return Job(arguments, 32 * side * side // 256, 256, {2: 0})
    if name == "correlation":
        shape = side // 4, side * 15 // 32
        arguments = normal(64, *shape), normal(64, *shape), normal(81, *shape), 64, *shape
        return Job(arguments, -(-81 * shape[0] * shape[1] // 256), 256, {2: 0})
    if name == "tiled_distance":
        return Job((normal(m, 64), normal(m, 64), normal(m, m), m, 64), (m // 16, m // 16), (16, 16), {2: 0})
    if name == "softmax":
        return Job((normal(n // 4, 512), normal(n // 4, 512), 512), n // 32, 256, {1: 0})
    picked = np.empty((4, side), np.int32)
    return Job(
        (cloud(4, n) + normal(4, n, 3) / 4096, normal(4, n), picked, n, side), 4, 1024, {1: 1e10, 2: 0}
    )


NAMES = ("ball_query", "splat", "correlation", "tiled_distance", "softmax", "farthest_points")
