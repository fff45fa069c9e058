"""What each operator's plain_form.py shares. Those run a user's function in place of a CPU pass.

The function sees one plain form of its operator, as NumPy arrays of float32 or float64. Other forms and half
types are brought to that form, so that a whole model can use the function.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from rtkernels.runtime.arrays import Array
from rtkernels.runtime.host import Host

Function = Callable[..., Any]


class PlainForm(NamedTuple):
    replaces: str  # the pass
    adapter: Function  # takes the user's function, and then what the pass takes
    parameters: str  # of the user's function
    # Whether the form can express this call, from the pass's argument after the host.
    serves: Callable[[Any], bool] = lambda inputs: True


def read(host: Host, array: Array, dtype: str) -> Any:
    """As a contiguous NumPy array that cannot be written."""
    values = host.dense(array, dtype).numpy()
    values.flags.writeable = False
    return values


def fill(host: Host, out: Array, dtype: str, write: Callable[[Any], Any]) -> None:
    direct = out.dtype == dtype and out.contiguous
    result = out if direct else host.empty(out.shape, dtype)
    write(result.numpy())
    if not direct:
        host.copy(out, result)


def give(host: Host, values: Any, like: Array) -> Array:
    result = host.empty(like.shape, like.dtype)
    fill(host, result, values.dtype.name, lambda out: np.copyto(out, values.reshape(like.shape)))
    return result
