"""Who answers `torch.utils.cpp_extension.load` and `load_inline` under `install()`."""

import shutil
from pathlib import Path

import pytest
import torch
from torch.utils import cpp_extension

from rtkernels.compat import _install
from rtkernels.cpp_extension import gpu

CSRC = Path(__file__).parent / "project/csrc"


@pytest.fixture
def hook(monkeypatch):
    """Does to torch what `install()` does, until the test ends."""
    for name in ("load", "load_inline"):
        monkeypatch.setattr(cpp_extension, name, getattr(cpp_extension, name))
    monkeypatch.setattr(cpp_extension, "_jit_compile", lambda *args, **kwargs: "torch's")

    def run(force=False):
        finder = _install._Finder()
        finder.force = force
        finder.step_after(cpp_extension.__name__)(cpp_extension)

    return run


def test_cuda_is_ours_without_a_toolkit(hook, monkeypatch):
    monkeypatch.setattr(cpp_extension, "CUDA_HOME", None)
    hook()
    sources = [str(CSRC / "bind.cpp"), str(CSRC / "scale.cu")]
    flags = ['-DGREETING=\\"hello\\"'], ["-DOFFSET=2", "-DFACTOR=5"]
    module = cpp_extension.load("at_run_time", sources, *flags, extra_include_paths=[str(CSRC / "include")])
    assert module.scale(torch.arange(3.0)).tolist() == [2, 7, 12]


@pytest.mark.parametrize(
    ("programs", "gpus", "force", "has_cuda", "builder"),
    [
        ("ninja c++ nvcc", 1, False, True, "torch's"),
        ("ninja c++ nvcc", 1, True, True, "ours"),
        ("ninja c++ nvcc", 0, False, True, "ours"),
        ("ninja c++", 1, False, True, "ours"),
        ("ninja c++", 0, False, False, "torch's"),
        ("c++", 0, False, False, "ours"),
    ],
)
def test_torch_keeps_what_it_can_build(hook, monkeypatch, tmp_path, programs, gpus, force, has_cuda, builder):
    monkeypatch.setattr(shutil, "which", lambda name, path=None: name in programs.split())
    monkeypatch.setattr(cpp_extension, "get_cxx_compiler", lambda: "c++")
    monkeypatch.setattr(cpp_extension, "CUDA_HOME", str(tmp_path))
    monkeypatch.setattr(gpu, "count", lambda: gpus)
    monkeypatch.setattr("rtkernels.cpp_extension.load_recipe", lambda *args: "ours")
    hook()
    hook(force)
    assert cpp_extension.load_inline("x", "", "// CUDA" * has_cuda, build_directory=str(tmp_path)) == builder
    assert cpp_extension.load("x", "x.cu" if has_cuda else "x.cpp", build_directory=str(tmp_path)) == builder
