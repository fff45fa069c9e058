"""Runs an operator on XLA's own buffers, under `jit`, `grad`, `vmap` and `shard_map`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import lru_cache, partial
from typing import Any

import numpy as np

from rtkernels.ops.arguments import Args
from rtkernels.ops.checks import Description, flat_pairs
from rtkernels.ops.declaration import Backward, Operator, Settings
from rtkernels.runtime.arrays import CPU, from_dlpack
from rtkernels.runtime.cuda import gpu
from rtkernels.runtime.host import CupyHost, NumpyHost
from rtkernels.runtime.route import current, expect_block_open

try:
    import jax
    from jax.experimental.buffer_callback import buffer_callback
except ModuleNotFoundError as error:
    raise ImportError(f'rtkernels.jax needs the jax extra: pip install "rtkernels[jax]" ({error})') from error


def call(operator: Operator[Args], arguments: Args) -> Any:
    expect_block_open()
    return _call_on(current.route, operator, arguments)


def _call_on(route: str, operator: Operator[Args], arguments: Args) -> Any:
    settings, arrays = operator.split(arguments)
    arrays = [*map(_as_jax, operator.array_labels(settings), arrays)]
    results = _bound(operator, route, settings)(*_varying_with(arrays, arrays))
    return results[0] if operator.single else results


def array_or_integers(name: str, pairs: Any) -> tuple[Any, tuple[int, ...]]:
    # `jit` turns the numbers in a list argument into tracers too.
    if any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(pairs)):
        return jax.numpy.asarray(pairs), ()
    return None, flat_pairs(name, pairs.tolist() if isinstance(pairs, jax.Array) else pairs)


def _as_jax(name: str, array: Any) -> Any:
    if not isinstance(array, jax.Array | np.ndarray):
        raise TypeError(f"{name} is a {type(array).__name__}; expected a JAX or NumPy array")
    return jax.numpy.asarray(array)


def _describe(array: Any) -> Description:
    """For checks while tracing. JAX itself keeps a call's arrays on one device."""
    return Description(array.shape, array.dtype.name, CPU)


def _fit(gradient: Any, array: Any) -> Any:
    shape = (1,) * (gradient.ndim - array.ndim) + array.shape
    broadcast = tuple(axis for axis, size in enumerate(shape) if size == 1)
    return gradient.sum(broadcast).reshape(array.shape).astype(array.dtype)


def _varying_with(arrays: Sequence[Any], others: Sequence[Any]) -> list[Any]:
    """Under `shard_map`, marks the arrays as differing between devices wherever one of the others does."""
    if not jax.sharding.get_abstract_mesh().manual_axes:
        return list(arrays)
    true = jax.numpy.stack([jax.numpy.ones_like(x, bool, shape=()) for x in others]).all()
    return [jax.numpy.where(true, x, x) for x in arrays]


@lru_cache(maxsize=256)
def _bound(operator: Operator, route: str, settings: Settings) -> Callable[..., Any]:
    def callback(context: Any, written: list[Any], *read: Any) -> None:
        out, arrays = ([from_dlpack(buffer) for buffer in buffers] for buffers in (written, read))
        device = out[0].device
        with nullcontext() if device == CPU else gpu.using_stream(device, context.stream):
            host = NumpyHost(route) if device == CPU else CupyHost(device, route)
            operator.run(host, operator.join(settings, arrays), out=out)

    def forward(*arrays: Any) -> list[Any]:
        expected = operator.expected(settings, [*map(_describe, arrays)])
        outputs = [jax.ShapeDtypeStruct(x.shape, jax.numpy.dtype(x.dtype)) for x in expected]
        # A mapped axis can't in general be folded into the batch: it may run over some of the inputs only.
        return _varying_with(buffer_callback(callback, outputs, vmap_method="sequential")(*arrays), arrays)

    def backward(arrays: Sequence[Any], grad_outputs: Sequence[Any]) -> tuple[Any, ...]:
        needs = operator.with_gradient(settings)
        if operator.gradients and not needs:
            return (None,) * len(arrays)
        tools = Backward(partial(_call_on, route), _describe, needs, _fit, route)
        return tuple(operator.differentiate(tools, grad_outputs, settings, arrays))

    bound = jax.custom_vjp(forward)
    bound.defvjp(lambda *arrays: (bound(*arrays), arrays), backward)
    return jax.jit(bound)  # or every eager call would compile its callback anew
