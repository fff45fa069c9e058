"""Compiles for any architecture without a GPU, as CuPy would, and reports the resources used."""

from __future__ import annotations

import re
from dataclasses import dataclass, field

from rtkernels.runtime import cuda
from rtkernels.runtime.launch import CompileError, CudaKernel

ARCHITECTURES = (75, 80, 90, 120)


@dataclass(frozen=True)
class Report:
    architecture: int
    registers: int
    shared_bytes: int
    stack_bytes: int
    spill_bytes: int
    ptx: str = field(repr=False)
    cubin: bytes = field(repr=False)


def compile_for(kernel: CudaKernel, architecture: int) -> Report:
    cupy = cuda.load_cupy()
    from cupy._core.core import assemble_cupy_compiler_options

    nvrtc = cupy.cuda.nvrtc
    options = [
        *assemble_cupy_compiler_options(cuda.compiler_options()),
        "-ftz=true",
        "--device-as-default-execution-space",
        f"-arch=sm_{architecture}",
        "--ptxas-options=-v",
    ]
    if nvrtc.getVersion() >= (12, 9):  # these cache through the driver, and a hit has no report from ptxas
        options.append("--no-cache")
    program = nvrtc.createProgram(kernel.text, f"{kernel.entry}.cu", [], [])
    try:
        try:
            nvrtc.compileProgram(program, options)
        except nvrtc.NVRTCError:
            raise CompileError(nvrtc.getProgramLog(program)) from None
        log, ptx, cubin = nvrtc.getProgramLog(program), nvrtc.getPTX(program), nvrtc.getCUBIN(program)
    finally:
        nvrtc.destroyProgram(program)
    section = log.partition(f"Compiling entry function '{kernel.entry}'")[2].partition("Compiling entry")[0]
    if "registers" not in section:
        raise CompileError(f"NVRTC reported nothing on a kernel named {kernel.entry}:\n{log}")

    def figure(unit: str) -> int:
        found = re.search(rf"(\d+) {unit}", section)
        return int(found[1]) if found else 0

    spills = figure("bytes spill stores") + figure("bytes spill loads")
    used = figure("registers"), figure("bytes smem"), figure("bytes stack frame"), spills
    # CuPy drops the last byte, as if the binary were a C string.
    return Report(architecture, *used, ptx.decode().rstrip("\0"), cubin + b"\0")
