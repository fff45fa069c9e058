"""Mixed precision becomes the CPU's, and nccl becomes gloo."""

from __future__ import annotations

from typing import Any

import torch
from torch import distributed
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.parallel import DistributedDataParallel

from rtkernels.compat._callers import called_by_program
from rtkernels.compat._cpu_mode.wrapping import Function, change_arguments, names_gpu, on_cpu, wrap


def _autocast(original: Function) -> Function:
    def initialise(self: Any, device_type: str, dtype: Any = None, *args: Any, **kwargs: Any) -> None:
        if names_gpu(device_type):
            inherited = torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else torch.float16
            device_type, dtype = "cpu", dtype or inherited
        original(self, device_type, dtype, *args, **kwargs)

    return initialise


def _autocast_query(original: Function) -> Function:
    def ask(device_type: str = "cuda") -> Any:
        return original(on_cpu(device_type) if called_by_program() else device_type)

    return ask


def _sync_batch_norm(original: Function) -> Function:
    """With one rank it is a plain BatchNorm. With more, torch's refusal stands."""

    def forward(self: Any, input: torch.Tensor) -> Any:
        alone = not distributed.is_initialized() or distributed.get_world_size(self.process_group) == 1
        return (_BatchNorm.forward if alone else original)(self, input)

    return forward


def _gloo(backend: Any) -> Any:
    return "gloo" if backend is None or "nccl" in backend.lower() else backend


def _nothing(argument: Any) -> None:
    return None


def redirect() -> None:
    wrap(torch.autocast, "__init__", _autocast)
    wrap(torch, "is_autocast_enabled", _autocast_query)
    wrap(torch, "get_autocast_dtype", _autocast_query)
    wrap(torch, "get_autocast_gpu_dtype", lambda original: lambda: torch.get_autocast_dtype("cpu"))
    change_arguments(torch.amp, "custom_fwd", device_type=on_cpu)
    change_arguments(torch.amp, "custom_bwd", device_type=on_cpu)
    change_arguments(torch.amp.GradScaler, "__init__", device=on_cpu)
    if not distributed.is_available():
        return
    change_arguments(distributed, "init_process_group", backend=_gloo, device_id=_nothing)
    change_arguments(distributed, "new_group", backend=lambda name: name and _gloo(name), device_id=_nothing)
    change_arguments(distributed, "barrier", device_ids=_nothing)
    change_arguments(DistributedDataParallel, "__init__", device_ids=_nothing, output_device=_nothing)
    wrap(torch.nn.SyncBatchNorm, "forward", _sync_batch_norm)
    # All that this method does is to refuse SyncBatchNorm on the CPU.
    wrap(
        DistributedDataParallel, "_passing_sync_batchnorm_handle", lambda original: lambda self, module: None
    )
