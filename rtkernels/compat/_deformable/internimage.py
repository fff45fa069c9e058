"""InternImage's `DCNv3`, and `DCNv4.ext`: convolutions with no weights on `sample`, and attention.

The arguments that tune the original's launches have no effect.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache, partial
from types import ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from rtkernels.arrays.recording import is_recording
from rtkernels.compat._boundary import offer, recordable
from rtkernels.compat._composing import operator_gradients, widened
from rtkernels.ext._tensors import packed_levels
from rtkernels.ops import attention, sample
from rtkernels.ops.deform_conv.rules import output_sides
from rtkernels.torch import binding, private


def _split(tensor: Tensor, *sizes: int) -> Tensor:
    """The last axis. `dynamo=False` lacks `unflatten` below opset 13, and fixes the other sizes after it."""
    return tensor.reshape(*tensor.shape[:-1], *sizes)


class _Window(NamedTuple):
    kernel_h: int
    kernel_w: int
    stride_h: int
    stride_w: int
    pad_h: int
    pad_w: int
    dilation_h: int
    dilation_w: int
    group: int
    group_channels: int
    offset_scale: float
    remove_center: int = 0

    @property
    def taps(self) -> int:
        return self.kernel_h * self.kernel_w - bool(self.remove_center)

    def constants(
        self, sides: Sequence[int], real: torch.dtype, device: torch.device
    ) -> tuple[Tensor, Tensor]:
        """Where the taps lie before their offsets, [Ho, Wo, 1, taps, 2], and the offsets' scale, [1].

        The taps run down the columns.
        """
        count = partial(torch.arange, device=device)
        taps = count(self.taps)
        if self.remove_center:
            taps = taps + (taps >= self.kernel_w // 2 * self.kernel_h + self.kernel_h // 2).long()
        places = []
        for axis, steps in enumerate((taps % self.kernel_h, taps // self.kernel_h)):
            kernel, stride, pad, dilation = (int(size) for size in self[axis:8:2])
            centre = dilation * (kernel - 1) // 2
            within = (steps * dilation - centre).to(real) * self.offset_scale
            # Tensors, since `recordable` allows no `* 1` or `+ 0`.
            strides, starts = torch.full_like(steps, stride), torch.full_like(steps, centre - pad)
            places.append(count(sides[axis])[:, None] * strides + starts + within)
        y, x = places
        rows, columns = torch.stack([torch.zeros_like(y), y], -1), torch.stack([x, torch.zeros_like(x)], -1)
        scale = torch.full((1,), self.offset_scale, dtype=real, device=device)
        return rows[:, None, None] + columns[:, None], scale

    def _expect(self, name: str, tensor: Tensor, input: Tensor, channels: int, padded: bool = False) -> None:
        if is_recording():
            return
        if input.dim() != 4 or input.shape[3] != self.group * self.group_channels:
            expected = f"[B, H, W, {self.group} * {self.group_channels}]"
            raise ValueError(f"input has shape {list(input.shape)}; expected {expected}")
        sides = input.shape[0], *output_sides(input.shape[1:3], self[:2], self[2:4], self[4:6], self[6:8])
        if (
            tensor.shape[:-1] != sides
            or tensor.shape[3] < channels
            or (tensor.shape[3] > channels and not padded)
        ):
            raise ValueError(f"{name} has shape {list(tensor.shape)}; expected {[*sides, channels]}")

    def _sampling(self, input: Tensor, offset: Tensor, weights: Tensor) -> sample.GatherArgs[Tensor]:
        origins, scale = _constants(self, offset)
        points = offset if self.offset_scale == 1 else offset * scale  # which widens halves in the same step
        value = _split(input, self.group, self.group_channels)
        return sample.GatherArgs(value, sample.Where(points, weights, origins))

    def v3(self, input: Tensor, offset: Tensor, mask: Tensor) -> sample.GatherArgs[Tensor]:
        self._expect("offset", offset, input, self.group * self.taps * 2)
        self._expect("mask", mask, input, self.group * self.taps)
        offset, mask = (
            _split(offset, self.group, self.taps, 2),
            _split(mask, self.group, self.taps),
        )
        return self._sampling(input, offset, mask)

    def v4(self, softmax: bool, input: Tensor, offset_mask: Tensor) -> sample.GatherArgs[Tensor]:
        self._expect("offset_mask", offset_mask, input, used := self.group * self.taps * 3, padded=True)
        fields = _split(offset_mask[..., :used], self.group, 3 * self.taps)
        offset, mask = fields.split([2 * self.taps, self.taps], -1)
        weights = widened(mask).softmax(-1) if softmax else mask
        return self._sampling(input, _split(offset, self.taps, 2), weights)

    def by_group(self, grad_output: Tensor) -> Tensor:
        return _split(grad_output, self.group, self.group_channels)


@lru_cache(maxsize=8)  # a model has four stages
def _kept_constants(window: _Window, stream: int, *arguments: Any) -> tuple[Tensor, Tensor]:
    """Each stream has its own, so that none reads them before they are written or after they are freed."""
    with torch.inference_mode(False):
        return window.constants(*arguments)


def _constants(window: _Window, offset: Tensor) -> tuple[Tensor, Tensor]:
    """Building them takes two dozen launches. A trace, a transform or a CUDA graph must hold its own."""
    arguments = offset.shape[1:3], torch.promote_types(offset.dtype, torch.float32), offset.device
    if is_recording() or type(offset) is not Tensor or private.in_func_transform():
        return window.constants(*arguments)
    if offset.is_cuda and torch.cuda.is_current_stream_capturing():
        return window.constants(*arguments)
    stream = private.current_stream(offset.device.index) if offset.is_cuda else 0
    return _kept_constants(window, stream, *arguments)


_SETTINGS = len(_Window._fields) - 1  # every function starts with these


@recordable
def dcnv3_forward(input: Tensor, offset: Tensor, mask: Tensor, *rest: Any) -> Tensor:
    _im2col_step, *remove_center = rest[_SETTINGS:]
    window = _Window(*rest[:_SETTINGS], *remove_center)
    return binding.call(sample.GATHER, window.v3(input, offset, mask)).flatten(3)


def dcnv3_backward(input: Tensor, offset: Tensor, mask: Tensor, *rest: Any) -> Sequence[Tensor]:
    grad_output, _im2col_step, *remove_center = rest[_SETTINGS:]
    window = _Window(*rest[:_SETTINGS], *remove_center)
    return operator_gradients(sample.GATHER, window.v3, window.by_group(grad_output), input, offset, mask)


@recordable
def dcnv4_forward(input: Tensor, offset_mask: Tensor, *rest: Any) -> Tensor:
    _im2col_step, remove_center, _d_stride, _block_thread, softmax = rest[_SETTINGS:]
    window = _Window._make((*rest[:_SETTINGS], remove_center))
    return binding.call(sample.GATHER, window.v4(softmax, input, offset_mask)).flatten(3)


def dcnv4_backward(input: Tensor, offset_mask: Tensor, *rest: Any) -> Sequence[Tensor]:
    _im2col_step, grad_output, remove_center, _d_stride, _block_thread, softmax = rest[_SETTINGS:]
    window = _Window._make((*rest[:_SETTINGS], remove_center))
    return operator_gradients(
        sample.GATHER, partial(window.v4, softmax), window.by_group(grad_output), input, offset_mask
    )


def _attention(
    shapes: Tensor, starts: Tensor, points: int, value: Tensor, fields: Tensor
) -> attention.PlainArgs[Tensor]:
    """A head's fields are its locations, then its logits."""
    levels = int(shapes.shape[0])
    locations, logits = fields.split([2 * levels * points, levels * points], -1)
    weights = _split(widened(logits).softmax(-1), levels, points)
    locations = _split(locations, levels, points, 2)
    return attention.PlainArgs(value, packed_levels(shapes, starts), (), locations, weights)


@recordable
def flash_deform_attn_forward(
    value: Tensor, shapes: Tensor, starts: Tensor, fields: Tensor, im2col_step: int, points: int, *_: int
) -> Tensor:
    return binding.call(attention.PLAIN, _attention(shapes, starts, points, value, fields))


def flash_deform_attn_backward(
    value: Tensor,
    shapes: Tensor,
    starts: Tensor,
    fields: Tensor,
    grad_output: Tensor,
    im2col_step: int,
    points: int,
    *_: int,
) -> Sequence[Tensor]:
    return operator_gradients(
        attention.PLAIN, partial(_attention, shapes, starts, points), grad_output, value, fields
    )


def fill_v3(module: ModuleType) -> None:
    offer(module, dcnv3_forward, dcnv3_backward)


def fill_v4(module: ModuleType) -> None:
    offer(module, dcnv4_forward, dcnv4_backward, flash_deform_attn_forward, flash_deform_attn_backward)
