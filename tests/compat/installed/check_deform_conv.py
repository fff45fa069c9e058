"""mmcv's deformable convolutions and mmdet's DyHead, against torchvision's operator."""

import math
from types import SimpleNamespace

import pytest
import torch
from mmcv import _ext, ops
from torchvision.ops import deform_conv2d

import rtkernels

STEPS = (2, 1), (1, 2), (1, 2)


@pytest.fixture(params=["functions", "extension"])
def api(request):
    if request.param == "functions":
        return SimpleNamespace(v1=ops.deform_conv2d, v2=ops.modulated_deform_conv2d)
    v1, v2 = ops.deform_conv.DeformConv2dFunction, ops.modulated_deform_conv.ModulatedDeformConv2dFunction
    return SimpleNamespace(v1=v1.apply, v2=v2.apply)


def inputs():
    shapes = (2, 8, 7, 6), (2, 24, 4, 6), (6, 4, 2, 3), (6,), (2, 12, 4, 6)
    return [torch.randn(shape, dtype=torch.float64) for shape in shapes]


def results(function, tensors):
    leaves = [x.detach().requires_grad_() for x in tensors]
    output = function(*leaves)
    return output, *torch.autograd.grad(output.sin().sum(), leaves)


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize("backend", ["auto", "reference"])
def test_v1_and_v2(api, layout, backend):
    tensors = [x.contiguous(memory_format=layout) if x.dim() == 4 else x for x in inputs()]
    with rtkernels.backend(backend):
        v1 = results(lambda *x: api.v1(*x, *STEPS, 2, 2), tensors[:3])
        v2 = results(lambda x, o, w, b, m: api.v2(x, o, m, w, b, *STEPS, 2, 2), tensors)
    torch.testing.assert_close(v1, results(lambda *x: deform_conv2d(*x, None, *STEPS), tensors[:3]))
    torch.testing.assert_close(v2, results(lambda *x: deform_conv2d(*x[:4], *STEPS, x[4]), tensors))


def test_gradients_are_added_where_mmcv_adds_them():
    input, offset, weight = tensors = inputs()[:3]
    output, *expected = results(lambda *x: deform_conv2d(*x, None, *STEPS), tensors)
    found, settings = [torch.ones_like(x) for x in tensors], (3, 2, 1, 2, 2, 1, 2, 1, 2, 2)
    _ext.deform_conv_backward_input(input, offset, output.cos(), *found[:2], weight, None, *settings, 1)
    _ext.deform_conv_backward_parameters(input, offset, output.cos(), found[2], None, None, *settings, 0.5, 1)
    torch.testing.assert_close(found, [1 + expected[0], expected[1], 1 + expected[2] / 2])


def test_oversized_offsets_are_read_from_the_start_of_each_image(api):
    def leading(field, channels):
        return torch.stack([x.flatten()[: channels * 24].view(channels, 4, 6) for x in field])

    input, _, weight, *_ = inputs()
    tensors = input, torch.randn(2, 36, 7, 11, dtype=torch.float64), weight
    torch.testing.assert_close(
        results(
            lambda x, f, w: api.v2(x, f[:, :24], f[:, 24:], w, None, *STEPS, 2, 2),
            tensors,
        ),
        results(
            lambda x, f, w: deform_conv2d(x, leading(f[:, :24], 24), w, None, *STEPS, leading(f[:, 24:], 12)),
            tensors,
        ),
    )


def test_dyhead_trains():
    from mmdet.models.necks import DyHead

    neck = DyHead(32, 32, num_blocks=1, zero_init_offset=False)
    outputs = neck([torch.randn(2, 32, 8 >> level, 12 >> level) for level in range(3)])
    sum(x.square().sum() for x in outputs).backward()
    assert 0 < neck.dyhead_blocks[0].spatial_conv_offset.weight.grad.abs().sum() < math.inf


@pytest.mark.parametrize(
    ("rows", "groups", "words"),
    [(3, (2, 2), "offset has shape"), (4, (1, 2), "1 groups"), (4, (2, 1), "1 deformable groups")],
)
def test_what_mmcv_would_misread_is_refused(api, rows, groups, words):
    input, offset, weight, bias, mask = inputs()
    with pytest.raises(ValueError, match=words):
        api.v2(input, offset[:, :, :rows], mask, weight, bias, *STEPS, *groups)
