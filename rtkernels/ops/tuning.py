"""The CUDA launch parameters, and the values that `rtkernels tune` tries for each.

An operator's defaults are the dict `LAUNCH` in its cuda.py. A name that ends in `_threads` is a block's size,
a multiple of 32. One that ends in `_lanes` is the most threads that share a row of channels, a power of two
up to 32. One that ends in `_unroll` counts the samples whose loads are in flight together.

No default has been tuned on a GPU: they follow from NVRTC's register counts. A default of False is a switch
to a candidate kernel, which stays off until a measurement on a card favours it.
"""

from __future__ import annotations

from functools import cache

from rtkernels.ops import registry
from rtkernels.runtime.route import Overrides

_CHOICES = {"_threads": (64, 128, 256, 512, 1024), "_lanes": (2, 4, 8, 16, 32), "_unroll": (1, 2, 4)}


@cache
def defaults() -> dict[str, int]:
    return {name: n for part in registry.parts("cuda") for name, n in getattr(part, "LAUNCH", {}).items()}


def is_switch(name: str) -> bool:
    return isinstance(defaults()[name], bool)


def choices(name: str) -> tuple[int, ...]:
    """The values worth trying. A plan must be right for each of them, or raise."""
    if is_switch(name):
        return False, True
    by_suffix = [values for suffix, values in _CHOICES.items() if name.endswith(suffix)]
    return (
        by_suffix[0] if by_suffix else (max(1, defaults()[name] // 2), defaults()[name], defaults()[name] * 2)
    )


def launch_table(variant: Overrides) -> dict[str, int]:
    for name, value in variant.tuning.items():
        if name not in defaults():
            raise ValueError(f"unknown launch parameter {name!r}; expected one of {', '.join(defaults())}")
        if name.endswith("_threads") and value not in range(32, 1025, 32):
            raise ValueError(f"{name} is {value!r}; expected a multiple of 32, up to 1024")
        if name.endswith("_lanes") and value not in (1, 2, 4, 8, 16, 32):
            raise ValueError(f"{name} is {value!r}; expected a power of two, up to 32")
        if is_switch(name):
            if value not in (False, True):
                raise ValueError(f"{name} is {value!r}; expected True or False")
        elif not isinstance(value, int) or value < 1:
            raise ValueError(f"{name} is {value!r}; expected a positive integer")
    return {**defaults(), **variant.tuning}
