"""Counts what a call would launch on a GPU."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode

import rtkernels
from rtkernels.runtime import emulator

_NO_KERNEL = ("empty", "new_empty", "resize_", "item", "promote_types", "_local_scalar_dense")


class _Operators(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        name = operator.overloadpacket.__name__
        if operator.namespace == "rtkernels":  # look inside
            with self:
                return operator.redispatch(
                    torch._C.DispatchKeySet(torch._C.DispatchKey.CPU), *args, **kwargs or {}
                )
        if not operator.is_view and not name.startswith(_NO_KERNEL):
            self.names.append(name)
        return operator(*args, **kwargs or {})


def launches(call):
    """The names of our kernels and then of torch's operators, in a call that has been made before."""
    with rtkernels.backend("emulator"), emulator.dry_run() as ours:
        call()
        ours.clear()
        with _Operators() as torchs:
            call()
    return [kernel.entry for kernel, _ in ours] + torchs.names
