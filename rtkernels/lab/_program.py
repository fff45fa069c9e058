"""A user's CUDA source as it was saved: the kernels in it, and what it needs around it to compile."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TypeVar

from rtkernels.lab._compiled import CompiledKernel
from rtkernels.lab._declarations import Declaration, Declared, aliases_in, kernels_in
from rtkernels.lab._resources import usual_architecture
from rtkernels.lab._sources import by_file, explained
from rtkernels.lab._tokens import preprocessed
from rtkernels.runtime.cuda import nvrtc
from rtkernels.runtime.cuda.source import assemble
from rtkernels.runtime.errors import CompileError

_Result = TypeVar("_Result")

FILE = "kernel.cu"
GENERIC = "scalar_t"
_PRELUDE = "#include <rtkernels/prelude.h>\n"
_TORCHS_HEADER = re.compile(r'#\s*include\s*[<"](?:torch|ATen|c10)/[\w/.]+[>"]')
# A source that has one of these words gets the header unasked.
_HEADERS = {
    "half": "cuda_fp16.h",
    "bfloat16": "cuda_bf16.h",
    "PackedTensorAccessor": "ATen/core/TensorAccessor.h",
    "cuda::std::complex": "cuda/std/complex",
}


def _for_nvrtc(text: str) -> str:
    """Of all that torch's headers hold, a kernel gets the accessors; the rest is mostly for host code."""
    text = text.removeprefix("\ufeff").replace("\r\n", "\n")
    return _TORCHS_HEADER.sub("#include <ATen/core/TensorAccessor.h>", text)


def _with_own_headers(source: str) -> dict[str, str]:
    """The user's files are read now, and so are part of the text by which compiled code is cached."""
    files, unread = {FILE: source}, [(source, Path())]
    for text, folder in unread:
        for name in re.findall(r'^\s*#\s*include\s+"([^"]+)"', text, re.MULTILINE):
            if name not in files and (path := folder / name).is_file():
                files[name] = _for_nvrtc(path.read_text(encoding="utf-8", errors="replace"))
                unread.append((files[name], path.parent))
    return files


def _includes_for(text: str) -> str:
    return "".join(f"#include <{header}>\n" for word, header in _HEADERS.items() if word in text)


def _first_to_compile(texts: Sequence[str], compile: Callable[[str], _Result]) -> _Result:
    """If none does, the error is the first one's."""
    errors = []
    for text in texts:
        try:
            return compile(text)
        except CompileError as error:
            errors.append(error)
    raise errors[0]


class Program:
    """The source with its macros.

    Attributes:
        kernels: those that the preprocessor leaves.
        files: the user's text by file name, from which errors quote.
        generic_names: `scalar_t` and its aliases, if the source leaves it to us to define.
    """

    def __init__(self, source: str, macros: Mapping[str, object]) -> None:
        sources = _with_own_headers(_for_nvrtc(source))
        self.files, self._architecture = sources | by_file(sources[FILE], FILE), usual_architecture()
        self._code = self._body = assemble(FILE, macros, sources)
        # A macro named N would break the headers that we add, but __CUDA_NO_HALF_OPERATORS__ is for them.
        self._switches = assemble("", {k: v for k, v in macros.items() if k[0] == "_"}, {"": ""})
        self.generic_names = {GENERIC}
        try:
            headers = self._switches + _PRELUDE + _includes_for(self._body)
            self._code = preprocessed(self._body, self._architecture, headers)
        except CompileError as error:
            self.expect_to_compile()  # whose message is about the text as the user wrote it
            raise explained(error, self.files) from None
        self.kernels = kernels_in(self._code)
        for scope, alias in aliases_in(self._code):
            if alias.name == GENERIC and not scope:
                self.generic_names.clear()
            elif self.generic_names & set(alias.type):
                self.generic_names.add(alias.name)
        if GENERIC not in self._code:
            self.generic_names.clear()

    def _texts(self, generic_type: str, expression: str) -> list[str]:
        """With the prelude, and then without, for a source that has its own `int64_t` or `INFINITY`."""
        includes = _includes_for(f"{self._code} {generic_type} {expression}")
        alias = f"using {GENERIC} = {generic_type};\n" if self.generic_names else ""
        return [f"{self._switches}{prelude}{includes}{alias}{self._body}" for prelude in (_PRELUDE, "")]

    def expect_to_compile(self) -> None:
        """For a source that has no kernel to compile."""
        options = [*nvrtc.KERNEL_OPTIONS, f"-arch=compute_{self._architecture}"]
        try:
            _first_to_compile(self._texts("float", ""), lambda x: nvrtc.cached_ptx(x, "main.cu", options))
        except CompileError as error:
            raise explained(error, self.files) from None

    def compile(
        self, entry: str, expression: str, declared: Sequence[Declared], generic_type: str, instantiated: bool
    ) -> CompiledKernel:
        return _first_to_compile(
            self._texts(generic_type, expression),
            lambda text: CompiledKernel(text, entry, expression, declared, self._architecture, instantiated),
        )

    def find(self, name: str | None) -> Declaration:
        """`name` may leave out namespaces. Without one, the source must have one kernel."""
        wanted = name and name.partition("<")[0].strip()
        exact = [k for k in self.kernels if k.name == wanted]
        found = exact or [k for k in self.kernels if not wanted or k.name.endswith(f"::{wanted}")]
        if len(found) == 1:
            return found[0]
        if len({kernel.name for kernel in found}) == 1:
            raise ValueError(
                f"{found[0].name} is overloaded; give each kernel its own name, or use a template"
            )
        if not found:
            self.expect_to_compile()
        defined = ", ".join(kernel.name for kernel in self.kernels) or "no `__global__ void` function"
        expected = name if name and not found else "one kernel, or a name to choose"
        raise ValueError(f"the source defines {defined}; expected {expected}")
