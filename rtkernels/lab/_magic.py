"""The `%%cuda` cell magic."""

from __future__ import annotations

from typing import Any

from rtkernels.lab._display import ipython
from rtkernels.lab._kernel import Kernel
from rtkernels.lab._launcher import entries


def load_ipython_extension(shell: Any) -> None:
    def cuda(line: str, cell: str) -> None:
        """Compiles the cell, and defines a `lab.Kernel` for each `__global__` function, under its name.

        Macros follow the magic: `%%cuda TILE=32 T=float`.
        """
        definitions = [word.partition("=") for word in line.split()]
        macros = {name: value if equals else 1 for name, equals, value in definitions}
        source = f"\n{cell}"  # the magic's own line, so that errors count lines as the cell does
        # With no kernel at all, `Kernel` says so.
        kernels = [Kernel(source, name, macros=macros) for name in entries(source) or [None]]  # type: ignore[list-item]
        shell.push({kernel.name: kernel for kernel in kernels})

    shell.register_magic_function(cuda, "cell", "cuda")


def register_if_in_ipython() -> None:
    """Another package's `%%cuda` stays, until `%load_ext rtkernels.lab` asks for ours."""
    if (shell := ipython()) is not None and shell.find_cell_magic("cuda") is None:
        load_ipython_extension(shell)
