"""The operators in plain PyTorch: the tests' oracle, and what runs where no kernel does."""

from collections.abc import Callable
from typing import Any

import torch

from rtkernels.arrays.recording import cannot_record
from rtkernels.ops.declaration import implementations

REFERENCES = implementations("reference")


def reference_of(name: str) -> Callable[[Any], Any]:
    """`torch.jit.trace` freezes whatever Python decides, so it gets only what a traced.py has for it."""
    if not torch.jit.is_tracing():
        return REFERENCES[name]
    if name not in (traceable := implementations("traced")):
        raise cannot_record(f"reference of {name}")
    return traceable[name]
