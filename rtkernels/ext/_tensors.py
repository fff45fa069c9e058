"""`Exchange`'s methods on torch's binding: what a tracer can see, and what reaches the reference."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from rtkernels.arrays.recording import is_recording, overwrite
from rtkernels.ops import checks
from rtkernels.ops.declaration import Operator
from rtkernels.runtime.route import current
from rtkernels.torch.binding import call
from rtkernels.torch.bridge import describe, has_kernels
from rtkernels.torch.pullback import pull_back


def takes_reference(tensor: Tensor) -> bool:
    return not has_kernels(tensor) or current.route.startswith("reference")


def packed_levels(shapes: Tensor, starts: Tensor) -> Tensor:
    """[L, 2], if the levels follow one another. If not, the CPU refuses them, and a GPU gives NaN."""
    shapes = shapes.reshape(-1, 2).long()
    pixels = shapes[:, 0] * shapes[:, 1]
    packed = starts.reshape(-1).to(shapes.device) == pixels.cumsum(0) - pixels
    if packed.is_cpu and not is_recording() and not packed.all():
        raise ValueError(f"the levels start at {starts.tolist()}; expected each to follow the one before")
    return torch.where(packed[:, None], shapes, -1)


class Tensors:
    def __init__(self, tensors: Mapping[str, Tensor]) -> None:
        self._tensors = tensors if is_recording() else {name: x.detach() for name, x in tensors.items()}

    def __getitem__(self, name: str) -> Any:
        return self._tensors[name]

    def describe(self, name: str) -> checks.Description:
        return describe(self[name])

    def first_columns(self, name: str, count: int) -> Tensor:
        return self[name][:, :count]

    def as_wide_as(self, name: str, other: str) -> Tensor:
        return self[name].to(torch.promote_types(self[name].dtype, self[other].dtype))

    def levels(self, shapes: str, starts: str) -> tuple[Tensor, dict[str, Any]]:
        return packed_levels(self[shapes], self[starts]), {}

    def compute(self, operator: Operator, arguments: Any) -> Tensor:
        return call(operator, arguments)

    def write(self, names: Sequence[str], operator: Operator, arguments: Any) -> None:
        self._write(names, operator.listed(call(operator, arguments)))

    def write_gradients(
        self, names: Sequence[str], operator: Operator, arguments: Any, of: Sequence[Any]
    ) -> None:
        if torch.jit.is_tracing():  # Its tracer cannot take the backward operators' lists.
            raise RuntimeError(
                f"rtkernels' {operator.name} cannot be traced by TorchScript; torch.export records it"
            )
        grad_output = arguments.grad_output
        if not takes_reference(grad_output):
            return self.write(names, operator, arguments)
        # The backward operators have no reference of their own.
        forward, inputs = of
        settings, tensors = forward.split(inputs)
        wanted = forward.with_gradient(settings)
        places = [at for at, name in enumerate(forward.array_names(settings)) if name in wanted]

        def results(*moving: Tensor) -> list[Tensor]:
            given = dict(enumerate(tensors)) | dict(zip(places, moving, strict=True))
            return [call(forward, forward.join(settings, [*given.values()]))]

        with torch.no_grad():
            self._write(names, pull_back(results, [tensors[at] for at in places], [grad_output]))

    def _write(self, names: Sequence[str], results: Sequence[Tensor]) -> None:
        for name, result in zip(names, results, strict=True):
            if self[name].dim() == 1 and result.dim() == 2:
                result = result.flatten()
            checks.expect_shape(name, self.describe(name), "the result's", result.shape)
            overwrite(self[name], result)
