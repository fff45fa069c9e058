"""Times candidates for the launch table on the GPU, and prints the best of each group of parameters.

Copy the winners into rtkernels/ops/tuning.py, with the card and the gain beside them.
"""

from __future__ import annotations

import statistics
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch

from rtkernels._bench import rows
from rtkernels._measure.timing import Contest, Run, hold
from rtkernels._measure.workloads import WORKLOADS
from rtkernels.ops.tuning import LAUNCH
from rtkernels.runtime import route

Values = tuple[int, ...]


class Group(NamedTuple):
    """Parameters that only make sense together."""

    prefix: str
    names: str
    workload: str
    training: bool
    candidates: Sequence[Values]

    @property
    def parameters(self) -> list[str]:
        return [f"{self.prefix}_{name}" for name in self.names.split()]


TILING = "threads resident strip_rows waves"
TILES = (1024, 1024, 16, 1), (512, 1024, 8, 1), (512, 512, 8, 1), (256, 1024, 8, 16)
SPACE = [
    Group("attention_forward", TILING, "encoder", False, TILES),
    Group("attention_forward", "lanes", "encoder", False, [(4,), (32,)]),
    Group("attention_backward", TILING, "encoder", True, TILES),
    Group("attention_backward", "lanes", "encoder", True, [(4,), (32,)]),
    Group(
        "attention_scatter",
        TILING,
        "encoder",
        True,
        [(512, 1024, 8, 1), (512, 1536, 8, 1), (256, 1024, 8, 1)],
    ),
    *[
        Group(f"attention_{name}", "unroll", "encoder", name != "forward", [(1,), (2,), (4,)])
        for name in ("forward", "backward", "scatter")
    ],
    Group(
        "attention_decoder",
        "threads resident",
        "decoder",
        True,
        [(64, 512), (128, 512), (128, 1024), (256, 768)],
    ),
    Group(
        "roi",
        "forward_threads forward_resident lanes least_blocks",
        "roi",
        False,
        [(256, 512, 16, 2048), (128, 1024, 32, 2048), (128, 1024, 8, 8192)],
    ),
    Group("roi", "planar_lanes", "roi-nchw", False, [(4,), (8,)]),
    Group(
        "roi_backward",
        "threads resident bins channels",
        "roi",
        True,
        [(128, 384, 4, 4), (128, 512, 2, 4), (128, 640, 4, 2)],
    ),
    Group("roi", "least_warps", "roi-fpn", True, [(4096,), (65536,)]),
]
NOISE = 0.02  # a smaller gain keeps the present values


def tuned(run: Run, tuning: dict[str, int]) -> Run:
    key = route.register(route.Variant(tuning=tuning))

    def with_tuning() -> object:
        with route.choose(variant=key):
            return run()

    return with_tuning


def sweep(device: str) -> Iterator[tuple[Group, dict[Values, float]]]:
    """Each group's times over that of the present values, which come first. Averaged over dtypes."""
    calls = {name: WORKLOADS[name]() for name in {group.workload for group in SPACE}}
    for group in SPACE:
        present = tuple(LAUNCH[name] for name in group.parameters)
        ratios: dict[Values, list[float]] = {values: [] for values in (present, *group.candidates)}
        for dtype in (torch.float32, torch.bfloat16):
            run = rows.runner(rows.placed(calls[group.workload], device, dtype), group.training)
            runs = {
                str(values): tuned(run, dict(zip(group.parameters, values, strict=True))) for values in ratios
            }
            timings = hold(Contest(runs, torch.finfo(dtype).eps + 1e-5), device, 0)
            for found, timing in zip(ratios.values(), timings, strict=True):
                if timing.problem:
                    print(f"{group.parameters} = {timing.name} in {dtype} {timing.problem}")
                found.append(timing.gpu_ratio or timing.ratio or float("inf"))
        yield group, {values: statistics.fmean(found) for values, found in ratios.items()}


if __name__ == "__main__":
    print(f"# {torch.cuda.get_device_name()}")
    for group, ratios in sweep("cuda"):
        best = min(ratios, key=ratios.__getitem__)
        best = best if ratios[best] < 1 - NOISE else next(iter(ratios))
        chosen = " ".join(f'"{name}": {value},' for name, value in zip(group.parameters, best, strict=True))
        print(chosen, " #", ", ".join(f"{values}: {ratio:.2f}" for values, ratio in ratios.items()))
