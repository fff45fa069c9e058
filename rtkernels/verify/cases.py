"""A small seeded input to verify an operator on, and how to make one smaller when it fails."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import torch

from rtkernels.verify.calls import Call

Levels = tuple[tuple[int, ...], ...]  # the sides of each map


def _less(size: int | Levels) -> list[Any]:
    if isinstance(size, int):
        return sorted({size - (size >> shift) for shift in range(1, size.bit_length())} | {min(size, 1)})
    axes = range(len(size[0]))
    return [
        tuple(tuple(-(-side // 2) if axis in halved else side for axis, side in enumerate(x)) for x in size)
        for halved in (axes, *([axis] for axis in axes))
    ]


@dataclass(frozen=True, kw_only=True)
class Case:
    """An operator's subclass adds its sizes and settings as fields, and `build`."""

    # Fields that no compiled kernel depends on: the counts that change from step to step, and the others.
    varying: ClassVar[tuple[str, ...]] = ()
    shrinkable: ClassVar[tuple[str, ...]] = ()

    topic: str = "values and gradients"
    dtype: torch.dtype = torch.float32  # of the values; coordinates are at least float32
    placement: str = "inside"  # or "borders", "not finite", "huge"
    seed: int = 0
    misaligned: bool = False
    deterministic: bool = False
    architecture: int = 90  # these two are the emulator's
    order: int = 0
    tolerance: float | None = None
    quick: bool = False  # one of the few that `rtkernels check` runs by default
    adapt: Callable[[Call], Call] | None = None  # for a function that takes less than the operator does

    def build(self, random: torch.Generator) -> Call:
        raise NotImplementedError

    def call(self) -> Call:
        call = self.build(torch.Generator().manual_seed(self.seed))
        return self.adapt(call) if self.adapt else call

    @property
    def real(self) -> torch.dtype:
        """The coordinates' dtype."""
        return torch.promote_types(self.dtype, torch.float32)

    def tolerance_on(self, backend: str) -> float | None:
        """None for the verifier's usual one."""
        return self.tolerance

    def smaller(self) -> Iterator[Case]:
        """Simpler cases to try when this one fails. They run the same compiled kernels."""
        if self.order or self.placement != "inside":
            yield replace(self, order=0, placement="inside")
        for name in (*self.varying, *self.shrinkable):
            size = getattr(self, name)
            yield from (replace(self, **{name: less}) for less in _less(size) if less != size)

    def __str__(self) -> str:
        remarks = {
            f"coordinates: {self.placement}": self.placement != "inside",
            "values not 16-byte aligned": self.misaligned,
            "deterministic": self.deterministic,
            f"sm_{self.architecture}": self.architecture != Case.architecture,
            "threads in another order": self.order != 0,
        }
        return ", ".join([str(self.call()), *(remark for remark, holds in remarks.items() if holds)])
