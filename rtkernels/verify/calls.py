"""One call of a public function, as data that can be moved, converted and run."""

from __future__ import annotations

from collections.abc import Callable, Collection
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

import rtkernels

Key = int | str  # an argument's position, or its keyword


def listed(x: Any) -> list[Any]:
    return list(x) if isinstance(x, (list, tuple)) else [x]


def is_inexact(x: Any) -> bool:
    """A tensor that can have a gradient."""
    return isinstance(x, Tensor) and (x.is_floating_point() or x.is_complex())


def _shown(x: Any) -> str:
    if isinstance(x, Tensor):
        layout = "" if x.is_contiguous() else f" strides {list(x.stride())}"
        return f"{str(x.dtype).removeprefix('torch.')}{list(x.shape)}{layout}"
    return f"[{', '.join(map(_shown, x))}]" if isinstance(x, list) else repr(x)


def incoming_gradient(output: Tensor, seed: int = 1) -> Tensor:
    """Laid out as the output is. Odd sixteenths: never zero, and the same number in every dtype."""
    if output.is_complex():  # both of its parts must be weighed
        pairs = incoming_gradient(output.real.new_empty((*output.shape, 2)), seed)
        return torch.empty_like(output).copy_(torch.view_as_complex(pairs))
    whole = torch.randint(-15, 17, output.shape, generator=torch.Generator().manual_seed(seed))
    return torch.empty_like(output).copy_((whole - 0.5) / 8)


@dataclass(frozen=True)
class Call:
    function: str  # its name in `rtkernels`; empty for a user's own
    args: tuple[Any, ...]
    kwargs: dict[str, Any] = field(default_factory=dict)
    differentiable: tuple[Key, ...] = ()  # the arguments whose gradients are wanted
    borders: tuple[str, str] | None = None  # of the sampler under which the lab captured it, for pictures

    def __str__(self) -> str:
        keywords = [f"{name}={_shown(x)}" for name, x in self.kwargs.items()]
        return f"{self.function}({', '.join([*map(_shown, self.args), *keywords])})"

    @property
    def arguments(self) -> dict[Any, Any]:
        return dict(enumerate(self.args)) | self.kwargs

    def tensors(self, keys: Collection[Key] | None = None) -> list[Tensor]:
        """Those among all arguments, or those at `keys`, in the order in which `map` meets them."""
        chosen = [x for key, x in self.arguments.items() if keys is None or key in keys]
        return [
            item for x in chosen for item in (x if isinstance(x, list) else [x]) if isinstance(item, Tensor)
        ]

    def map(
        self, change: Callable[..., Any], keys: Collection[Key] | None = None, ints: bool = False
    ) -> Call:
        """Changes the floating-point tensors, and with `ints` the others, in all arguments or at `keys`."""

        def changed(x: Any) -> Any:
            if isinstance(x, list):
                return [changed(item) for item in x]
            return change(x) if isinstance(x, Tensor) and (ints or x.is_floating_point()) else x

        new = {key: changed(x) if keys is None or key in keys else x for key, x in self.arguments.items()}
        return replace(self, args=tuple(new.pop(i) for i in range(len(self.args))), kwargs=new)

    def on(self, device: str, dtype: torch.dtype | None = None) -> Call:
        """Moves every tensor. `dtype` is for the first argument, the values; coordinates keep theirs."""
        return self.map(lambda x: x.to(device), ints=True).map(lambda x: x.to(dtype), (0,))

    def tracked(self) -> Call:
        """With new leaves that require gradients in place of the differentiable arguments."""
        return self.map(lambda x: x.detach().requires_grad_(is_inexact(x)), self.differentiable, ints=True)

    def run(self, function: Callable[..., Any] | None = None) -> Any:
        return (function or getattr(rtkernels, self.function))(*self.args, **self.kwargs)

    def runner(self, backward: bool, function: Callable[..., Any] | None = None) -> Callable[[], Any]:
        """Makes the call. With `backward`, it gives the outputs and then the gradients."""
        if not backward or not self.differentiable:
            return partial(self.run, function)
        call = self.tracked()
        leaves = call.tensors(call.differentiable)
        incoming: list[Tensor] = []

        @torch.enable_grad()
        def step() -> list[Tensor]:
            outputs = listed(call.run(function))
            ends = [x for x in outputs if getattr(x, "requires_grad", False)]
            if not ends:
                return [*outputs, *map(torch.zeros_like, leaves)]
            if not incoming:
                incoming.extend(incoming_gradient(x, seed) for seed, x in enumerate(ends, 1))
            return [*outputs, *torch.autograd.grad(ends, leaves, incoming, materialize_grads=True)]

        return step
