"""What the attention and RoIAlign suites share in making a row."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch

from rtkernels._measure.timing import Contest, Run
from rtkernels._measure.workloads import Call


def placed(call: Call, device: str, dtype: torch.dtype = torch.float32) -> Call:
    """Values in `dtype`; coordinates stay float32."""
    return call.map(lambda x: x.to(device)).map(lambda x: x.to(dtype), (0,))


def runner(call: Call, training: bool, function: Callable[..., Any] | None = None) -> Run:
    if not training:
        return partial(call.run, function)
    output = call.run()  # ours has the shape and layout of the peer's
    gradient = torch.randn(output.shape, generator=torch.Generator().manual_seed(2))
    return call.training_step(torch.empty_like(output).copy_(gradient), function)


def each_pass(
    workloads: Sequence[str], device: str, build: Callable[[str, str, torch.dtype, bool], Contest]
) -> Iterator[tuple[str, Callable[[], Contest]]]:
    dtypes = {"": torch.float32} if device == "cpu" else {"": torch.float32, " bfloat16": torch.bfloat16}
    for workload in workloads:
        for suffix, dtype in dtypes.items():
            for training, label in ((False, "forward"), (True, "forward+backward")):
                yield f"{workload}{suffix} {label}", partial(build, workload, device, dtype, training)


def tolerance(training: bool) -> float:
    """A sample that rounds to the other side of a pixel centre has another slope, so gradients agree less."""
    return 1e-2 if training else 1e-4
