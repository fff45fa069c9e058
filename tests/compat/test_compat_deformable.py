"""The deformable stand-ins' functions, against torchvision and `grid_sample`."""

import itertools
import pickle
from types import ModuleType

import oracle
import pytest
import torch
from launches import launches
from torch.nn.functional import grid_sample
from torchvision.ops import deform_conv2d

from rtkernels.compat._deformable import convolution, dcnv2, internimage, sparse4d

LEVELS = torch.tensor([[5, 7], [3, 2]])


def filled(fill):
    fill(module := ModuleType("extension"))
    return module


def normal(device, *shapes):
    return [torch.randn(shape, dtype=torch.float64, device=device) for shape in shapes]


def assert_agrees(forward, backward, plain, tensors):
    """`backward` takes the incoming gradient, and `plain` is differentiated by autograd."""
    output = forward(*tensors)
    incoming = torch.randn_like(output)
    expected = oracle.with_gradients(plain, [x.cpu() for x in tensors], incoming.cpu())
    assert output.is_contiguous()
    torch.testing.assert_close([x.cpu() for x in (output, *backward(incoming))], expected)


def read(maps, x, y):
    """[B, H, W, D] at [B, ...] pixel positions."""
    grid = torch.stack([(2 * x + 1) / maps.shape[2] - 1, (2 * y + 1) / maps.shape[1] - 1], -1)
    found = grid_sample(maps.permute(0, 3, 1, 2), grid.flatten(1, -2)[:, None], align_corners=False)
    return found[:, :, 0].transpose(1, 2).unflatten(1, x.shape[1:])


def test_dcn_v2s_extension(device):
    extension, settings = filled(dcnv2.fill_extension), (2, 3, 2, 1, 1, 2, 1, 2, 2)
    tensors = normal(device, (2, 8, 7, 6), (2, 24, 4, 6), (2, 12, 4, 6), (6, 8, 2, 3), (6,))
    given = [tensors[i] for i in (0, 3, 4, 1, 2)]
    assert_agrees(
        lambda *_: extension.dcn_v2_forward(*given, *settings),
        lambda incoming: extension.dcn_v2_backward(*given, incoming, *settings),
        lambda x, offset, mask, *rest: deform_conv2d(x, offset, *rest, (2, 1), (1, 2), (1, 2), mask),
        tensors,
    )
    with pytest.raises(NotImplementedError, match="psroi_pooling_forward"):
        extension.dcn_v2_psroi_pooling_forward()


def test_dcn_v2s_module():
    layer, input = (
        dcnv2.DCN(8, 6, kernel_size=(3, 3), stride=1, padding=1).double(),
        *normal("cpu", (2, 8, 5, 6)),
    )
    assert list(layer.state_dict()) == ["weight", "bias", "conv_offset_mask.weight", "conv_offset_mask.bias"]
    torch.testing.assert_close(layer(input), torch.conv2d(input, layer.weight / 2, padding=1))
    layer.conv_offset_mask.reset_parameters()
    offset, logits = layer.conv_offset_mask(input).split([18, 9], 1)
    expected = deform_conv2d(input, offset, layer.weight, layer.bias, padding=1, mask=logits.sigmoid())
    torch.testing.assert_close(pickle.loads(pickle.dumps(layer))(input), expected)


@pytest.mark.parametrize("modulated", [False, True])
def test_detectron2s_functions(modulated):
    def ours(x, offset, weight, bias=None, mask=None):
        if modulated:
            return convolution.modulated_deform_conv(x, offset, mask, weight, bias, 2, 1, 1, 2, 2)
        return convolution.deform_conv(x, offset, weight, (2, 2), (1, 1), (1, 1), 2, 2)

    def plain(x, offset, weight, bias=None, mask=None):
        return deform_conv2d(x, offset, weight, bias, 2, 1, 1, mask)

    tensors = normal("cpu", (2, 8, 7, 6), (2, 36, 4, 3), (6, 4, 3, 3), (6,), (2, 18, 4, 3))[
        : 3 + 2 * modulated
    ]
    torch.testing.assert_close(oracle.with_gradients(ours, tensors), oracle.with_gradients(plain, tensors))


