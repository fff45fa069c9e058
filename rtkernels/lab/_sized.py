"""What a rule sees of an array, whichever library it is from: its sizes, in NumPy's words and in torch's."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch


class _TorchsSize:
    """`x.size` is a count in NumPy and a method in torch, so here it is a number that can be called."""

    shape: torch.Size

    def __call__(self, dim: int | None = None) -> Any:
        return self.shape if dim is None else self.shape[dim]


class _Size(_TorchsSize, int):
    pass


class _SymbolicSize(_TorchsSize, torch.SymInt):
    pass


class Sized:
    def __init__(self, shape: Sequence[int]) -> None:
        self.shape, self.ndim = torch.Size(shape), len(shape)

    @property
    def size(self) -> Any:
        count = self.numel()
        size = _SymbolicSize(count.node) if isinstance(count, torch.SymInt) else _Size(count)
        size.shape = self.shape
        return size

    def numel(self) -> Any:
        return math.prod(self.shape)

    def dim(self) -> int:
        return self.ndim

    def __len__(self) -> int:
        return self.shape[0]

    def __bool__(self) -> bool:
        return True  # `if bias` asks whether there is one

    def __repr__(self) -> str:
        return f"an array of shape {tuple(self.shape)}"

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(
            f"a rule cannot ask for an array's {name}; it sees shape, size, ndim, numel(), size(i) and dim()"
        )


def plain_sizes(result: Any) -> Any:
    """A rule's result, with no `size` of ours left in it."""
    if isinstance(result, (list, tuple)):
        return tuple(map(plain_sizes, result))
    if isinstance(result, _SymbolicSize):
        return torch.SymInt(result.node)
    return int(result) if isinstance(result, _Size) else result
