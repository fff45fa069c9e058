"""Lends torch's memory, stream and threads to the operators."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache

import torch
from torch import Tensor
from torch.utils.dlpack import to_dlpack

from rtkernels.ops.checks import Description
from rtkernels.runtime.arrays import CPU, ITEMSIZE, Array, Shape, dense_strides, from_capsule
from rtkernels.runtime.host import Host
from rtkernels.torch import memory, private

_DTYPES = {name: getattr(torch, name) for name in ITEMSIZE}
_FIRST_TENSOR_CORES = {"float16": (7, 0), "bfloat16": (8, 0)}  # compute capabilities
_NAMES = {dtype: name for name, dtype in _DTYPES.items()}


@cache
def gpu_of(device: str) -> int | None:
    return None if device == CPU else torch.device(device).index


def has_kernels(tensor: Tensor) -> bool:
    """ROCm's tensors call themselves CUDA's."""
    return tensor.is_cpu or tensor.is_meta or (tensor.is_cuda and torch.version.hip is None)


def view(tensor: Tensor) -> Array:
    """A capsule has no stream handshake: we launch on the stream that torch is using."""
    if type(tensor) is Tensor and tensor.is_cpu and (dtype := _NAMES.get(tensor.dtype)):  # in half the time
        return Array(tensor.data_ptr(), tuple(tensor.shape), tensor.stride(), dtype, CPU, tensor)
    return from_capsule(to_dlpack(tensor), tensor)


def tensor_of(array: Array) -> Tensor:
    """For arrays from `view` or `TorchHost.empty`, and views of them."""
    owner = array.owner
    return (
        owner
        if owner.shape == array.shape and owner.stride() == array.strides
        else owner.as_strided(array.shape, array.strides)
    )


def describe(tensor: Tensor) -> Description:
    dtype, strides = str(tensor.dtype).removeprefix("torch."), tensor.stride()
    return Description(tensor.shape, dtype, str(tensor.device), strides)


def new_like(tensor: Tensor, wanted: Description) -> Tensor:
    """Uninitialised, and fake if `tensor` is. A size of None is one that depends on the data."""
    shape = [torch.library.get_ctx().new_dynamic_size() if size is None else size for size in wanted.shape]
    if wanted.strides:
        return tensor.new_empty_strided(shape, wanted.strides, dtype=_DTYPES[wanted.dtype])
    return tensor.new_empty(shape, dtype=_DTYPES[wanted.dtype])


def place_in_owner(array: Array) -> tuple[Shape, Shape, int]:
    return array.shape, array.strides, (array.address - array.owner.data_ptr()) // array.itemsize


def multiply(accumulate: bool, places: Sequence[tuple[Shape, Shape, int]], *owners: Tensor) -> None:
    out, left, right = [
        x.as_strided(shape, strides, x.storage_offset() + skipped)
        for x, (shape, strides, skipped) in zip(owners, places, strict=True)
    ]
    # Both products write to `out`, so autocast leaves them alone.
    if left.dtype != out.dtype:
        # Torch has no mixed product on the CPU, nor once it is told to sum in float16.
        if out.is_cuda and not torch.backends.cuda.matmul.allow_fp16_accumulation:
            torch.baddbmm(out, left, right, out.dtype, beta=int(accumulate), out=out)
            return
        left, right = left.float(), right.float()
    out.baddbmm_(left, right, beta=int(accumulate))


@cache
def _has_mixed_product(gpu: int | None, dtype: str) -> bool:
    """Torch has it from 2.8 on."""
    if dtype not in _FIRST_TENSOR_CORES or "dtype_out" not in torch.ops.aten.baddbmm.overloads():
        return False
    return gpu is None or torch.cuda.get_device_capability(gpu) >= _FIRST_TENSOR_CORES[dtype]


def shorten(vector: Tensor, lengths: Tensor) -> None:
    vector.resize_(int(lengths[-1]))


class TorchHost(Host):
    __slots__ = ()

    def __init__(self, device: str, route: str) -> None:
        gpu = gpu_of(device)
        stream = 0 if gpu is None else private.current_stream(gpu)
        super().__init__(device, route, torch.get_num_threads(), stream, private.is_deterministic())

    def empty(self, shape: Shape, dtype: str, strides: Shape | None = None) -> Array:
        strides = strides or dense_strides(shape)
        tensor = memory.allocate(shape, strides, _DTYPES[dtype], gpu_of(self.device))
        return Array(tensor.data_ptr(), shape, strides, dtype, self.device, tensor)

    def _large_scratch(self, count: int, dtype: str) -> Array:
        tensor = memory.allocate((count,), (1,), _DTYPES[dtype], gpu_of(self.device), True)
        return Array(tensor.data_ptr(), (count,), (1,), dtype, self.device, tensor)

    def clear(self, array: Array) -> Array:
        array.owner.zero_()
        return array

    def shorten(self, array: Array, lengths: Array) -> Array:
        shorten(array.owner, lengths.owner)
        return array.view(tuple(array.owner.shape))

    def multiplies_halves(self, dtype: str) -> bool:
        """The emulator follows a GPU that does, so that it rounds alike."""
        return _has_mixed_product(gpu_of(self.device), dtype)

    def multiply(self, out: Array, left: Array, right: Array, accumulate: bool = False) -> None:
        multiply(accumulate, [*map(place_in_owner, (out, left, right))], out.owner, left.owner, right.owner)

    def copy(self, destination: Array, source: Array) -> None:
        tensor_of(destination).copy_(tensor_of(source))
