"""The other functions of `mmcv._ext` that whole detectors call, built from torchvision and torch."""

from __future__ import annotations

from types import ModuleType

import torch
from torch import Tensor
from torch.nn import functional

_AVERAGE_POOLING = 1
_CORNERS = 8  # Of both boxes. The crossings of their edges follow them among a polygon's candidate vertices.
_MOST_VERTICES = 8


def _torchvision_ops() -> ModuleType:
    try:
        from torchvision import ops
    except ImportError as error:
        raise ImportError(
            "upright NMS and RoIAlign come from torchvision: pip install torchvision"
        ) from error
    return ops


def _widened(tensor: Tensor) -> Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def nms(boxes: Tensor, scores: Tensor, iou_threshold: float, offset: int) -> Tensor:
    boxes = _widened(boxes)
    if offset:
        boxes = torch.cat([boxes[:, :2], boxes[:, 2:] + offset], dim=1)
    return _torchvision_ops().nms(boxes, scores.to(boxes.dtype), iou_threshold)


def _require_average(pool_mode: int) -> None:
    if pool_mode != _AVERAGE_POOLING:
        raise NotImplementedError("rtkernels supplies mmcv's upright RoIAlign with pool_mode='avg' only")


def roi_align_forward(
    input: Tensor,
    rois: Tensor,
    output: Tensor,
    argmax_y: Tensor,
    argmax_x: Tensor,
    aligned_height: int,
    aligned_width: int,
    spatial_scale: float,
    sampling_ratio: int,
    pool_mode: int,
    aligned: bool,
) -> None:
    _require_average(pool_mode)
    input = _widened(input)
    size = (aligned_height, aligned_width)
    output.copy_(
        _torchvision_ops().roi_align(
            input, rois.to(input.dtype), size, spatial_scale, sampling_ratio, aligned
        )
    )


def roi_align_backward(
    grad_output: Tensor,
    rois: Tensor,
    argmax_y: Tensor,
    argmax_x: Tensor,
    grad_input: Tensor,
    aligned_height: int,
    aligned_width: int,
    spatial_scale: float,
    sampling_ratio: int,
    pool_mode: int,
    aligned: bool,
) -> None:
    _require_average(pool_mode)
    _torchvision_ops()
    grad_output = _widened(grad_output)
    sizes = (aligned_height, aligned_width, *grad_input.shape)
    grad_input.copy_(
        torch.ops.torchvision._roi_align_backward(
            grad_output, rois.to(grad_output.dtype), spatial_scale, *sizes, sampling_ratio, aligned
        )
    )


def _focal_terms(
    input: Tensor, target: Tensor, weight: Tensor, alpha: float
) -> tuple[Tensor, Tensor, Tensor]:
    """The logit of the right answer, its sign against `input`, and each term's weight."""
    input = _widened(input)
    classes = input.shape[1]
    positive = target[:, None] == torch.arange(classes, device=input.device)
    sign = torch.where(positive, 1.0, -1.0)
    scale = torch.full_like(input, 1 - alpha).masked_fill_(positive, alpha)
    if weight.numel():
        # The background's label is one past the classes, where mmcv reads beyond `weight`.
        scale *= functional.pad(weight, (0, 1), value=1.0)[target, None]
    return input * sign, sign, scale


def sigmoid_focal_loss_forward(
    input: Tensor, target: Tensor, weight: Tensor, output: Tensor, gamma: float, alpha: float
) -> None:
    logit, _, scale = _focal_terms(input, target, weight, alpha)
    output.copy_(-scale * torch.sigmoid(-logit) ** gamma * functional.logsigmoid(logit))


def sigmoid_focal_loss_backward(
    input: Tensor, target: Tensor, weight: Tensor, grad_input: Tensor, gamma: float, alpha: float
) -> None:
    logit, sign, scale = _focal_terms(input, target, weight, alpha)
    right, wrong = torch.sigmoid(logit), torch.sigmoid(-logit)
    grad_input.copy_(sign * scale * wrong**gamma * (gamma * right * functional.logsigmoid(logit) - wrong))


def diff_iou_rotated_sort_vertices_forward(vertices: Tensor, mask: Tensor, num_valid: Tensor) -> Tensor:
    """Order the valid ones of `[B,N,24,2]` centred vertices by angle: `[B,N,9]` indices of a closed polygon.

    Unused places name a crossing that does not exist. The caller holds it at (0, 0), where it adds no area.
    """
    count = mask.sum(-1, keepdim=True)
    angles = torch.atan2(vertices[..., 1], vertices[..., 0]).masked_fill(~mask, torch.inf)
    order = angles.argsort(dim=-1, stable=True)

    # Where boxes share corners, a vertex is listed several times and there may be too many. Drop those
    # that lie nearest to the one before.
    places = torch.arange(mask.shape[-1], device=mask.device)
    ring = torch.take_along_dim(vertices, order[..., None], dim=-2)
    previous = torch.take_along_dim(ring, ((places - 1) % count.clamp(min=1))[..., None], dim=-2)
    gaps = (ring - previous).square().sum(-1).masked_fill(places >= count, -1)
    order = order.gather(-1, gaps.topk(_MOST_VERTICES).indices.sort().values)

    count = count.clamp(max=_MOST_VERTICES)
    places = places[: _MOST_VERTICES + 1]
    closed = order.gather(-1, places % count.clamp(min=1))
    unused = _CORNERS + mask[..., _CORNERS:].int().argmin(-1, keepdim=True)
    return torch.where((places <= count) & (count >= 3), closed, unused).int()


def get_compiler_version() -> str:
    return "none (rtkernels)"


def get_compiling_cuda_version() -> str:
    return "none (rtkernels)"


FUNCTIONS = (
    nms,
    roi_align_forward,
    roi_align_backward,
    sigmoid_focal_loss_forward,
    sigmoid_focal_loss_backward,
    diff_iou_rotated_sort_vertices_forward,
    get_compiler_version,
    get_compiling_cuda_version,
)
