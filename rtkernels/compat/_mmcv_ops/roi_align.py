"""Upright RoIAlign: the average is torchvision's, and the maximum is taken over our rotated one's samples."""

from __future__ import annotations

import functools
from collections.abc import Iterator

import torch
from torch import Tensor

import rtkernels
from rtkernels.arrays.recording import cannot_record, is_recording
from rtkernels.compat._boundary import overwrite, recordable
from rtkernels.compat._composing import gradients, torchvision_ops, widened
from rtkernels.torch import private

_AVERAGE = 1
_FIRST_ALIGNED_OPSET = 16
_CHUNK = 1 << 20  # Values that are compared at a time, so that they stay in the cache.
_BACKWARD_CHUNK = 1 << 25  # Larger, since each chunk makes a gradient of the whole map.
# A winning sample's number is kept in the bits of mmcv's `argmax_y`, which has the features' dtype.
_INTEGERS = {2: torch.int16, 4: torch.int32, 8: torch.int64}
_MOST_SAMPLES = 1 << 15


class _Lattices:
    """Sample n of every bin of a RoI is that RoI, shifted a little and read once in each bin."""

    def __init__(
        self, rois: Tensor, size: tuple[int, int], spatial_scale: float, sampling_ratio: int, aligned: bool
    ) -> None:
        rois = widened(rois.detach())
        corners = rois[:, 1:] * spatial_scale - (0.5 if aligned else 0)
        extent = corners[:, 2:] - corners[:, :2]
        self.size, self.image, self.extent = size, rois[:, :1], extent if aligned else extent.clamp(min=1)
        self.centre = corners[:, :2] + self.extent / 2 + 0.5  # `roi_align_rotated` takes the half off again.
        self.bin = self.extent / rois.new_tensor(size[::-1])
        self.grid = (
            torch.full_like(extent, sampling_ratio) if sampling_ratio > 0 else self.bin.ceil().clamp(min=0)
        )
        samples = self.grid.prod(1)
        if not (samples <= _MOST_SAMPLES).all():
            raise ValueError(f"rois must be finite, with at most {_MOST_SAMPLES} samples in a bin")
        self.samples = samples.long()

    def shifted(self, rows: Tensor, number: Tensor) -> Tensor:
        grid = self.grid[rows]
        place = torch.stack([number % grid[:, 0], number // grid[:, 0]], dim=1)
        centre = self.centre[rows] + ((place + 0.5) / grid - 0.5) * self.bin[rows]
        return torch.cat(
            [self.image[rows], centre, self.extent[rows], torch.zeros_like(centre[:, :1])], dim=1
        )

    def read(self, input: Tensor, shifted: Tensor) -> Tensor:
        return rtkernels.roi_align_rotated(input, shifted, self.size, sampling_ratio=1)

    def alike(self, values_per_sample: int) -> Iterator[tuple[Tensor, int, int]]:
        """Chunks of RoIs with equally many samples, each with the first sample to read and how many."""
        most = max(1, _CHUNK // values_per_sample)
        for total in self.samples.unique().tolist():
            for rows in (self.samples == total).nonzero()[:, 0].split(max(1, most // max(total, 1))):
                yield from ((rows, first, min(most, total - first)) for first in range(0, total, most))


def _maximum(input: Tensor, lattices: _Lattices, output: Tensor, argmax: Tensor) -> None:
    """A bin with no samples stays 0."""
    if not output.numel():
        return
    input = input.detach().contiguous(memory_format=torch.channels_last)
    winners = argmax.detach().view(_INTEGERS[argmax.element_size()])
    for rows, first, count in lattices.alike(output[0].numel()):
        numbers = torch.arange(first, first + count, device=rows.device)
        values = lattices.read(
            input, lattices.shifted(rows.repeat_interleave(count), numbers.repeat(len(rows)))
        )
        # As an image of `count` pixels, because channels-last pooling is torch's one vectorised argmax.
        stack = values.permute(0, 2, 3, 1).reshape(len(rows), count, 1, -1).permute(0, 3, 1, 2)
        pooled = torch.nn.functional.max_pool2d(stack, (count, 1), return_indices=True)
        best, number = (x.view(len(rows), *lattices.size, -1).permute(0, 3, 1, 2) for x in pooled)
        if first:
            wins = (best > output[rows]) | best.isnan()
            best, number = best.where(wins, output[rows]), (number + first).where(wins, winners[rows])
        output[rows], winners[rows] = best, number.to(winners.dtype)


def _maximum_backward(grad_output: Tensor, lattices: _Lattices, argmax: Tensor, grad_input: Tensor) -> None:
    if not grad_output.numel():
        return
    winners = argmax.view(_INTEGERS[argmax.element_size()])
    # The samples of all RoIs in one list, of which each chunk takes the gradients that it won.
    ends, most = lattices.samples.cumsum(0), max(1, _BACKWARD_CHUNK // grad_output[0].numel())
    starts, total = ends - lattices.samples, int(ends[-1])
    features = torch.zeros_like(grad_input, memory_format=torch.channels_last)
    for first in range(0, total, most):
        listed = torch.arange(first, min(first + most, total), device=ends.device)
        owners = torch.searchsorted(ends, listed, right=True)
        rows = owners.unique_consecutive()
        places = (starts[rows] - first).view(-1, 1, 1, 1) + winners[rows]
        inside = places.clamp(0, len(listed) - 1)
        grad = grad_output.new_zeros(len(listed), *grad_output.shape[1:])
        grad.scatter_add_(0, inside, grad_output[rows].where(places == inside, 0))
        read = functools.partial(lattices.read, shifted=lattices.shifted(owners, listed - starts[owners]))
        grad_input += gradients(read, grad, features)[0]


def _average(
    input: Tensor,
    rois: Tensor,
    size: tuple[int, int],
    spatial_scale: float,
    sampling_ratio: int,
    aligned: bool,
) -> Tensor:
    if aligned and torch.jit.is_tracing() and private.torchscript_export_opset() < _FIRST_ALIGNED_OPSET:
        # There torchvision drops `aligned`. A shift would not do: the node also widens small boxes.
        image, first, last = rois.split([1, 2, 2], dim=1)
        unturned = torch.cat([image, (first + last) / 2, last - first, torch.zeros_like(image)], dim=1)
        return rtkernels.roi_align_rotated(input, unturned, size, spatial_scale, max(sampling_ratio, 0))
    return torchvision_ops().roi_align(input, rois, size, spatial_scale, sampling_ratio, aligned)


@recordable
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
    size = (aligned_height, aligned_width)
    if pool_mode != _AVERAGE:
        if is_recording():
            raise cannot_record("RoIAlign with pool_mode='max'")
        _maximum(input, _Lattices(rois, size, spatial_scale, sampling_ratio, aligned), output, argmax_y)
        return
    input = widened(input)
    overwrite(output, _average(input, rois.to(input.dtype), size, spatial_scale, sampling_ratio, aligned))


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
    if pool_mode != _AVERAGE:
        lattices = _Lattices(rois, (aligned_height, aligned_width), spatial_scale, sampling_ratio, aligned)
        _maximum_backward(grad_output, lattices, argmax_y, grad_input)
        return
    torchvision_ops()
    grad_output = widened(grad_output)
    sizes = (aligned_height, aligned_width, *grad_input.shape)
    grad_input.copy_(
        torch.ops.torchvision._roi_align_backward(
            grad_output, rois.to(grad_output.dtype), spatial_scale, *sizes, sampling_ratio, aligned
        )
    )


FUNCTIONS = (roi_align_forward, roi_align_backward)
