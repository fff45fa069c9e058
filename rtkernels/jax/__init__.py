"""The operators for JAX, under `jit`, `grad`, `vmap` and `shard_map`. Imports no torch.

This package has every operator's function of `rtkernels` but those for NMS, under the same name and with
the same arguments. All arguments but the arrays must be static.
"""

from rtkernels._api import _functions_with
from rtkernels.jax import _binding

_functions = _functions_with(_binding, __name__)
__all__ = sorted(_functions)
globals().update(_functions)
