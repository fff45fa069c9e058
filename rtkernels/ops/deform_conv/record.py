"""Deformable convolution: its cases, workloads and peers."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from rtkernels.ops.deform_conv import plain_form
from rtkernels.ops.deform_conv.rules import ConvolveArgs, Pair, output_sides
from rtkernels.tune import rows
from rtkernels.tune.timing import Contest
from rtkernels.verify.calls import Call
from rtkernels.verify.cases import Case
from rtkernels.verify.record import Kernels, Record


@dataclass(frozen=True, kw_only=True)
class DeformConv(Case):
    varying = "height", "width", "images"

    images: int = 2
    height: int = 5
    width: int = 7
    channels: int = 8
    filters: int = 6
    groups: int = 1
    offset_groups: int = 1
    kernel: Pair = (3, 3)
    stride: Pair = (1, 1)
    padding: Pair = (1, 1)
    dilation: Pair = (1, 1)
    modulated: bool = True  # with a mask and a bias
    channels_last: bool = False

    def tolerance_on(self, backend: str) -> float | None:
        """The CUDA kernels round half-precision samples for the tensor cores, each by up to half of `eps`."""
        rounds = backend != "cpu" and self.dtype.itemsize == 2
        return self.tolerance or (torch.finfo(self.dtype).eps / 2 if rounds else None)

    def _offsets(self, shape: tuple[int, ...], random: torch.Generator) -> Tensor:
        """Multiples of a power of two, so that no rounding moves a sample across a pixel centre."""
        noise = torch.randn(shape, generator=random)
        if self.placement == "borders":  # half are whole numbers, -1 and the map's size among them
            return (noise * 4).round() / 2
        offsets = (noise * 32).floor() / 32 + 1 / 64
        odd = {"not finite": [math.nan, math.inf, -math.inf], "huge": [3e9, -1e30, 70000.0]}
        for first, number in enumerate(odd.get(self.placement, ())):
            offsets.view(-1)[first::11] = number
        return offsets

    def build(self, random: torch.Generator) -> Call:
        steps, taps = (self.stride, self.padding, self.dilation), self.offset_groups * math.prod(self.kernel)
        sides = output_sides((self.height, self.width), self.kernel, *steps)
        layout = torch.channels_last if self.channels_last else torch.contiguous_format
        input = torch.randn(self.images, self.channels, self.height, self.width, generator=random)
        offset = self._offsets((self.images, 2 * taps, *sides), random).to(self.real, memory_format=layout)
        weight = torch.randn(self.filters, self.channels // self.groups, *self.kernel, generator=random)
        weight /= weight[0].numel() ** 0.5
        bias = mask = None
        if self.modulated:
            bias = torch.randn(self.filters, generator=random).to(self.real)
            mask = torch.rand(self.images, taps, *sides, generator=random).to(self.real)
        input, weight = (x.to(self.dtype, memory_format=layout) for x in (input, weight))
        return RECORD.call("deform_conv2d", input, offset, weight, bias, *steps, mask)


def _around(base: DeformConv) -> list[DeformConv]:
    """Cases that all run the same compiled kernels as `base`."""
    return [
        replace(base, images=1, height=1, width=2),
        replace(base, topic="borders", placement="borders", modulated=False),
        replace(base, topic="borders", placement="not finite", images=1),
        replace(base, topic="borders", placement="huge", images=1, order=7),
        replace(base, topic="empty inputs", images=0),
        replace(
            base, topic="odd sizes", height=9, kernel=(2, 3), stride=(2, 1), padding=(0, 3), dilation=(1, 2)
        ),
    ]


def _cases() -> list[Case]:
    edges = DeformConv(placement="borders")
    grouped = replace(edges, topic="other forms", channels_last=True)
    return [
        *_around(DeformConv(quick=True)),
        replace(
            edges, topic="odd sizes", height=11, width=19, kernel=(1, 1), padding=(0, 0), misaligned=True
        ),
        replace(edges, topic="odd sizes", height=0, padding=(2, 2)),
        replace(grouped, channels=128, filters=128, groups=2, height=3, width=4),
        replace(grouped, channels=16, filters=24, groups=8, offset_groups=2, dtype=torch.bfloat16),
        replace(grouped, channels=15, filters=9, groups=3, offset_groups=5, architecture=75),
        replace(edges, topic="other dtypes", dtype=torch.float16),
        replace(edges, topic="other dtypes", dtype=torch.float64),
        replace(edges, topic="other forms", deterministic=True),
    ]


def _like(call: Call) -> list[DeformConv]:
    input, offset, weight = call.args[:3]
    channels, groups = input.shape[1], input.shape[1] // weight.shape[1]
    sizes = {"filters": len(weight), "offset_groups": offset.shape[1] // (2 * weight[0, 0].numel())}
    return _around(DeformConv(dtype=input.dtype, channels=channels, groups=groups, **sizes))  # type: ignore[arg-type]


def _captured(args: ConvolveArgs[Tensor]) -> Call:
    steps = args.stride, args.padding, args.dilation
    return RECORD.call("deform_conv2d", args.input, args.offset, args.weight, args.bias, *steps, args.mask)


def realistic(channels: int, height: int, width: int) -> Call:
    """A 3×3 DCNv2 layer on two images, with offsets of about two pixels."""
    normal = partial(torch.randn, generator=torch.Generator().manual_seed(1))
    input = normal(2, channels, height, width)
    weight = normal(channels, channels, 3, 3) / (9 * channels) ** 0.5
    offset, mask = 2 * normal(2, 18, height, width), normal(2, 9, height, width).sigmoid()
    return RECORD.call("deform_conv2d", input, offset, weight, normal(channels), *[(1, 1)] * 3, mask)


_WORKLOADS: dict[str, Callable[[], Call]] = {
    "dcn-256": partial(realistic, 256, 50, 84),
    "dcn-64": partial(realistic, 64, 128, 128),
}


def _plain(input: Tensor, _: Tensor, weight: Tensor, bias: Tensor, *rest: Any) -> Tensor:
    return torch.nn.functional.conv2d(input, weight, bias, *rest[:3])


def _contest(_: str, call: Call, training: bool) -> Contest:
    dtype = call.args[0].dtype
    halves, alike = dtype == torch.bfloat16, call.map(lambda x: x.to(dtype))
    call = call.map(lambda x: x.to(dtype), (2, 3))
    peers = {}
    if torchvision := rows.optional("torchvision.ops"):  # it has no bfloat16, and takes one dtype for all
        theirs = alike.map(Tensor.half) if halves else alike
        peers["torchvision"] = theirs.runner(training, torchvision.deform_conv2d)
    if call.args[0].is_cuda and (deformops := rows.optional("deformops.integrations.torchvision")):
        triton = rows.optional("deformops.registry").Backend.TRITON
        peers["deformops"] = alike.runner(training, partial(deformops.deform_conv2d, backend=triton))
    peers["conv2d"] = replace(alike, differentiable=(0, 2, 3)).runner(training, _plain)
    unlike = tuple(peers) if halves else ("conv2d",)
    return Contest({"rtkernels": call.runner(training)} | peers, rows.tolerance(training), unlike)


RECORD: Record = Record(
    name="deform_conv",
    functions={"deform_conv2d": ("input", "offset", "weight", "bias", "mask")},
    cases=_cases(),
    examples=[DeformConv(kernel=(3, 1), padding=(1, 0))],
    workloads=_WORKLOADS,
    suite="dcn",
    rows=partial(rows.each_pass, _WORKLOADS, _contest),
    like=_like,
    captured=_captured,
    kernels=Kernels(
        package="deform_conv",
        passes=("forward", "backward"),
        files="deform_conv_*.cu",
        launch_prefixes=("deform_conv_",),
        plain_forms=plain_form.FORMS,
        typical=[DeformConv(channels=256, filters=256, images=1)],
    ),
)
