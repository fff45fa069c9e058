"""Finds NVRTC and the headers that go with it. Neither needs a GPU, a driver or CuPy."""

from __future__ import annotations

import ctypes
import sys
from functools import cache
from importlib.util import find_spec
from pathlib import Path

from rtkernels.runtime import forks
from rtkernels.runtime.cuda.source import CUDA_SRC

OWN_HEADERS = CUDA_SRC / "include"


class NoCompiler(RuntimeError):
    """NVRTC is not installed, or does not exist for this system."""


@cache
def _library_path() -> str:
    """CuPy asks the same finder, so both get the NVRTC that torch has already loaded, if there is one."""
    if sys.platform == "darwin":
        raise NoCompiler(
            "CUDA source cannot be compiled on macOS, for which NVIDIA makes no NVRTC. The built-in "
            "operators need none. For your own kernels, use a Linux container."
        )
    try:
        from cuda.pathfinder import load_nvidia_dynamic_lib

        with forks.postponed:
            return str(load_nvidia_dynamic_lib("nvrtc").abs_path)
    except (ImportError, RuntimeError) as error:
        raise NoCompiler(
            "compiling CUDA source needs NVRTC, which rtkernels' `lab` extra brings: run "
            f'`pip install ".[lab]"` in its checkout. ({str(error).splitlines()[0]})'
        ) from error


@cache
def library() -> ctypes.CDLL:
    return ctypes.CDLL(_library_path())


@cache
def cuda_headers() -> tuple[str, ...]:
    """CUDA's own folders. Where the wheels of CUDA 12 and 13 are both installed, only NVRTC's own will do."""
    packages = (library_path := Path(_library_path())).parents[2]
    from cuda.pathfinder import find_nvidia_header_directory

    of_cuda_12 = [packages / name / "include" for name in ("cuda_runtime", "cuda_nvcc")]
    is_cuda_12 = library_path.parents[1].name == "cuda_nvrtc" and of_cuda_12[0].is_dir()
    found = of_cuda_12 if is_cuda_12 else [find_nvidia_header_directory("cudart")]
    return tuple(str(folder) for folder in found if folder and Path(folder).is_dir())


@cache
def include_folders() -> tuple[str, ...]:
    """All that a source may include: our C and C++ libraries, CUDA's headers, CUB, and CuPy's own."""
    folders = [str(OWN_HEADERS), *cuda_headers()]
    from cuda.pathfinder import find_nvidia_header_directory

    if cccl := find_nvidia_header_directory("cccl"):
        folders.append(cccl)
    if (cupy := find_spec("cupy")) and cupy.origin:
        bundled = Path(cupy.origin).parent / "_core" / "include"
        folders += map(str, [bundled, *sorted(filter(Path.is_dir, bundled.glob("cupy/_cccl/*")))])
    return tuple(dict.fromkeys(folders))
