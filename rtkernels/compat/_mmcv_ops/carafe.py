"""CARAFE: each pixel of the larger map is a weighted sum of the window around its source pixel."""

from __future__ import annotations

import functools
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

import rtkernels
from rtkernels.compat._boundary import overwrite, recordable
from rtkernels.compat._composing import gradients


def _grid(columns: Tensor, rows: Tensor) -> Tensor:
    return torch.stack(torch.meshgrid(columns, rows, indexing="xy"), dim=-1).float()


def _by_group(maps: Tensor, groups: int) -> Tensor:
    """[B, H, W, groups, C / groups]. `dynamo=False` has no `unflatten` below opset 13."""
    images, channels, height, width = maps.shape
    return maps.permute(0, 2, 3, 1).reshape(images, height, width, groups, channels // groups)


def _carafe(features: Tensor, masks: Tensor, kernel_size: int, group_size: int, scale_factor: int) -> Tensor:
    images, _, height, width = masks.shape
    count = functools.partial(torch.arange, device=masks.device)
    steps = count(kernel_size) - kernel_size // 2
    window = _grid(steps, steps).view(-1, 2).expand(images, height, width, 1, -1, 2)
    source = _grid(count(width) // scale_factor, count(height) // scale_factor)[:, :, None, None]
    value, weights = (_by_group(x, group_size) for x in (features, masks))
    return (
        rtkernels.sample(value, window, weights, origin=source, method="nearest")
        .flatten(3)
        .permute(0, 3, 1, 2)
    )


@recordable
def carafe_naive_forward(features: Tensor, masks: Tensor, output: Tensor, **settings: Any) -> None:
    overwrite(output, _carafe(features, masks, **settings))


def carafe_naive_backward(
    grad_output: Tensor,
    features: Tensor,
    masks: Tensor,
    grad_input: Tensor,
    grad_masks: Tensor,
    **settings: Any,
) -> None:
    grads = gradients(functools.partial(_carafe, **settings), grad_output, features, masks)
    grad_input.copy_(grads[0])
    grad_masks.copy_(grads[1])


@recordable
def carafe_forward(
    features: Tensor,
    masks: Tensor,
    rfeatures: Tensor,
    routput: Tensor,
    rmasks: Tensor,
    output: Tensor,
    **settings: Any,
) -> None:
    overwrite(rfeatures, features)  # All that the backward function is shown of them.
    carafe_naive_forward(features, masks, output, **settings)


def carafe_backward(
    grad_output: Tensor, rfeatures: Tensor, masks: Tensor, *buffers: Tensor, **settings: Any
) -> None:
    *_scratch, grad_input, grad_masks = buffers
    carafe_naive_backward(grad_output, rfeatures, masks, grad_input, grad_masks, **settings)


def _replace_entry_points(module: ModuleType) -> None:
    def carafe(features: Tensor, masks: Tensor, *settings: int) -> Tensor:
        if torch.jit.is_tracing():  # mmcv's Function crashes the `dynamo=False` exporter at a scale of 1
            return _carafe(features, masks, *settings).contiguous()
        return module.CARAFEFunction.apply(features, masks, *settings)

    # The naive form's backward pass asserts that it is on CUDA. The other form gives the same values.
    vars(module).update(carafe=carafe, carafe_naive=carafe)


FUNCTIONS = (carafe_forward, carafe_backward, carafe_naive_forward, carafe_naive_backward)
ADJUSTMENTS = {"mmcv.ops.carafe": _replace_entry_points}
