"""Focal loss, which mmcv has only on CUDA."""

from __future__ import annotations

from types import ModuleType
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from rtkernels.arrays.recording import is_recording
from rtkernels.compat._boundary import overwrite, recordable
from rtkernels.compat._composing import widened, write_by_rows


def _focal_terms(
    input: Tensor, target: Tensor, weight: Tensor, alpha: float
) -> tuple[Tensor, Tensor, Tensor]:
    """The logit of the right answer, its sign against `input`, and each term's weight."""
    input = widened(input)
    classes = input.shape[1]
    positive = target[:, None] == torch.arange(classes, device=input.device)
    sign = torch.where(positive, 1.0, -1.0)
    scale = torch.full_like(input, 1 - alpha).masked_fill(positive, alpha)
    if weight.numel():
        # The background's label is one past the classes, where mmcv reads beyond `weight`.
        scale = scale * functional.pad(weight, (0, 1), value=1.0)[target, None]
    return input * sign, sign, scale


def _log_sigmoid(logit: Tensor) -> Tensor:
    if not is_recording():
        return functional.logsigmoid(logit)
    # Both ONNX exporters would write Log of Sigmoid, which is infinite where the sigmoid rounds to 0.
    return torch.minimum(logit, torch.zeros_like(logit)) - torch.log1p(torch.exp(-logit.abs()))


@recordable
def sigmoid_focal_loss_forward(
    input: Tensor, target: Tensor, weight: Tensor, output: Tensor, gamma: float, alpha: float
) -> None:
    def losses(input: Tensor, target: Tensor) -> Tensor:
        logit, _, scale = _focal_terms(input, target, weight, alpha)
        return -scale * torch.sigmoid(-logit) ** gamma * _log_sigmoid(logit)

    write_by_rows(output, losses, input, target)


def sigmoid_focal_loss_backward(
    input: Tensor, target: Tensor, weight: Tensor, grad_input: Tensor, gamma: float, alpha: float
) -> None:
    def slopes(input: Tensor, target: Tensor) -> Tensor:
        logit, sign, scale = _focal_terms(input, target, weight, alpha)
        right, wrong = torch.sigmoid(logit), torch.sigmoid(-logit)
        return sign * scale * wrong**gamma * (gamma * right * functional.logsigmoid(logit) - wrong)

    write_by_rows(grad_input, slopes, input, target)


def _right_answers(softmax: Tensor, target: Tensor, weight: Tensor, alpha: float) -> tuple[Tensor, Tensor]:
    """Each row's probability of its label, and its weight. A negative label marks a row to ignore."""
    label = target.masked_fill(target < 0, 0)  # ONNX clamps no integers at opset 11
    right = widened(softmax).gather(1, label[:, None])[:, 0].clamp(min=torch.finfo(torch.float32).tiny)
    scale = (target >= 0).to(right.dtype) * alpha
    return right, scale * weight[label] if weight.numel() else scale


@recordable
def softmax_focal_loss_forward(
    softmax: Tensor, target: Tensor, weight: Tensor, output: Tensor, gamma: float, alpha: float
) -> None:
    right, scale = _right_answers(softmax, target, weight, alpha)
    overwrite(output, -scale * (1 - right) ** gamma * right.log())


def softmax_focal_loss_backward(
    softmax: Tensor,
    target: Tensor,
    weight: Tensor,
    buff: Tensor,
    grad_input: Tensor,
    gamma: float,
    alpha: float,
) -> None:
    """The gradient of each row's loss by that row's logits."""
    right, scale = _right_answers(softmax, target, weight, alpha)
    wrong = 1 - right
    log_over_wrong = torch.where(wrong > 0, right.log() / wrong, -1)  # Its limit, for a certain answer.
    slope = scale * wrong**gamma * (gamma * right * log_over_wrong - 1)
    is_label = target[:, None] == torch.arange(softmax.shape[1], device=target.device)
    grad_input.copy_(slope[:, None] * (is_label.to(slope.dtype) - softmax))


def _scale_gradients_by_row(module: ModuleType) -> None:
    """With reduction="none", mmcv multiplies the gradient's columns by what comes in for its rows."""
    function = module.SoftmaxFocalLossFunction
    own = getattr(function.backward, "mmcvs_own", function.backward)

    def backward(ctx: Any, grad_output: Tensor) -> Any:
        return own(ctx, grad_output[..., None])

    vars(backward)["mmcvs_own"] = own
    function.backward = staticmethod(backward)


FUNCTIONS = (
    sigmoid_focal_loss_forward,
    sigmoid_focal_loss_backward,
    softmax_focal_loss_forward,
    softmax_focal_loss_backward,
)
ADJUSTMENTS = {"mmcv.ops.focal_loss": _scale_gradients_by_row}
