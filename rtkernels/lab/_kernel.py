"""A user's own CUDA kernel."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

from rtkernels.lab._compiled import dtype_name
from rtkernels.lab._function import Function
from rtkernels.lab._launcher import Arguments, Launcher
from rtkernels.lab._resources import Resources


class Kernel(Launcher):
    """A `__global__` function. Calling it launches it where its arrays are, on a GPU or on the CPU.

    Pointers and accessors take arrays of their own type, and the rest take numbers. A template's type
    parameters, like the type name `scalar_t`, follow the dtype of the arrays passed for them.
    `function` makes one that returns its results.

    Args:
        source: CUDA C++.
        name: which kernel, if the source has several. "k<5>" also gives a template its arguments.
        macros: definitions to put before the source.
    """

    __module__ = "rtkernels.lab"  # the name that pickles store

    def __call__(
        self,
        *arguments: Any,
        blocks: int | Sequence[int] | None = None,
        threads: int | Sequence[int] = 256,
        shared_bytes: int = 0,
    ) -> None:
        """By default there is a thread for each element of the first array that is not const."""
        names = [parameter.name for parameter in self._parameters]
        if len(arguments) != len(names):
            raise TypeError(f"{self.name}({', '.join(names)}) got {len(arguments)} arguments")
        given = dict(zip(names, arguments, strict=True))
        written = {name: given[name] for name in self._written if isinstance(given[name], torch.Tensor)}
        for name, tensor in written.items():
            if tensor.requires_grad and torch.is_grad_enabled():
                raise ValueError(
                    f"{self.name}, argument {name}: writing to a tensor that requires a gradient would go "
                    "unseen by autograd; use .function(), or torch.no_grad()"
                )
        self._launch(Arguments(self, given, self._pointers), blocks, threads, shared_bytes)
        for tensor in written.values():
            torch.autograd.graph.increment_version(tensor)

    def function(
        self,
        *,
        blocks: Any = None,
        threads: Any = 256,
        shared_bytes: Any = 0,
        backward: Kernel | Callable[..., Any] | None = None,
        **rules: Any,
    ) -> Function:
        """A function of the parameters that have no rule, returning the arrays that the kernel writes.

        A rule, like `blocks`, `threads` and `shared_bytes`, is a constant or a function of other parameters
        by name, which sees an array's sizes: `shape`, `size`, `numel()`, `size(i)` and `dim()`. It gives a
        number, or the shape of an output. Outputs start as zeros.

        `backward` takes, by name, any of the kernel's parameters and `grad_<output>`. A kernel writes
        `grad_<input>`, launched as the forward one was, or by default with a thread for each element of a
        larger gradient. A Python function returns a gradient for each floating-point input array.
        """
        return Function(self, rules, (blocks, threads, shared_bytes), backward)

    def resources(self, architecture: int | str | None = None, dtype: Any = "float32") -> Resources:
        """Registers, shared memory, spills and PTX. `dtype` is that of the arrays whose type is free."""
        chosen = dict.fromkeys(self._specialisations.variables, dtype_name(dtype))
        return Resources([self._specialisations.for_variables(chosen)], architecture, self._files)

    def __repr__(self) -> str:
        return f"<Kernel {self.name}({', '.join(parameter.name for parameter in self._parameters)})>"
