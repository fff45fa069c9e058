"""Whether each backend can run here, and if not, how to mend it."""

from __future__ import annotations

import importlib.metadata
from typing import NamedTuple

import torch

from rtkernels.runtime.copying import copy_kernel
from rtkernels.runtime.cuda import gpu, nvrtc, toolkit

BACKENDS = ("cpu", "emulator", "cuda")


class Status(NamedTuple):
    works: bool
    remark: str  # what it runs on, or what is missing and how to get it


def _cpu() -> Status:
    try:
        import numba
    except Exception as error:
        return Status(False, f"Numba does not load ({error}). Run `pip install --upgrade numba numpy`.")
    return Status(True, f"Numba {numba.__version__}, {torch.get_num_threads()} threads")


def _emulator() -> Status:
    try:
        major, minor = nvrtc.version()
    except toolkit.NoCompiler as error:
        return Status(False, str(error))
    return Status(True, f"runs the CUDA source on the CPU, compiled by NVRTC {major}.{minor}")


def has_gpu() -> bool:
    """One of NVIDIA's, whether or not CuPy works. ROCm's torch calls its own devices "cuda" too."""
    return torch.cuda.is_available() and not torch.version.hip


def _cuda() -> Status:
    if not has_gpu():
        if torch.version.cuda is None:
            return Status(
                False, "this torch was built without CUDA. With an NVIDIA GPU, install a CUDA build."
            )
        advice = "If there is one, check the driver with `nvidia-smi`, and CUDA_VISIBLE_DEVICES."
        return Status(False, f"torch (CUDA {torch.version.cuda}) sees no GPU. {advice}")
    builds = sorted(set(importlib.metadata.packages_distributions().get("cupy", [])))
    if len(builds) > 1:
        return Status(False, f"{' and '.join(builds)} overwrite each other. Uninstall all, then install one.")
    try:
        version = gpu.load_cupy().__version__
        gpu.load(copy_kernel("float32", "float16", 1), f"cuda:{torch.cuda.current_device()}")
    except RuntimeError as error:
        return Status(False, str(error))
    return Status(True, f"{torch.cuda.get_device_name()}, CuPy {version}")


def status(backend: str) -> Status:
    """For "cuda", it tries torch's current GPU, and opens no other."""
    return {"cpu": _cpu, "emulator": _emulator, "cuda": _cuda}[backend]()
