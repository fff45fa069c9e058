"""The private names of torch's that loading an extension needs.

They are apart from `rtkernels.torch.private`, whose package registers our operators and so slows a load.
"""

from __future__ import annotations

import torch


def gpu_count() -> int:
    """Asked of torch's C++, since a program that runs on the CPU may have patched `torch.cuda`."""
    return torch._C._cuda_getDeviceCount() if torch.version.cuda else 0


def dispatcher_operator_names() -> list[str]:
    return torch._C._dispatch_get_all_op_names()
