"""Without `--cpu`, torch's errors for a missing GPU say that there is such an option."""

from __future__ import annotations

import functools
from collections.abc import Callable
from types import ModuleType
from typing import Any

_ADVICE = (
    "To run code written for CUDA on the CPU, start it with `rtkernels run --cpu`, "
    "or call rtkernels.compat.install(cpu=True) first."
)


def _advising(torch: ModuleType, original: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(original)
    def call(*args: Any, **kwargs: Any) -> Any:
        try:
            return original(*args, **kwargs)
        except (AssertionError, AttributeError, RuntimeError, ValueError) as error:
            message = str(error)
            about_gpu = any(word in message.lower() for word in ("cuda", "nvidia", "nccl"))
            if about_gpu and _ADVICE not in message and not torch.cuda.is_available():
                error.args = (f"{message}\n{_ADVICE}",)
            raise

    vars(call)["advises"] = True
    return call


def advise(torch: ModuleType) -> None:
    """Nearly every first use of a GPU, from C++ too, goes through `_lazy_init`. It can be repeated."""
    places = (
        (torch.cuda, "_lazy_init"),
        (torch.cuda, "set_device"),
        (torch.serialization, "_validate_device"),
        (torch.distributed, "init_process_group"),
    )
    for owner, name in places:
        if (original := getattr(owner, name, None)) and not hasattr(original, "advises"):
            setattr(owner, name, _advising(torch, original))
