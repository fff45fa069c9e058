"""Tells valid CUDA that the emulator cannot build from source that is wrong."""

from __future__ import annotations

import re

from rtkernels.runtime import nvrtc
from rtkernels.runtime.launch import CompileError, CudaKernel

# What g++ says, and what is missing then.
_SIGNS = {
    r"Assembler messages|error: .*(\Wasm\W|put (operand )?constraint|matching constraint)": "inline PTX",
    r"fatal error: cub/": "CUB",
    r"fatal error: mma\.h": "tensor cores",
    r"fatal error: ((?:thrust/|cuda[/_]|curand|cooperative_groups/)\S*):": r"<\1>",
    r"error: .*\b(cudaTextureObject_t|tex\dD)": "textures",
    r"error: .*grid_group.* no member named .sync": "barriers across a grid",
    r"static assertion failed: the emulator lacks (.*)": r"\1",
}


class NotEmulated(CompileError):
    """The first line says what the emulator lacks. The compiler's log follows."""

    def __init__(self, message: str) -> None:
        super().__init__(message)
        self.reason, _, self.log = message.partition("\n")


def _suits_nvrtc(kernel: CudaKernel, architecture: int) -> bool:
    try:
        nvrtc.compile_for(kernel, architecture)
    except RuntimeError:  # the source is wrong, or there is no NVRTC to ask
        return False
    return True


def explain(kernel: CudaKernel, architecture: int, log: str) -> CompileError:
    """The error for a kernel that g++ refused with this log."""
    what = next((found.expand(name) for sign, name in _SIGNS.items() if (found := re.search(sign, log))), "")
    if not what and not _suits_nvrtc(kernel, architecture):
        return CompileError(log)
    return NotEmulated(
        f"the emulator lacks {what or 'something here that NVRTC accepts'}; run {kernel.entry} on a GPU, "
        f"or put that part under `#ifdef __CUDACC__`, with plain CUDA after `#else`\n{log}"
    )
