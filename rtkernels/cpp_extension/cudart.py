"""Python's half of CUDA's runtime. Memory is torch's, so copies are ordered on torch's current stream."""

from __future__ import annotations

import ctypes
import os
from typing import Any

import torch
from torch import Tensor

from rtkernels.cpp_extension import aten, gpu
from rtkernels.cpp_extension.extension import Extension, service
from rtkernels.cpp_extension.wire import Options
from rtkernels.runtime import ptx
from rtkernels.runtime.errors import KernelFault, Unsupported

# What the CPU says of itself, by the numbers of `cudaDeviceAttr`. The limits are those of an H100.
_ATTRIBUTES_OF_THE_CPU = {
    **{1: 1024, 2: 1024, 3: 1024, 4: 64},  # threads in a block, and along each axis
    **{5: 2**31 - 1, 6: 65535, 7: 65535},  # blocks along each axis
    **{8: 48 << 10, 81: ptx.MOST_SHARED_BYTES + 1024, 97: ptx.MOST_SHARED_BYTES},  # shared memory
    **{9: 64 << 10, 38: 1 << 20},  # constant memory, and the second cache
    **{12: 65536, 82: 65536},  # registers
    **{10: 32, 39: 2048, 106: 32},  # a warp, and a multiprocessor's threads and blocks
    **{16: os.cpu_count() or 1, 75: 9, 76: 0},  # multiprocessors, and the compute capability
    **{13: 1_000_000, 14: 512, 41: 1, 95: 0},  # kilohertz, alignment, unified addresses, cooperative launches
}


def _owner(extension: Extension, address: int) -> tuple[ptx.Region, Tensor] | None:
    """Of the tensors and allocations that hold this address, the one that reaches furthest."""
    owners = [(each.region, each.item) for each in extension.held.records.values() if each.region]
    owners += [(each.region, each.content) for each in extension.memory.blocks.values()]
    return max((x for x in owners if x[0].begin <= address < x[0].end), key=lambda x: x[0].end, default=None)


def bytes_at(extension: Extension, address: int, count: int) -> Tensor:
    """C++ has checked an address that belongs to no tensor or allocation."""
    if not (owner := _owner(extension, address)):
        return torch.frombuffer((ctypes.c_char * count).from_address(address), dtype=torch.uint8)
    region, tensor = owner
    if address + count > region.end:
        raise KernelFault(
            f"an access of {count} bytes runs {address + count - region.end} past the end of {region.name}"
        )
    storage = tensor.untyped_storage()
    return tensor.new_empty(0, dtype=torch.uint8).set_(storage, address - storage.data_ptr(), (count,), (1,))


@service
def knows_address(extension: Extension, address: int) -> bool:
    return _owner(extension, address) is not None


@service
def allocate(extension: Extension, count: int, pinned: bool) -> int:
    if not count:
        return 0
    device = extension.device()
    if pinned:
        content = torch.empty(count, dtype=torch.uint8, device="cpu", pin_memory=device.type == "cuda")
    else:
        content = torch.empty(count, dtype=torch.uint8, device=device)
    return extension.memory.for_device(content)


@service
def release(extension: Extension, address: int) -> None:
    if address:
        block = extension.memory.blocks.get(address)
        if block and block.content.is_cpu:  # a kernel may still be using pinned memory
            synchronize(extension)
        extension.memory.free(address)


@service
def copy_rows(
    extension: Extension, to: int, to_pitch: int, source: int, pitch: int, width: int, height: int
) -> None:
    def rows(address: int, step: int) -> Tensor:
        return bytes_at(extension, address, (height - 1) * step + width).as_strided(
            (height, width), (step, 1)
        )

    if to != source:
        rows(to, to_pitch).copy_(rows(source, pitch))


@service
def fill_bytes(extension: Extension, address: int, byte: int, count: int) -> None:
    if count:
        bytes_at(extension, address, count).fill_(byte)


@service
def from_blob(
    extension: Extension, address: int, count: int, sizes: Any, strides: Any, options: Options
) -> Tensor:
    dtype, device = options.dtype or torch.get_default_dtype(), aten.device_for(extension, options)
    if not count:
        return torch.empty(sizes, dtype=dtype, device=device)
    return bytes_at(extension, address, count).view(dtype).as_strided(sizes, strides)


@service
def variable_on_device(extension: Extension, address: int) -> int:
    if (index := extension.device().index) is None:
        return address
    name, region = extension.program.variable_at(address)
    content = extension.launcher.on_gpus.variable(name, index)
    if content.data_ptr() not in extension.memory.blocks:
        extension.memory.for_device(content, region.name)
    return content.data_ptr() + address - region.begin


@service
def parameter_layout(extension: Extension, kernel: int) -> list[int]:
    return [x for pair in extension.program.parameters(extension.program.function_at(kernel)) for x in pair]


@service
def synchronize(extension: Extension) -> None:
    """Only the current stream has our work, and while a graph is captured there is none to wait for."""
    if extension.gpu not in (None, -1) and not torch.cuda.is_current_stream_capturing():
        torch.cuda.current_stream(extension.gpu).synchronize()


@service
def device_number(extension: Extension) -> int:
    """0 for the CPU, and from 1 on for the GPUs."""
    return 0 if (index := extension.device().index) is None else index + 1


@service
def device_index(extension: Extension) -> int:
    return extension.device().index or 0


@service
def device_count(_: Extension) -> int:
    return gpu.count() or 1


@service
def device_name(extension: Extension) -> str:
    return "CPU" if (index := extension.device().index) is None else torch.cuda.get_device_name(index)


@service
def device_attribute(extension: Extension, number: int) -> int:
    if (index := extension.device().index) is not None:
        return gpu.attribute(number, index)
    if number not in _ATTRIBUTES_OF_THE_CPU:
        raise Unsupported(f"the CPU has no value for the cudaDeviceAttr numbered {number}")
    return _ATTRIBUTES_OF_THE_CPU[number]


@service
def memory_sizes(extension: Extension) -> tuple[int, int]:
    """Free and total. The CPU claims 8 GiB, since sources only size their batches by it."""
    return (
        (8 << 30, 8 << 30) if (index := extension.device().index) is None else torch.cuda.mem_get_info(index)
    )


@service
def run_algorithm(
    extension: Extension, name: str, source: int, result: int, count: int, dtype: torch.dtype
) -> None:
    """The two steps of CUB's and Thrust's algorithms that torch does better than a simple kernel."""
    extension.has_effects = True
    items = bytes_at(extension, source, count * dtype.itemsize).view(dtype)
    answer = torch.argsort(items, stable=True) if name == "argsort" else torch.cumsum(items, 0, dtype=dtype)
    bytes_at(extension, result, answer.nbytes).view(answer.dtype).copy_(answer)
