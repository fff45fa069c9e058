"""A kernel whose parameter types are those that the compiler gives it."""

from __future__ import annotations

import re
import struct
from collections.abc import Sequence

import numpy as np

from rtkernels.lab._declarations import Declared
from rtkernels.lab._tokens import stored_text
from rtkernels.runtime.arrays import ITEMSIZE
from rtkernels.runtime.cuda.launch import CudaKernel
from rtkernels.runtime.cuda.source import C_TYPES, Parameter
from rtkernels.runtime.route import Overrides

_LONG_BITS = 8 * struct.calcsize("l")  # NVRTC follows the host, so 32 on Windows
# By the compiler's spelling.
_NUMBERS = {c_type: dtype for dtype, c_type in C_TYPES.items()} | {
    "__nv_bool": "bool",
    "char": "int8",
    "long": f"int{_LONG_BITS}",
    "unsigned long": f"uint{_LONG_BITS}",
}
_PAIRS = {"__half2": "float16", "__nv_bfloat162": "bfloat16"}
_VECTOR = re.compile(r"(u?)(char|short|int|long|longlong|float|double)([1-4])(?:_16a|_32a)?")
_COMPLEX = re.compile(r"(?:.*::)?complex<(float|double)>")
COMPLEX_OF = {"float32": "complex64", "float64": "complex128"}
REAL_OF = {whole: part for part, whole in COMPLEX_OF.items()}

_PASSED = re.compile(r"rtkernels::lab::Passed<(.*?), (\d+), (\d+)>(?=, rtkernels::lab::Passed<| ?>\])")
_POINTER = re.compile(r"([^*]+?) ?(?:\*|\(\*\)(?:\[\d+\])+)")
_ACCESSOR = re.compile(r"at::GenericPackedTensorAccessor<(.+), (\d+)U\w*, [\w:]+, ([\w ]+)>")
_LIST = re.compile(r"List<(.+), (\d+)\w*>")  # of our common.cuh
_MOST_ALIGNMENT = 32


def _elements(c_type: str) -> tuple[str, int] | None:
    """The dtype and count of the numbers that make up a type."""
    if c_type in _NUMBERS:
        return _NUMBERS[c_type], 1
    if c_type in _PAIRS:
        return _PAIRS[c_type], 2
    if found := _COMPLEX.fullmatch(c_type):
        return COMPLEX_OF[_NUMBERS[found[1]]], 1
    if found := _VECTOR.fullmatch("uint3" if c_type == "dim3" else c_type):
        return found[1] + _NUMBERS[found[2].replace("longlong", "long long")], int(found[3])
    return None


def _array(name: str, pointee: str) -> Parameter | None:
    const = "const" in pointee.split()
    c_type = re.sub(r"\b(const|volatile) ", "", pointee)
    if c_type == "void":
        return Parameter(name, None, True, const, None)
    if not (elements := _elements(c_type)):
        return None
    dtype, count = elements
    size = ITEMSIZE[dtype] * count
    # Plain char is signed on x86 and not on Arm; cuComplex is float2.
    also = "uint8" if c_type == "char" else COMPLEX_OF.get(dtype) if count == 2 else None
    return Parameter(name, dtype, True, const, None, min(size & -size, _MOST_ALIGNMENT), also)


def _parameter(declared: Declared, c_type: str, size: int, alignment: int) -> Parameter | None:
    if found := _POINTER.fullmatch(c_type):
        return _array(declared.name, found[1])
    if found := _ACCESSOR.fullmatch(c_type):
        array = _array(declared.name, found[1])
        if not array or _elements(found[1].removeprefix("const ")) != (array.dtype, 1):
            return None
        const = array.const or declared.const
        return array._replace(const=const, rank=int(found[2]), index_dtype=_NUMBERS[found[3]])
    listed = _LIST.fullmatch(c_type)
    if not (elements := _elements(listed[1] if listed else c_type)):
        return None
    dtype, count = elements[0], int(listed[2]) if listed else elements[1]
    if ITEMSIZE[dtype] * count != size:
        return None
    return Parameter(declared.name, dtype, False, False, count if listed or count > 1 else None, alignment)


def is_number_type(c_type: str) -> bool:
    """As a user might write it, in a template's arguments."""
    bare = c_type.replace(" ", "").rpartition("::")[2]
    usual = re.fullmatch(r"u?int\d+_t|size_t|unsigned|half|nv_bfloat16", bare)
    return bool(usual or _elements(c_type) or _elements(bare))


def dtype_name(dtype: object) -> str:
    """Of a torch or NumPy dtype."""
    name = str(dtype).removeprefix("torch.")
    return name if name in ITEMSIZE else np.dtype(dtype).name  # type: ignore[call-overload]


class CompiledKernel(CudaKernel):
    """Compiled to PTX at once. `expression` names it in C++, and `entry` in messages.

    Unless it is `instantiated`, a template's body is not compiled, and only `parameters` is of use.
    """

    shared_bytes_unasked = 0  # its static shared memory, which we do not know, counts against the 48 KB

    def __init__(
        self,
        text: str,
        entry: str,
        expression: str,
        declared: Sequence[Declared],
        architecture: int,
        instantiated: bool = True,
    ) -> None:
        super().__init__("main.cu", entry, {}, Overrides({"main.cu": ""}))
        self.names = (expression,) if instantiated else ()
        self.text = (
            f'#include <rtkernels/signature.h>\n{text}\n#line 1 "signature"\n'
            f"__device__ ::rtkernels::lab::Signature<decltype(&{expression})> rtkernels_signature0;\n"
        )
        passed = _PASSED.findall(stored_text(self.ptx(architecture).ptx, "rtkernels_signature"))
        if len(passed) != len(declared):
            raise TypeError(
                f"{entry} has {len(passed)} parameters, but {len(declared)} names were found for them; "
                "a parameter pack, or a #define among the parameters, cannot be followed"
            )
        parameters = []
        for own, (c_type, size, alignment) in zip(declared, passed, strict=True):
            if not (parameter := _parameter(own, c_type, int(size), int(alignment))):
                raise TypeError(
                    f"{entry}: cannot pass `{own}`, a {c_type}; expected a number, a vector such as float3, "
                    "a pointer to either, or a PackedTensorAccessor of numbers"
                )
            parameters.append(parameter)
        self.parameters = tuple(parameters)
