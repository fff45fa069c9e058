"""Loads a torch extension from its C++ and CUDA source, with NVRTC as the only compiler.

`load` and `load_inline` take the arguments of their namesakes in `torch.utils.cpp_extension`.
docs/extensions.md says what a source may use, and how the modules here fit together.
"""

from __future__ import annotations

import json
import os
from collections.abc import Mapping, Sequence
from types import ModuleType

from rtkernels.cpp_extension.loading import load_recipe
from rtkernels.cpp_extension.recipe import Recipe

__all__ = ["load", "load_inline"]

_Path = str | os.PathLike[str]
_Texts = str | Sequence[str] | None


def _listed(given: _Path | Sequence[_Path] | None) -> tuple[str, ...]:
    return tuple(os.fspath(x) for x in ([given] if isinstance(given, str | os.PathLike) else given or ()))


def _refuse(**unsupported: object) -> None:
    for name, value in unsupported.items():
        if value:
            raise ValueError(f"{name} is not supported: rtkernels loads C++ and CUDA sources into Python")


def load(
    name: str,
    sources: _Path | Sequence[_Path],
    extra_cflags: _Texts = None,
    extra_cuda_cflags: _Texts = None,
    extra_sycl_cflags: _Texts = None,
    extra_ldflags: _Texts = None,
    extra_include_paths: Sequence[_Path] | None = None,
    build_directory: _Path | None = None,
    verbose: bool = False,
    with_cuda: bool | None = None,
    with_sycl: bool | None = None,
    is_python_module: bool = True,
    is_standalone: bool = False,
    keep_intermediates: bool = True,
) -> ModuleType:
    """Compiles `sources`, or finds them in the cache, and gives the module that they define.

    Its functions take CUDA or CPU tensors. Of the flags, those that change what a source means are used:
    `-D`, `-U`, `-I`, `-std`, `--use_fast_math` and its parts. Nothing is linked or written beside the
    sources, so `extra_ldflags`, `build_directory` and the other arguments about the build have no effect.
    """
    _refuse(with_sycl=with_sycl, is_standalone=is_standalone)
    flags = _listed(extra_cflags), _listed(extra_cuda_cflags), _listed(extra_include_paths)
    return load_recipe(Recipe(name, _listed(sources), *flags), verbose)


def load_inline(
    name: str,
    cpp_sources: _Texts,
    cuda_sources: _Texts = None,
    sycl_sources: _Texts = None,
    functions: str | Sequence[str] | Mapping[str, str] | None = None,
    extra_cflags: _Texts = None,
    extra_cuda_cflags: _Texts = None,
    extra_sycl_cflags: _Texts = None,
    extra_ldflags: _Texts = None,
    extra_include_paths: Sequence[_Path] | None = None,
    build_directory: _Path | None = None,
    verbose: bool = False,
    with_cuda: bool | None = None,
    with_sycl: bool | None = None,
    is_python_module: bool = True,
    with_pytorch_error_handling: bool = True,
    keep_intermediates: bool = True,
    use_pch: bool = False,
    no_implicit_headers: bool = False,
) -> ModuleType:
    """As `load`, for sources that are strings. They become `main.cpp` and `cuda.cu`, and include torch.

    `functions` names those to bind, or maps each name to its docstring. Without it, a source must have its
    own `PYBIND11_MODULE` or `TORCH_LIBRARY`.
    """
    _refuse(with_sycl=with_sycl, sycl_sources=sycl_sources)
    lines = [*_listed(cpp_sources)]
    if functions is not None:
        docs = functions if isinstance(functions, Mapping) else {each: each for each in _listed(functions)}
        bound = (
            f'm.def("{each}", {each}, {json.dumps(doc, ensure_ascii=False)});' for each, doc in docs.items()
        )
        lines += ["PYBIND11_MODULE(TORCH_EXTENSION_NAME, m) {", *bound, "}"]
    texts = {"main.cpp": "\n".join(lines)}
    if cuda_sources:
        texts["cuda.cu"] = "\n".join(_listed(cuda_sources))
    flags = _listed(extra_cflags), _listed(extra_cuda_cflags), _listed(extra_include_paths)
    return load_recipe(Recipe(name, tuple(texts), *flags, texts=texts), verbose)
