"""Small inputs, and comparison with the float64 reference."""

import torch

import rtkernels

LEVELS = [(7, 9), (4, 3)]
# Relative to the largest expected magnitude. For the half types, one rounding of the result.
TOLERANCE = {torch.float64: 1e-12, torch.float32: 2e-5, torch.float16: 6e-4, torch.bfloat16: 4e-3}


def attention_inputs(device="cpu", images=2, queries=5, heads=2, channels=32, points=4, levels=LEVELS):
    shape = images, queries, heads, len(levels), points
    value = torch.randn(images, sum(h * w for h, w in levels), heads, channels)
    return [x.to(device) for x in (value, torch.rand(*shape, 2) * 1.5 - 0.25, torch.randn(shape))]


def fused_inputs(device="cpu", reference=2, **sizes):
    value, locations, weights = attention_inputs(device, **sizes)
    points = torch.rand(*locations.shape[:2], locations.shape[3], reference).to(device)
    return [value, points, (locations - 0.5) * 6, weights.flatten(3) * 3]


def roi_inputs(device="cpu", boxes=6, channels=8, size=(11, 13), channels_last=False, images=2):
    features = torch.randn(images, channels, *size)
    rois = torch.rand(boxes, 6) * torch.tensor([0, size[1] + 4, size[0] + 4, 12, 9, 14]) - torch.tensor(
        [0, 2, 2, 0, 0, 7]
    )
    rois[:, 0] = torch.arange(boxes) % max(images, 1)
    if channels_last:
        features = features.contiguous(memory_format=torch.channels_last)
    return [features.to(device), rois.to(device)]


def attend(value, locations, weights, levels=LEVELS, **options):
    return rtkernels.ms_deform_attn(value, levels, locations, weights, **options)


def attend_fused(value, *others, levels=LEVELS):
    return rtkernels.ms_deform_attn_fused(value, levels, *others)


def pool(features, rois, size=(3, 2), scale=1.0, ratio=0, **options):
    return rtkernels.roi_align_rotated(features, rois, size, scale, ratio, box_grad=True, **options)


def with_gradients(function, inputs, gradient=None):
    """The output, then every input's gradient."""
    inputs = [x.detach().requires_grad_() for x in inputs]
    output = function(*inputs)
    if gradient is None:
        # Eighths, which every dtype holds exactly.
        gradient = torch.randint(-16, 17, output.shape, generator=torch.Generator().manual_seed(1)) / 8
    return [output.detach(), *torch.autograd.grad(output, inputs, gradient.to(output))]


def expected_from(function, inputs, gradient=None):
    with rtkernels.backend("reference"):
        return with_gradients(function, [x.cpu().double() for x in inputs], gradient)


def assert_close(found, expected):
    for position, (a, b) in enumerate(zip(found, expected, strict=True)):
        scale = b.abs().max().item() if b.numel() else 0
        torch.testing.assert_close(
            a.cpu().double(),
            b.cpu().double(),
            rtol=0,
            atol=TOLERANCE[a.dtype] * scale,
            msg=lambda text, i=position: f"result {i}: {text}",
        )


def assert_matches_reference(function, inputs):
    found = with_gradients(function, inputs)
    assert [x.dtype for x in found] == [x.dtype for x in (inputs[0], *inputs)]
    assert_close(found, expected_from(function, inputs))
    return found


def assert_identical(found, expected):
    for a, b in zip(found, expected, strict=True):
        torch.testing.assert_close(a, b, rtol=0, atol=0, equal_nan=True)


def call_with(function, names, inputs, defaults, changes):
    """By keyword, with the arguments in `changes` replaced, or passed through a function."""
    arguments = dict(zip(names.split(), inputs, strict=True)) | defaults
    return function(**arguments | {k: v(arguments[k]) if callable(v) else v for k, v in changes.items()})
