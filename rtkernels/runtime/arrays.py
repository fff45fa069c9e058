"""A framework-free view of someone else's memory, obtained through DLPack."""

from __future__ import annotations

import ctypes
from dataclasses import dataclass
from functools import lru_cache
from math import prod
from typing import Any

Shape = tuple[int, ...]

CPU = "cpu"
FLOATS = ("float16", "bfloat16", "float32", "float64")

_DLPACK_DTYPES = {
    **{(0, bits): f"int{bits}" for bits in (8, 16, 32, 64)},
    **{(1, bits): f"uint{bits}" for bits in (8, 16, 32, 64)},
    **{(2, bits): f"float{bits}" for bits in (16, 32, 64)},
    **{(5, bits): f"complex{bits}" for bits in (64, 128)},
    (4, 16): "bfloat16",
    (6, 8): "bool",
}
ITEMSIZE = {name: bits // 8 for (_, bits), name in _DLPACK_DTYPES.items()}

_HOST_DEVICES = (1, 3)  # ordinary and pinned memory
_CUDA_DEVICES = (2, 13)  # device and managed memory
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)
_capsule_is = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_IsValid", ctypes.pythonapi)
)


@lru_cache(maxsize=1024)
def dense_strides(shape: Shape) -> Shape:
    strides, step = [], 1
    for size in reversed(shape):
        strides.append(step)
        step *= size or 1
    return tuple(strides[::-1])


def compute_dtype(*dtypes: str) -> str:
    """The type that coordinates and sums are kept in."""
    return "float64" if "float64" in dtypes else "float32"


class Stream(int):
    """A CUDA stream's handle, marked so that it can be told from other numbers."""


@dataclass(slots=True, eq=False, repr=False)
class Array:
    """Strides count elements. `device` is "cpu" or "cuda:N". `owner` keeps the memory alive."""

    address: int
    shape: Shape
    strides: Shape
    dtype: str
    device: str = CPU
    owner: Any = None
    read_only: bool = False

    def __repr__(self) -> str:
        return f"Array({self.dtype}{list(self.shape)} on {self.device})"

    @property
    def size(self) -> int:
        return prod(self.shape)

    @property
    def itemsize(self) -> int:
        return ITEMSIZE[self.dtype]

    @property
    def contiguous(self) -> bool:
        if self.strides == dense_strides(self.shape):
            return True
        step = 1
        for size, stride in zip(self.shape[::-1], self.strides[::-1], strict=True):
            if stride != step and size != 1:
                return 0 in self.shape
            step *= size
        return True

    def view(self, shape: Shape, strides: Shape | None = None) -> Array:
        """The same first element under another shape, dense unless `strides` are given."""
        strides = dense_strides(shape) if strides is None else strides
        return Array(self.address, shape, strides, self.dtype, self.device, self.owner, self.read_only)

    def permute(self, *axes: int) -> Array:
        return self.view(tuple([self.shape[a] for a in axes]), tuple([self.strides[a] for a in axes]))

    def extent(self) -> tuple[int, int]:
        """The first byte and the one past the last."""
        if 0 in self.shape:
            return self.address, self.address
        first, last, itemsize = 0, 0, self.itemsize
        for axis, step in enumerate(self.strides):
            if step < 0:
                first += (self.shape[axis] - 1) * step
            else:
                last += (self.shape[axis] - 1) * step
        return self.address + first * itemsize, self.address + (last + 1) * itemsize

    def tolist(self) -> list[Any]:
        """The elements of a short CPU array, flat."""
        if self.dtype == "int64" and self.contiguous:
            return (ctypes.c_int64 * self.size).from_address(self.address)[:]
        return self.numpy().ravel().tolist()

    def numpy(self) -> Any:
        """A NumPy view of CPU memory. NumPy has no bfloat16, which comes as its uint16 bits."""
        import numpy as np

        dtype = np.dtype("uint16" if self.dtype == "bfloat16" else self.dtype)
        if not self.size:
            return np.empty(self.shape, dtype)
        first, end = self.extent()
        memory = np.asarray(_Bytes(self, first, end - first))
        strides = [stride * dtype.itemsize for stride in self.strides]
        return np.ndarray(self.shape, dtype, memory, self.address - first, strides)


class _Bytes:
    def __init__(self, owner: Array, address: int, count: int) -> None:
        self.owner = owner
        data = (address, owner.read_only)
        self.__array_interface__ = {"version": 3, "shape": (count,), "typestr": "|u1", "data": data}


def dlpack_device(place: int, index: int) -> str:
    """Our name for what `__dlpack_device__` returns."""
    if place in _HOST_DEVICES:
        return CPU
    if place in _CUDA_DEVICES:
        return f"cuda:{index}"
    raise ValueError(f"got an array on DLPack device type {int(place)}; expected CPU or CUDA memory")


class _DLTensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_size_t),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


class _DLManagedTensorVersioned(ctypes.Structure):
    _fields_ = (
        ("version", ctypes.c_uint32 * 2),
        ("manager_ctx", ctypes.c_void_p),
        ("deleter", ctypes.c_void_p),
        ("flags", ctypes.c_uint64),
        ("dl_tensor", _DLTensor),
    )


def _from_dl_tensor(tensor: _DLTensor, owner: Any, read_only: bool) -> Array:
    rank, steps, code, bits = tensor.ndim, tensor.strides, tensor.code, tensor.bits
    shape = tuple(tensor.shape[:rank])
    strides = tuple(steps[:rank]) if steps else dense_strides(shape)
    device = dlpack_device(tensor.device_type, tensor.device_id)
    dtype = _DLPACK_DTYPES.get((code, bits)) or f"DLPack type {code} of {bits} bits"
    return Array(tensor.data + tensor.byte_offset, shape, strides, dtype, device, owner, read_only)


def from_capsule(capsule: Any, owner: Any) -> Array:
    """Read an unversioned DLPack capsule. It is not consumed, so `owner` must hold the memory."""
    return _from_dl_tensor(_DLTensor.from_address(_capsule_pointer(capsule, b"dltensor")), owner, False)


def from_numpy(array: Any) -> Array:
    """NumPy's own export refuses bfloat16, and in older releases read-only arrays."""
    size = array.itemsize
    read_only = not array.flags.writeable
    if not array.dtype.isnative or any(stride % size for stride in array.strides):
        array, read_only = array.astype(array.dtype.newbyteorder("="), order="C"), True
    strides = tuple([stride // size for stride in array.strides])
    return Array(array.ctypes.data, array.shape, strides, array.dtype.name, CPU, array, read_only)


def from_dlpack(source: Any, stream: int | None = None) -> Array:
    """View any DLPack array. For CUDA memory, `stream` is the consumer's, as the protocol numbers it."""
    import numpy as np

    if isinstance(source, np.ndarray):
        return from_numpy(source)
    if not hasattr(source, "__dlpack__"):
        raise TypeError(f"got a {type(source).__name__}; expected an array that supports DLPack")
    try:
        capsule = source.__dlpack__(stream=stream, max_version=(1, 0))
    except TypeError:
        capsule = source.__dlpack__(stream=stream)
    if not _capsule_is(capsule, b"dltensor_versioned"):
        return from_capsule(capsule, (source, capsule))
    managed = _DLManagedTensorVersioned.from_address(_capsule_pointer(capsule, b"dltensor_versioned"))
    # Writing to a copy (flag 2) would be lost, so it counts as read-only (flag 1).
    return _from_dl_tensor(managed.dl_tensor, (source, capsule), bool(managed.flags & 3))
