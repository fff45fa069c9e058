"""The steps of mmcv's SyncBatchNorm between its exchanges. Features are [images, channels, pixels]."""

from __future__ import annotations

import torch
from torch import Tensor

_ALL_BUT_CHANNELS = (0, 2)


def sync_bn_forward_mean(input: Tensor, mean: Tensor) -> None:
    mean.copy_(input.mean(_ALL_BUT_CHANNELS, dtype=mean.dtype))


def sync_bn_forward_var(input: Tensor, mean: Tensor, var: Tensor) -> None:
    var.copy_((input - mean[:, None]).square().mean(_ALL_BUT_CHANNELS))


def sync_bn_forward_output(
    input: Tensor,
    mean: Tensor,
    var: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    norm: Tensor,
    std: Tensor,
    output: Tensor,
    eps: float,
    momentum: Tensor | float,
    group_size: int,
) -> None:
    std.copy_((var + eps).sqrt())
    norm.copy_((input - mean[:, None]) / std[:, None])
    output.copy_(
        norm if weight is None or bias is None else torch.addcmul(bias[:, None], norm, weight[:, None])
    )
    if running_mean is not None and running_var is not None:
        count = input.shape[0] * input.shape[2] * group_size
        unbiased = var * (count / (count - 1)) if count > 1 else var
        running_mean += momentum * (mean - running_mean)
        running_var += momentum * (unbiased - running_var)


def sync_bn_backward_param(grad_output: Tensor, norm: Tensor, grad_weight: Tensor, grad_bias: Tensor) -> None:
    grad_weight.copy_((grad_output * norm).sum(_ALL_BUT_CHANNELS))
    grad_bias.copy_(grad_output.sum(_ALL_BUT_CHANNELS, dtype=norm.dtype))


def sync_bn_backward_data(
    grad_output: Tensor,
    weight: Tensor,
    grad_weight: Tensor,
    grad_bias: Tensor,
    norm: Tensor,
    std: Tensor,
    grad_input: Tensor,
) -> None:
    through_statistics = (grad_weight[:, None] * norm + grad_bias[:, None]) / (norm.shape[0] * norm.shape[2])
    grad_input.copy_((grad_output - through_statistics) * (weight / std)[:, None])


FUNCTIONS = (
    sync_bn_forward_mean,
    sync_bn_forward_var,
    sync_bn_forward_output,
    sync_bn_backward_param,
    sync_bn_backward_data,
)
