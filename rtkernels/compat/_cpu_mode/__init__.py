"""`rtkernels run --cpu`: what a program asks of CUDA is answered with the CPU.

Tensors stay ordinary CPU tensors, and say so. Only the functions that name a device are wrapped. A
`TorchFunctionMode` would be shorter, but it slows every operator, and is off in threads and in backward.
"""

from __future__ import annotations

import functools
from types import ModuleType

from rtkernels.compat._cpu_mode import card, demands, tensors, training


@functools.cache
def enable(torch: ModuleType) -> None:
    """The step after torch has loaded. It lasts until the process ends."""
    tensors.redirect()
    demands.grant()
    card.pretend()
    training.redirect()
