"""The extension that Deformable DETR builds, and that DINO, Mask2Former and GroundingDINO copied."""

from __future__ import annotations

from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from rtkernels import ext
from rtkernels.compat._boundary import offer, recordable, replacing
from rtkernels.compat._import_hooks import is_stand_in, loaded
from rtkernels.compat._patching.sampling import attend
from rtkernels.ext._routing import replayed_attention


@recordable
def ms_deform_attn_backward(
    value: Tensor,
    shapes: Tensor,
    starts: Tensor,
    locations: Tensor,
    weights: Tensor,
    grad_output: Tensor,
    im2col_step: int,
) -> list[Tensor]:
    inputs = value, shapes, starts, locations, weights
    if grads := replayed_attention(*inputs, grad_output):
        return grads
    grads = [tensor.new_empty(tensor.shape) for tensor in (value, locations, weights)]
    ext.ms_deform_attn_backward(*inputs, grad_output, grads[0], grads[1], grads[2], im2col_step)
    return grads


def fill_extension(module: ModuleType) -> None:
    offer(module, ext.ms_deform_attn_forward, ms_deform_attn_backward)


def adjust_groundingdino(module: ModuleType) -> None:
    """Send its CPU branch to our kernel, and mend a module that was imported before `install`."""
    if is_stand_in(extension := loaded("groundingdino._C")):
        vars(module)["_C"] = extension
        replacing(multi_scale_deformable_attn_pytorch=attend)(module)


def _hold_bert(self: nn.Module, bert_model: Any) -> None:
    nn.Module.__init__(self)
    for part in ("config", "embeddings", "encoder", "pooler"):
        setattr(self, part, getattr(bert_model, part))


def _encode_text(self: Any, input_ids: Tensor, attention_mask: Tensor | None = None, **ids: Tensor) -> Any:
    """The mask is [B, tokens], or [B, tokens, tokens] to keep phrases apart."""
    hidden = self.embeddings(input_ids=input_ids, **ids)
    seen = torch.ones_like(input_ids) if attention_mask is None else attention_mask
    seen = seen.reshape(len(seen), 1, -1, seen.shape[-1]).to(hidden.dtype)
    return self.encoder(hidden, attention_mask=(1 - seen) * torch.finfo(hidden.dtype).min)


def mend_text_encoder(module: ModuleType) -> None:
    """GroundingDINO copied BERT's `forward`, which calls methods that transformers 5 has removed."""
    if not hasattr(module.BertModel, "get_head_mask"):
        module.BertModelWarper.__init__, module.BertModelWarper.forward = _hold_bert, _encode_text
