"""The reference decides nothing by its tensors' contents, so `torch.jit.trace` can take it as it is."""

from rtkernels.ops.attention.reference import ms_deform_attn, ms_deform_attn_fused

__all__ = ["ms_deform_attn", "ms_deform_attn_fused"]
