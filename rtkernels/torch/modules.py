"""The torch modules, with the arguments, initial values and state dicts of mmcv's, or of torchvision's."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from rtkernels.ops import attention, deform_conv, roi_align
from rtkernels.ops.deform_conv.rules import make_pair, make_steps
from rtkernels.ops.roi_align.rules import PoolArgs, make_pooling
from rtkernels.torch import binding


class MultiScaleDeformableAttention(nn.Module):
    """Deformable DETR's attention layer: projections, sampling, dropout and the residual sum.

    `im2col_step`, `norm_cfg` and `init_cfg` are kept for mmcv's configs, and have no effect.

    Args:
        embed_dims: the channels of the queries, the values and the result.
        num_heads: it must divide the channels.
        num_levels: the levels of the feature pyramid.
        num_points: the samples of one head on each level.
        dropout: the probability of dropping an element of the result, before the residual is added.
        batch_first: tensors are [B, Q, C], and otherwise [Q, B, C].
        value_proj_ratio: the values are projected to this many times `embed_dims` channels.
    """

    __module__ = "rtkernels"  # the name that pickles store

    def __init__(
        self,
        embed_dims: int = 256,
        num_heads: int = 8,
        num_levels: int = 4,
        num_points: int = 4,
        im2col_step: int = 64,
        dropout: float = 0.1,
        batch_first: bool = False,
        norm_cfg: dict[str, Any] | None = None,
        init_cfg: Any = None,
        value_proj_ratio: float = 1.0,
    ) -> None:
        super().__init__()
        value_dims = int(embed_dims * value_proj_ratio)
        for name, size in (("embed_dims", embed_dims), ("embed_dims * value_proj_ratio", value_dims)):
            if num_heads < 1 or size % num_heads:
                raise ValueError(f"{name} is {size}; expected a multiple of num_heads = {num_heads}")
        self.embed_dims, self.num_heads = embed_dims, num_heads
        self.num_levels, self.num_points = num_levels, num_points
        self.im2col_step, self.norm_cfg, self.init_cfg = im2col_step, norm_cfg, init_cfg
        self.batch_first = batch_first
        samples = num_heads * num_levels * num_points
        self.dropout = nn.Dropout(dropout)
        self.sampling_offsets = nn.Linear(embed_dims, 2 * samples)
        self.attention_weights = nn.Linear(embed_dims, samples)
        self.value_proj = nn.Linear(embed_dims, value_dims)
        self.output_proj = nn.Linear(value_dims, embed_dims)
        self.init_weights()

    @torch.no_grad()
    def init_weights(self) -> None:
        """Each head looks its own way, point p on the square ring p + 1 pixels out, all weighted alike."""
        for layer in (self.sampling_offsets, self.attention_weights, self.value_proj, self.output_proj):
            layer.weight.zero_()
            layer.bias.zero_()
        nn.init.xavier_uniform_(self.value_proj.weight)
        nn.init.xavier_uniform_(self.output_proj.weight)
        bias = self.sampling_offsets.bias.view(self.num_heads, self.num_levels, self.num_points, 2)
        turns = torch.arange(self.num_heads, dtype=torch.float32, device=bias.device) * (
            math.tau / self.num_heads
        )
        ways = torch.stack([turns.cos(), turns.sin()], 1)
        rings = torch.arange(1, self.num_points + 1, device=bias.device)
        bias.copy_((ways / ways.abs().amax(1, keepdim=True))[:, None, None] * rings[:, None])

    def forward(
        self,
        query: Tensor,
        key: Tensor | None = None,
        value: Tensor | None = None,
        identity: Tensor | None = None,
        query_pos: Tensor | None = None,
        key_padding_mask: Tensor | None = None,
        reference_points: Tensor | None = None,
        spatial_shapes: Any = None,
        level_start_index: Tensor | None = None,
        **kwargs: Any,
    ) -> Tensor:
        """`query` is [Q, B, C] and `value` [S, B, C], or batch first. `value` and `identity` default to it.

        `key_padding_mask` [B, S] is true where values count as zero. `reference_points` and `spatial_shapes`
        are those of `ms_deform_attn_fused`. `key` and `level_start_index` are not used.
        """
        if reference_points is None or spatial_shapes is None:
            raise TypeError("reference_points and spatial_shapes are both required")
        identity = kwargs.get("residual", query) if identity is None else identity  # mmcv's earlier name
        value = query if value is None else value
        query = query if query_pos is None else query + query_pos
        if not self.batch_first:
            query, value = query.transpose(0, 1), value.transpose(0, 1)
        value = self.value_proj(value)
        if key_padding_mask is not None:
            value = value.masked_fill(key_padding_mask.bool().unsqueeze(2), 0)
        if reference_points.dim() == 4:  # mmcv broadcasts them
            reference_points = reference_points.expand(query.shape[0], query.shape[1], self.num_levels, -1)
        shapes, sizes = binding.array_or_integers("spatial_shapes", spatial_shapes)
        heads, levels, points = self.num_heads, self.num_levels, self.num_points
        offsets = self.sampling_offsets(query).unflatten(2, (heads, levels, points, 2))
        logits = self.attention_weights(query).unflatten(2, (heads, levels * points))
        args = attention.FusedArgs(
            value.unflatten(2, (heads, -1)), shapes, sizes, reference_points, offsets, logits
        )
        sampled = binding.call(attention.FUSED, args)
        output = self.output_proj(sampled)
        return self.dropout(output if self.batch_first else output.transpose(0, 1)) + identity


class RoIAlignRotated(nn.Module):
    """`roi_align_rotated` with its settings fixed. `out_size` and `sample_num` are mmcv's earlier names."""

    __module__ = "rtkernels"  # the name that pickles store

    def __init__(
        self,
        output_size: int | Sequence[int] | None = None,
        spatial_scale: float = 1.0,
        sampling_ratio: int = 0,
        aligned: bool = True,
        clockwise: bool = False,
        *,
        box_grad: bool = False,
        out_size: int | Sequence[int] | None = None,
        sample_num: int | None = None,
    ) -> None:
        super().__init__()
        size, ratio = (
            output_size if out_size is None else out_size,
            sampling_ratio if sample_num is None else sample_num,
        )
        pooling = make_pooling(size, [spatial_scale], ratio, aligned, clockwise)
        self.output_size, self.spatial_scale = pooling.size, pooling.spatial_scales[0]
        self.sampling_ratio, self.aligned, self.clockwise = pooling.sampling
        self.box_grad = box_grad

    def forward(self, input: Tensor, rois: Tensor) -> Tensor:
        """Pools `rois`, [K, 6], from `input`, [B, C, H, W], to [K, C, height, width]."""
        settings = self.output_size, [self.spatial_scale], self.sampling_ratio, self.aligned, self.clockwise
        return binding.call(
            roi_align.POOL, PoolArgs([input], rois, make_pooling(*settings), bool(self.box_grad))
        )

    def extra_repr(self) -> str:
        return _settings(self, "output_size spatial_scale sampling_ratio aligned clockwise box_grad")


