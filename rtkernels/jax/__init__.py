"""The operators for JAX, under `jit`, `grad` and `vmap`. Imports no torch.

Arguments are those of the functions of the same name in `rtkernels`. All but the arrays must be static.
"""

from rtkernels.jax._attention import ms_deform_attn, ms_deform_attn_fused
from rtkernels.jax._roi_align import multi_level_roi_align_rotated, roi_align_rotated

__all__ = ["ms_deform_attn", "ms_deform_attn_fused", "multi_level_roi_align_rotated", "roi_align_rotated"]
