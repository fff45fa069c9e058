"""Times candidates for the launch table, one parameter at a time, and prints the best of each.

Copy the winners into rtkernels/ops/tuning.py, with the card and the gain beside them.
"""

from __future__ import annotations

import statistics
from collections.abc import Iterator

import torch

from rtkernels.ops.tuning import LAUNCH
from rtkernels.runtime import route
from rtkernels.testing.operators import workload
from rtkernels.testing.timing import Contest, Run, hold

THREADS, LANES, UNROLL = (64, 128, 256, 512), (2, 4, 8, 16, 32), (1, 2, 4)
# Parameter: its candidates, the workload that shows it, and whether it takes a backward pass.
SPACE = {
    "attention_forward_threads": (THREADS, "encoder", False),
    "attention_forward_lanes": ((4, 32), "encoder", False),
    "attention_forward_unroll": (UNROLL, "encoder", False),
    "attention_backward_threads": (THREADS, "encoder", True),
    "attention_backward_lanes": ((4, 32), "encoder", True),
    "attention_backward_unroll": (UNROLL, "encoder", True),
    "roi_forward_threads": (THREADS, "roi", False),
    "roi_backward_threads": (THREADS, "roi", True),
    "roi_lanes": (LANES[2:], "roi", True),
    "roi_planar_lanes": (LANES[:3], "roi-nchw", False),
    "roi_least_blocks": ((1024, 2048, 4096), "roi", False),
}
NOISE = 0.02  # a smaller gain keeps the present value


def tuned(run: Run, parameter: str, value: int) -> Run:
    key = route.register(route.Variant(tuning={parameter: value}))

    def with_value() -> object:
        with route.choose(variant=key):
            return run()

    return with_value


def sweep(device: str, seconds: float = 0.15) -> Iterator[tuple[str, dict[int, float]]]:
    """Each parameter with its candidates' times over the present value's, averaged over the dtypes."""
    calls = {name: workload(name) for name in {name for _, name, _ in SPACE.values()}}
    for parameter, (candidates, name, training) in SPACE.items():
        ratios: dict[int, list[float]] = {value: [] for value in (LAUNCH[parameter], *candidates)}
        for dtype in (torch.float32, torch.bfloat16):
            run = calls[name].on(device, dtype).runner(training)
            contest = Contest(
                {str(value): tuned(run, parameter, value) for value in ratios}, torch.finfo(dtype).eps + 1e-5
            )
            for timing in hold(contest, device, seconds):
                if timing.problem:
                    print(f"{parameter} = {timing.name} in {dtype} {timing.problem}")
                ratios[int(timing.name)].append(timing.gpu_ratio or timing.ratio or float("inf"))
        yield parameter, {value: statistics.fmean(found) for value, found in ratios.items()}


if __name__ == "__main__":
    print(f"# {torch.cuda.get_device_name()}")
    for parameter, ratios in sweep("cuda"):
        best = min(ratios, key=ratios.__getitem__)
        best = best if ratios[best] < 1 - NOISE else LAUNCH[parameter]
        print(
            f'"{parameter}": {best},  #',
            ", ".join(f"{value}: {ratio:.2f}" for value, ratio in ratios.items()),
        )
