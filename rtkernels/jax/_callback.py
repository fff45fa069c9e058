"""Runs our kernels on XLA's own buffers."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from rtkernels.ops.checks import Description
from rtkernels.runtime import cuda
from rtkernels.runtime.arrays import CPU, Array, from_dlpack
from rtkernels.runtime.host import CupyHost, Host, NumpyHost

try:
    import jax
    from jax.experimental.buffer_callback import buffer_callback
except ModuleNotFoundError as error:
    raise ImportError(f'rtkernels.jax needs the jax extra: pip install "rtkernels[jax]" ({error})') from error

Kernel = Callable[[Host, list[Array], list[Array]], None]  # host, outputs, inputs


def as_jax(name: str, array: Any) -> Any:
    if not isinstance(array, jax.Array | np.ndarray):
        raise TypeError(f"{name} is a {type(array).__name__}; expected a JAX or NumPy array")
    return jax.numpy.asarray(array)


def describe(array: Any) -> Description:
    """For checks while tracing. JAX itself keeps a call's arrays on one device."""
    return Description(array.shape, array.dtype.name, CPU)


def like(array: Any, shape: Sequence[int] | None = None) -> Any:
    return jax.ShapeDtypeStruct(array.shape if shape is None else shape, array.dtype)


@contextmanager
def _host(context: Any, device: str, route: str) -> Iterator[Host]:
    if device == CPU:
        yield NumpyHost(route)
    else:
        with cuda.using_stream(device, context.stream):
            yield CupyHost(device, route)


def run(kernel: Kernel, route: str, outputs: Sequence[Any], inputs: Sequence[Any]) -> list[Any]:
    """Arrays like `outputs`, which `kernel` fills when the computation runs."""

    def callback(context: Any, written: list[Any], *read: Any) -> None:
        targets, sources = ([from_dlpack(buffer) for buffer in buffers] for buffers in (written, read))
        with _host(context, targets[0].device, route) as host:
            kernel(host, targets, sources)

    # A mapped axis can't in general be folded into the batch: it may run over some of the inputs only.
    return buffer_callback(callback, list(outputs), vmap_method="sequential")(*inputs)


def differentiable(forward: Callable[..., Any], backward: Callable[..., Sequence[Any]]) -> Callable[..., Any]:
    """`forward(*inputs)`, whose inputs' gradients (or None) are `backward(grad_output, *inputs)`."""

    def refuse(*_: Any) -> None:
        raise NotImplementedError("rtkernels' operators have no second derivative")

    def once(function: Callable[..., Any]) -> Any:
        wrapped = jax.custom_jvp(function)
        wrapped.defjvp(refuse)
        return wrapped

    operator = jax.custom_vjp(forward)
    operator.defvjp(
        lambda *inputs: (operator(*inputs), inputs),
        lambda inputs, grad_output: tuple(once(backward)(grad_output, *inputs)),
    )
    return jax.jit(operator)  # or every eager call would compile its callback anew
