"""All the samplers in one model, through Inductor and export, with maps whose sizes vary too."""

import pytest
import torch
from oracle import (
    assert_close,
    assert_identical,
    attend,
    attend_fused,
    expected_from,
    fused_inputs,
    pool,
    roi_inputs,
    with_gradients,
)

import rtkernels


class Everything(torch.nn.Module):
    def forward(self, fine, coarse, points, offsets, logits, rois):
        levels = [fine.shape[2:], coarse.shape[2:]]
        value = torch.cat([fine.flatten(2), coarse.flatten(2)], 2).transpose(1, 2).unflatten(2, (2, 32))
        results = [
            attend_fused(value, points, offsets, logits, levels=levels),
            attend(value, offsets.sigmoid(), logits.view(offsets.shape[:5]), levels),
            pool(fine, rois),
            rtkernels.multi_level_roi_align_rotated([fine, coarse], rois, 2, [1, 0.5], finest_scale=2),
        ]
        return torch.cat([result.flatten() for result in results])


def everything_inputs(device, images, levels, queries, boxes):
    maps = [torch.randn(images, 64, *size, device=device) for size in levels]
    return [
        *maps,
        *fused_inputs(device, images=images, queries=queries)[1:],
        roi_inputs(device, boxes, images=images)[1],
    ]


@pytest.mark.parametrize("backend", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)], indirect=True)
def test_compile_whole_with_dynamic_shapes(device):
    compiled = torch.compile(Everything(), fullgraph=True, dynamic=True)
    first = everything_inputs(device, 3, [(7, 9), (5, 13)], 11, 10)
    assert_close(with_gradients(compiled, first), expected_from(Everything(), first))
    other = everything_inputs(device, 4, [(8, 6), (3, 5)], 14, 9)
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_close(with_gradients(compiled, other), expected_from(Everything(), other))


@pytest.mark.parametrize("strict", [False, True])
def test_export_keeps_sizes_dynamic(strict):
    free, (images, queries, boxes) = torch.export.Dim.DYNAMIC, torch.export.dims("images", "queries", "boxes")
    shapes = [{0: images, 2: free, 3: free}] * 2 + [{0: images, 1: queries}] * 3 + [{0: boxes}]
    inputs = tuple(everything_inputs("cpu", 3, [(7, 9), (5, 13)], 11, 10))
    program = torch.export.export(Everything(), inputs, dynamic_shapes=shapes, strict=strict)
    other = everything_inputs("cpu", 2, [(8, 6), (3, 5)], 14, 0)
    assert_identical([program.module()(*other)], [Everything()(*other)])
