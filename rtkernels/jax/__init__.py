"""The operators for JAX, under `jit`, `grad`, `vmap` and `shard_map`. Imports no torch.

Arguments are those of the functions of the same name in `rtkernels`. All but the arrays must be static.
"""

from rtkernels._api import _functions_with
from rtkernels.jax import _binding

_functions = _functions_with(_binding, __name__)
__all__ = sorted(_functions)
globals().update(_functions)
