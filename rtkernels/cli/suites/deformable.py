"""Deformable convolution in use: a whole backbone beside torchvision's operator, and InternImage's DCNv3."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

import rtkernels
from rtkernels.compat._deformable.internimage import dcnv3_backward, dcnv3_forward
from rtkernels.tune import rows
from rtkernels.tune.timing import Contest, Run
from rtkernels.verify.calls import Call, incoming_gradient

HEIGHT, WIDTH = 512, 768
_GROUPS, _GROUP_CHANNELS, _TAPS = 4, 16, 9


class _Modulated(nn.Module):
    """A 3×3 convolution made DCNv2, with offsets that depend on its input as they do after training."""

    def __init__(self, plain: nn.Conv2d, convolve: Callable[..., Tensor]) -> None:
        super().__init__()
        self.weight, self.stride, self.convolve = plain.weight, plain.stride[0], convolve
        self.conv_offset = nn.Conv2d(plain.in_channels, 27, 3, self.stride, 1)

    def forward(self, input: Tensor) -> Tensor:
        offset, logits = self.conv_offset(input).split([18, 9], 1)
        return self.convolve(input, offset, self.weight, None, self.stride, 1, 1, logits.sigmoid())


def _backbone(convolve: Callable[..., Tensor], device: str, training: bool) -> Run:
    """mmdet's DCNv2 ResNet-50: the last three stages are deformable and trained, and no norm is updated."""
    torch.manual_seed(0)
    resnet = rows.optional("torchvision.models").resnet50().requires_grad_(False)
    stages = nn.Sequential(resnet.layer2, resnet.layer3, resnet.layer4)
    for block in [block for stage in stages for block in stage]:  # type: ignore[attr-defined]
        block.conv2 = _Modulated(block.conv2, convolve)
    model = nn.Sequential(*[*resnet.children()][:5], stages.requires_grad_(training)).eval().to(device)
    image = torch.randn(1, 3, HEIGHT, WIDTH).to(device)

    def run() -> list[Tensor]:
        features = model(image)
        if not training:
            return [features]
        gradients = torch.autograd.grad(features.square().mean(), [*stages.parameters()])
        return [features, torch.stack([x.norm() for x in gradients]).norm()]

    return run


def _resnet50(device: str, training: bool) -> Contest:
    operators = {"rtkernels": rtkernels, "torchvision": rows.optional("torchvision.ops")}
    runs = {name: _backbone(x.deform_conv2d, device, training) for name, x in operators.items()}
    return Contest(runs, 1e-2)


def _by_grid_sample(input: Tensor, offset: Tensor, mask: Tensor) -> Tensor:
    """As InternImage computes DCNv3 without its extension."""
    images, height, width, _ = input.shape
    count = partial(torch.arange, device=input.device)
    pixels = torch.cartesian_prod(count(height), count(width)).flip(1)[:, None, None]
    taps = torch.cartesian_prod(count(-1, 2), count(-1, 2))
    points = pixels + taps + offset.view(images, -1, _GROUPS, _TAPS, 2)
    grid = ((2 * points + 1) / input.new_tensor([width, height]) - 1).transpose(1, 2).flatten(0, 1)
    maps = input.permute(0, 3, 1, 2).reshape(-1, _GROUP_CHANNELS, height, width).contiguous()
    weights = mask.view(images, -1, _GROUPS, _TAPS).transpose(1, 2).flatten(0, 1)[:, None]
    sums = (nn.functional.grid_sample(maps, grid, align_corners=False) * weights).sum(3)
    return sums.view(images, -1, height, width).permute(0, 2, 3, 1).contiguous()


def _dcnv3(device: str, training: bool) -> Contest:
    normal = partial(torch.randn, 1, 100, 128, generator=torch.Generator().manual_seed(1))
    mask = normal(_GROUPS, _TAPS).softmax(4).flatten(3)
    inputs = normal(_GROUPS * _GROUP_CHANNELS), 2 * normal(_GROUPS * _TAPS * 2), mask
    call = Call("", inputs, differentiable=(0, 1, 2)).on(device)
    arguments: Any = (*call.args, 3, 3, 1, 1, 1, 1, 1, 1, _GROUPS, _GROUP_CHANNELS, 1.0)
    incoming = incoming_gradient(call.args[0])

    def ours() -> Any:
        output = dcnv3_forward(*arguments, 256)
        return [output, *dcnv3_backward(*arguments, incoming, 256)] if training else output

    contenders = {"rtkernels": ours, "grid_sample": call.runner(training, _by_grid_sample)}
    return Contest(contenders, rows.tolerance(training))


def contests(device: str) -> rows.Rows:
    found = {f"dcnv3 {name}": partial(_dcnv3, device, training) for name, training in rows.PASSES.items()}
    if rows.optional("torchvision.models"):
        found |= {f"dcnv2-resnet50 {name}": partial(_resnet50, device, x) for name, x in rows.PASSES.items()}
    return found
