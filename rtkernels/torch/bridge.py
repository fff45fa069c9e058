"""Lends torch's memory, stream and threads to the operators, and registers them."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.utils.dlpack import to_dlpack

from rtkernels.ops.checks import Description
from rtkernels.runtime.arrays import CPU, ITEMSIZE, Array, Shape, dense_strides, from_capsule
from rtkernels.runtime.host import Host
from rtkernels.torch import memory
from rtkernels.torch.export import joining_onnx_export

library = torch.library.Library("rtkernels", "FRAGMENT")

_DTYPES = {name: getattr(torch, name) for name in ITEMSIZE}


@cache
def gpu_of(device: str) -> int | None:
    return None if device == CPU else torch.device(device).index


def _public_stream(index: int) -> int:
    return torch.cuda.current_stream(index).cuda_stream


# The private getter, which Triton and Inductor use too, saves several microseconds a call.
current_stream = getattr(torch._C, "_cuda_getCurrentRawStream", _public_stream)


def view(tensor: Tensor) -> Array:
    """Through a capsule, which has no stream handshake: we launch on the stream that torch is using."""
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
    return Description(tensor.shape, str(tensor.dtype).removeprefix("torch."), str(tensor.device))


class TorchHost(Host):
    __slots__ = ()

    def __init__(self, device: str, route: str) -> None:
        gpu = gpu_of(device)
        stream = 0 if gpu is None else current_stream(gpu)
        super().__init__(
            device, route, torch.get_num_threads(), stream, torch.are_deterministic_algorithms_enabled()
        )

    def empty(self, shape: Shape, dtype: str, strides: Shape | None = None) -> Array:
        strides = strides or dense_strides(shape)
        tensor = memory.allocate(shape, strides, _DTYPES[dtype], gpu_of(self.device))
        return Array(tensor.data_ptr(), shape, strides, dtype, self.device, tensor)

    def zeros(self, shape: Shape, dtype: str, strides: Shape | None = None) -> Array:
        array = self.empty(shape, dtype, strides)
        array.owner.zero_()
        return array

    def copy(self, destination: Array, source: Array) -> None:
        tensor_of(destination).copy_(tensor_of(source))


def _no_second_derivative(*_: Any) -> NoReturn:
    raise NotImplementedError(
        'the kernels have no second derivative; run the forward pass under rtkernels.backend("reference")'
    )


def hidden_from_dynamo(kernel: Callable[..., Any]) -> Callable[..., Any]:
    """After a graph break, dynamo would trace into the kernel, and free arrays known only by their address.

    `torch.compiler.disable` does this too, but imports dynamo, which takes seconds, and slows every call.
    """
    frames = torch._C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(kernel.__code__, frames._FrameExecStrategy(skip, skip))
    return kernel


def register(
    schema: str,
    kernel: Callable[..., Any],
    fake: Callable[..., Any],
    backward: Callable[..., Any] | None = _no_second_derivative,
    setup_context: Callable[..., None] | None = None,
) -> Any:
    """Defines `rtkernels::name` for CPU and CUDA. Without `backward`, differentiating it is an error.

    `backward=None` is for integer results, and spares each call autograd's Python layer.
    """
    name = library.define(schema, tags=(torch.Tag.needs_exact_strides, torch.Tag.pt2_compliant_tag))
    hidden_from_dynamo(kernel)
    for key in ("CPU", "CUDA"):
        library.impl(name, kernel, key)
    torch.library.register_fake(f"rtkernels::{name}", joining_onnx_export(fake), lib=library)
    if backward is None:
        library.impl(name, torch.library.fallthrough_kernel, "Autograd")
    else:
        torch.library.register_autograd(
            f"rtkernels::{name}", backward, setup_context=setup_context, lib=library
        )
    return getattr(torch.ops.rtkernels, name).default
