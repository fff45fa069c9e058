"""Runs an operator on NumPy or CuPy arrays."""

from __future__ import annotations

from typing import Any

import numpy as np

from rtkernels.arrays.untraced import untraced
from rtkernels.ops.arguments import Args
from rtkernels.ops.checks import flat_pairs
from rtkernels.ops.declaration import Operator
from rtkernels.runtime import route
from rtkernels.runtime.arrays import CPU, Array, compute_dtype, from_dlpack, from_numpy
from rtkernels.runtime.host import CupyHost, NumpyHost


def _is_cupy(array: Any) -> bool:
    return "cupy" in [kind.__module__.partition(".")[0] for kind in type(array).__mro__]


def _view(name: str, array: Any) -> Array:
    if isinstance(array, np.ndarray):
        return from_numpy(array)
    if _is_cupy(array):
        return from_dlpack(array, stream=-1)  # no handshake: we launch on CuPy's own stream
    raise TypeError(
        f"{name} is a {type(array).__name__}; expected the inputs to be all torch tensors, all NumPy arrays "
        "or all CuPy arrays (for JAX, use rtkernels.jax)"
    )


def host_on(device: str) -> NumpyHost | CupyHost:
    route.expect_block_open()
    return NumpyHost(route.current.route) if device == CPU else CupyHost(device, route.current.route)


@untraced
def call(operator: Operator[Args], arguments: Args) -> Any:
    settings, arrays = operator.split(arguments)
    views = [*map(_view, operator.array_labels(settings), arrays)]
    host = host_on(views[0].device)
    results = [*map(host.native, operator.run(host, operator.join(settings, views)))]
    return results[0] if operator.single else results


@untraced
def array_or_integers(name: str, pairs: Any) -> tuple[Any, tuple[int, ...]]:
    is_array = isinstance(pairs, np.ndarray) or _is_cupy(pairs)
    return (pairs, ()) if is_array else (None, flat_pairs(name, pairs))


@untraced
def kept_rows(boxes: Any, scores: Any, keep: Any) -> Any:
    dtypes = boxes.dtype.name, scores.dtype.name
    host = host_on(_view("keep", keep).device)
    dtype = dtypes[0] if dtypes[0] == dtypes[1] else compute_dtype(*dtypes)
    rows = host.native(host.empty((len(keep), boxes.shape[1] + 1), dtype))
    rows[:, :-1], rows[:, -1] = boxes[keep], scores[keep]
    return rows
