"""What R3Det, ReDet and S2ANet add to mmrotate. Each is linear in its features, whatever their values."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

import rtkernels
from rtkernels.compat._boundary import overwrite, recordable
from rtkernels.compat._composing import gradients, widened


def _feature_align(features: Tensor, boxes: Tensor, spatial_scale: float, points: int) -> Tensor:
    images, _, height, width = features.shape
    boxes = widened(boxes.detach()).reshape(images, height, width, 1, 1, 5)
    # mmcv reads the first column as the row, although mmrotate passes x there. Trained weights depend on it.
    y, x, w, h = (boxes[..., :4] * float(spatial_scale)).unbind(-1)
    if points > 1:
        u, v = (
            w * boxes.new_tensor([0, 0.5, -0.5, -0.5, 0.5]),
            h * boxes.new_tensor([0, 0.5, 0.5, -0.5, -0.5]),
        )
        cos, sin = boxes[..., 4].cos(), boxes[..., 4].sin()
        x, y = x + u * cos - v * sin, y + u * sin + v * cos
    # RoIAlign's border: the edge is held for one pixel, and beyond that a point reads nothing.
    near = (x >= -1) & (x <= width) & (y >= -1) & (y <= height)
    places = torch.stack([x, y], dim=-1).masked_fill(~near[..., None], math.nan)
    value = features.permute(0, 2, 3, 1)[..., None, :]
    read = rtkernels.sample(value, places, torch.ones_like(x), border="clamp")
    return features + read[..., 0, :].permute(0, 3, 1, 2)


@recordable
def rotated_feature_align_forward(features: Tensor, boxes: Tensor, output: Tensor, **settings: Any) -> None:
    overwrite(output, _feature_align(features, boxes, **settings))


def rotated_feature_align_backward(
    grad_output: Tensor, boxes: Tensor, grad_input: Tensor, **settings: Any
) -> None:
    grad_input += gradients(lambda x: _feature_align(x, boxes, **settings), grad_output, grad_input)[0]


def _riroi_align(
    features: Tensor,
    rois: Tensor,
    pooled_height: int,
    pooled_width: int,
    spatial_scale: float,
    num_samples: int,
    num_orientations: int,
    clockwise: bool,
) -> Tensor:
    """Rotated RoIAlign, with each group of orientation channels turned by the RoI's angle."""
    if features.shape[1] % num_orientations:
        raise ValueError(
            f"features has {features.shape[1]} channels; expected a multiple of {num_orientations}"
        )
    rois, size = widened(rois.detach()), (pooled_height, pooled_width)
    pooled = rtkernels.roi_align_rotated(
        features, rois, size, spatial_scale, max(num_samples, 0), False, clockwise
    )
    pooled = pooled.reshape(rois.shape[0], features.shape[1] // num_orientations, num_orientations, *size)
    turn = rois[:, 5].view(-1, 1, 1, 1, 1) * (num_orientations / (2 * math.pi))
    source = torch.arange(num_orientations, device=rois.device).view(-1, 1, 1) - turn.floor().long()
    turned = pooled.gather(2, (source % num_orientations).expand_as(pooled))
    part = turn - turn.floor()
    return (turned * (1 - part) + turned.roll(-1, 2) * part).flatten(1, 2)


@recordable
def riroi_align_rotated_forward(features: Tensor, rois: Tensor, output: Tensor, **settings: Any) -> None:
    overwrite(output, _riroi_align(features, rois, **settings))


def riroi_align_rotated_backward(
    grad_output: Tensor, rois: Tensor, grad_input: Tensor, **settings: Any
) -> None:
    grad_input += gradients(lambda x: _riroi_align(x, rois, **settings), grad_output, grad_input)[0]


def _destinations(indices: Tensor, inputs: int) -> Tensor:
    """[rotations, inputs * taps]: where each weight of a filter goes in each rotated copy of that filter."""
    taps = indices.flatten(0, 2).T.long() - 1
    return (taps[:, None] + torch.arange(inputs, device=taps.device)[:, None] * taps.shape[1]).flatten(1)


@recordable
def active_rotated_filter_forward(input: Tensor, indices: Tensor, output: Tensor) -> None:
    places = _destinations(indices, input.shape[1]).expand(input.shape[0], -1, -1)
    copies = input.flatten(1)[:, None].expand_as(places)
    overwrite(output, torch.zeros_like(copies).scatter(2, places, copies).reshape(output.shape))


def active_rotated_filter_backward(grad_out: Tensor, indices: Tensor, grad_in: Tensor) -> None:
    places = _destinations(indices, grad_in.shape[1]).expand(grad_in.shape[0], -1, -1)
    grad_in.copy_(grad_out.reshape(places.shape).gather(2, places).sum(1).view(grad_in.shape))


FUNCTIONS = (
    rotated_feature_align_forward,
    rotated_feature_align_backward,
    riroi_align_rotated_forward,
    riroi_align_rotated_backward,
    active_rotated_filter_forward,
    active_rotated_filter_backward,
)