def plain_v3(input, offset, mask, kernel, stride, pad, dilation, scale, remove_center):
    """`offset` is [B, Ho, Wo, G, K, 2]."""
    taps = [(i, j) for j in range(kernel[1]) for i in range(kernel[0])]
    if remove_center:
        taps.remove((kernel[0] // 2, kernel[1] // 2))
    pixels = torch.meshgrid(*map(torch.arange, offset.shape[1:3]), indexing="ij")
    groups = [0] * offset.shape[3]
    for (group, maps), (k, tap) in itertools.product(enumerate(input.chunk(len(groups), 3)), enumerate(taps)):
        position = []
        for axis in (1, 0):
            centre = dilation[axis] * (kernel[axis] - 1) // 2
            moved = tap[axis] * dilation[axis] - centre + offset[..., group, k, 1 - axis]
            position.append(pixels[axis] * stride[axis] - pad[axis] + centre + scale * moved)
        groups[group] = groups[group] + read(maps, *position) * mask[..., group, k, None]
    return torch.cat(groups, 3)


WINDOWS = [
    (((3, 3), (1, 1), (1, 1), (1, 1), 1.0, 0), (5, 7), 9),
    (((3, 3), (1, 1), (1, 1), (1, 1), 2.0, 1), (5, 7), 8),
    (((2, 4), (2, 1), (0, 2), (2, 1), 0.5, 0), (2, 8), 8),
]


def settings_of(window):
    return *itertools.chain(*window[:4]), 2, 4, window[4]


@pytest.mark.parametrize(("window", "sides", "taps"), WINDOWS)
def test_dcnv3(device, window, sides, taps):
    extension, settings = filled(internimage.fill_v3), settings_of(window)
    last = (256, 1) if window[5] else (256,)  # its older Python passes no `remove_center`
    tensors = normal(device, (2, 5, 7, 8), (2, *sides, 4 * taps), (2, *sides, 2 * taps))
    assert_agrees(
        lambda *x: extension.dcnv3_forward(*x, *settings, *last),
        lambda incoming: extension.dcnv3_backward(*tensors, *settings, incoming, *last),
        lambda x, o, m: plain_v3(x, o.unflatten(3, (2, taps, 2)), m.unflatten(3, (2, taps)), *window),
        tensors,
    )
    with pytest.raises(ValueError, match="offset has shape"):
        extension.dcnv3_forward(tensors[0], tensors[1][:, 1:], tensors[2], *settings, *last)


@pytest.mark.parametrize(("window", "sides", "taps", "softmax"), [(*WINDOWS[0], False), (*WINDOWS[1], True)])
def test_dcnv4(device, window, sides, taps, softmax):
    def plain(input, fields):
        offset, mask = fields[..., : 6 * taps].unflatten(3, (2, -1)).split([2 * taps, taps], 4)
        return plain_v3(input, offset.unflatten(4, (taps, 2)), mask.softmax(4) if softmax else mask, *window)

    extension, settings, last = filled(internimage.fill_v4), settings_of(window), (window[5], 8, 64, softmax)
    tensors = normal(device, (2, 5, 7, 8), (2, *sides, 56))
    assert_agrees(
        lambda *x: extension.dcnv4_forward(*x, *settings, 256, *last),
        lambda incoming: extension.dcnv4_backward(*tensors, *settings, 256, incoming, *last),
        plain,
        tensors,
    )


def test_dcnv3_places_half_precision_offsets_exactly():
    input, window = torch.randn(1, 1, 700, 8).bfloat16(), ((3, 3), (1, 1), (1, 1), (1, 1), 1.5, 0)
    offset, mask = torch.randn(1, 1, 700, 2, 9, 2).bfloat16(), torch.rand(1, 1, 700, 2, 9).bfloat16()
    found = internimage.dcnv3_forward(input, offset.flatten(3), mask.flatten(3), *settings_of(window), 256)
    assert found.dtype == torch.bfloat16
    oracle.assert_close([found], [plain_v3(input.double(), offset.double(), mask.double(), *window)])


@pytest.mark.parametrize(("scale", "softmax", "count"), [(1, False, 1), (2, False, 2), (2, True, 4)])
def test_dcnv3_and_dcnv4_do_not_rebuild_their_grid(scale, softmax, count):
    settings = settings_of(((3, 3), (1, 1), (1, 1), (1, 1), scale, 0))
    input, offset, mask, fields = (torch.zeros(2, 5, 7, n).bfloat16() for n in (8, 36, 18, 56))
    v3 = launches(lambda: internimage.dcnv3_forward(input, offset, mask, *settings, 256))
    v4 = launches(lambda: internimage.dcnv4_forward(input, fields, *settings, 256, 0, 8, 64, softmax))
    assert v3 == ["sample_gather", "mul"][:scale] and len(v4) == count


def test_a_grid_from_inference_mode_serves_a_backward_pass():
    settings = settings_of(((3, 3), (1, 1), (1, 1), (1, 1), 3.0, 0))
    tensors = normal("cpu", (1, 2, 3, 8), (1, 2, 3, 36), (1, 2, 3, 18))
    with torch.inference_mode():
        output = internimage.dcnv3_forward(*tensors, *settings, 256)
    by_input, *_ = internimage.dcnv3_backward(*tensors, *settings, torch.ones(output.shape).double(), 256)
    torch.testing.assert_close((by_input * tensors[0]).sum(), output.sum())  # it is linear in the input


def read_level(value, start, sides, locations):
    """[B, S, D] at [B, ..., 2], from 0 to 1."""
    maps = value[:, start : start + sides.prod()].unflatten(1, sides.tolist())
    return read(maps, locations[..., 0] * sides[1] - 0.5, locations[..., 1] * sides[0] - 0.5)


def test_flash_deform_attn(device):
    def plain(value, fields):
        locations, weights = fields[..., :12].unflatten(3, (2, 3, 2)), fields[..., 12:].softmax(3)
        heads = []
        for head in range(2):
            levels = [
                read_level(value[:, :, head], 35 * i, LEVELS[i], locations[:, :, head, i]) for i in (0, 1)
            ]
            heads.append((torch.cat(levels, 2) * weights[:, :, head, :, None]).sum(2))
        return torch.cat(heads, 2)

    extension, levels = filled(internimage.fill_v4), (LEVELS.to(device), torch.tensor([0, 35], device=device))
    value, fields = normal(device, (2, 41, 2, 4), (2, 5, 2, 18))
    fields = fields / 3 + 0.5
    assert_agrees(
        lambda *_: extension.flash_deform_attn_forward(value, *levels, fields, 64, 3, 8, 64),
        lambda incoming: extension.flash_deform_attn_backward(value, *levels, fields, incoming, 64, 3, 1, 64),
        plain,
        [value, fields],
    )


def test_deformable_aggregation(device):
    def plain(feat, locations, weights):
        total = 0
        for camera, level in itertools.product(range(2), range(2)):
            at = locations[..., camera, :]
            found = read_level(feat, starts[camera, level], shapes[camera, level], at)
            seen = (at.amin(-1) > 0) & (at.amax(-1) < 1)
            total += (found * weights[..., camera, level, :].repeat_interleave(4, -1) * seen[..., None]).sum(
                2
            )
        return total

    def backward(incoming):
        totals = [torch.ones_like(x) for x in tensors]
        extension.deformable_aggregation_backward(tensors[0], *levels, *tensors[1:], incoming, *totals)
        return [total - 1 for total in totals]

    shapes, starts = torch.stack([LEVELS, LEVELS.flip(1)]).int(), torch.tensor([[0, 35], [41, 76]]).int()
    extension, levels = filled(sparse4d.fill_extension), (shapes.to(device), starts.to(device))
    tensors = normal(device, (2, 82, 8), (2, 5, 3, 2, 2), (2, 5, 3, 2, 2, 2))
    tensors[1] = tensors[1] / 2 + 0.5
    tensors[1][0, 0, :2] = torch.tensor([[0, 0.5], [0.5, 1]])  # the edge itself does not count
    assert_agrees(
        lambda x, *rest: extension.deformable_aggregation_forward(x, *levels, *rest), backward, plain, tensors
    )
    with pytest.raises(ValueError, match="the levels start at"):
        extension.deformable_aggregation_forward(
            tensors[0].cpu(), shapes, starts % 41, *(x.cpu() for x in tensors[1:])
        )
