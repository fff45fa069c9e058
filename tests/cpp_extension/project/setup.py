"""Insists on a GPU and a toolkit in each of the ways that real projects do."""

import os
import subprocess

import torch
from setuptools import setup
from torch.utils.cpp_extension import CUDA_HOME, BuildExtension, CUDAExtension

assert torch.cuda.is_available() and os.environ["FORCE_CUDA"] == "1"
assert b"release" in subprocess.check_output([f"{CUDA_HOME}/bin/nvcc", "-V"])
architecture = "-gencode=arch=compute_{0}{1},code=sm_{0}{1}".format(*torch.cuda.get_device_capability())

setup(
    name="tiny",
    version="1.0",
    packages=["tiny"],
    ext_modules=[
        CUDAExtension(
            "tiny._C",
            ["csrc/bind.cpp", "csrc/scale.cu"],
            include_dirs=[os.path.abspath("csrc/include")],
            define_macros=[("GREETING", '"it\'s me"')],
            extra_compile_args={"cxx": ["-O2"], "nvcc": [architecture, "-DOFFSET=1", "-include", "factor.h"]},
        )
    ],
    cmdclass={"build_ext": BuildExtension.with_options(use_ninja=False)},
)