class MultiLevelRoIAlignRotated(nn.Module):
    """`multi_level_roi_align_rotated` with its settings fixed."""

    __module__ = "rtkernels"  # the name that pickles store

    def __init__(
        self,
        output_size: int | Sequence[int],
        spatial_scales: Sequence[float],
        sampling_ratio: int = 0,
        aligned: bool = True,
        clockwise: bool = False,
        *,
        finest_scale: float = 56,
        box_grad: bool = False,
    ) -> None:
        super().__init__()
        pooling = make_pooling(output_size, spatial_scales, sampling_ratio, aligned, clockwise, finest_scale)
        self.output_size, self.spatial_scales = pooling.size, pooling.spatial_scales
        self.sampling_ratio, self.aligned, self.clockwise = pooling.sampling
        self.finest_scale, self.box_grad = pooling.finest_scale, box_grad

    def forward(self, features: Sequence[Tensor], rois: Tensor) -> Tensor:
        """Pools each of `rois`, [K, 6], from its level of `features`, to [K, C, height, width]."""
        settings = self.output_size, self.spatial_scales, self.sampling_ratio, self.aligned, self.clockwise
        pooling = make_pooling(*settings, self.finest_scale)
        return binding.call(roi_align.POOL, PoolArgs(list(features), rois, pooling, bool(self.box_grad)))

    def extra_repr(self) -> str:
        return _settings(
            self, "output_size spatial_scales sampling_ratio aligned clockwise finest_scale box_grad"
        )


class DeformConv2d(nn.Module):
    """`deform_conv2d` with its weight and bias, as torchvision's module."""

    __module__ = "rtkernels"  # the name that pickles store

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: int | Sequence[int],
        stride: int | Sequence[int] = 1,
        padding: int | Sequence[int] = 0,
        dilation: int | Sequence[int] = 1,
        groups: int = 1,
        bias: bool = True,
    ) -> None:
        super().__init__()
        for name, size in (("in_channels", in_channels), ("out_channels", out_channels)):
            if groups < 1 or size < 1 or size % groups:
                raise ValueError(f"{name} is {size}; expected a positive multiple of groups = {groups}")
        self.in_channels, self.out_channels, self.groups = in_channels, out_channels, groups
        self.kernel_size = make_pair("kernel_size", kernel_size)
        self.stride, self.padding, self.dilation = make_steps(stride, padding, dilation)
        self.weight = nn.Parameter(torch.empty(out_channels, in_channels // groups, *self.kernel_size))
        self.bias = nn.Parameter(torch.empty(out_channels)) if bias else None
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Draws the weight and the bias afresh, as `nn.Conv2d` does."""
        bound = math.prod(self.weight.shape[1:]) ** -0.5
        for parameter in (self.weight, self.bias):
            if parameter is not None:
                nn.init.uniform_(parameter, -bound, bound)

    def forward(self, input: Tensor, offset: Tensor, mask: Tensor | None = None) -> Tensor:
        """The three tensors and the result are those of `deform_conv2d`."""
        steps = make_steps(self.stride, self.padding, self.dilation)
        args = deform_conv.ConvolveArgs(input, offset, self.weight, self.bias, mask, *steps)
        return binding.call(deform_conv.CONVOLVE, args)

    def extra_repr(self) -> str:
        names = "in_channels out_channels kernel_size stride padding dilation groups"
        return f"{_settings(self, names)}, bias={self.bias is not None}"


def _settings(module: nn.Module, names: str) -> str:
    return ", ".join(f"{name}={getattr(module, name)}" for name in names.split())
