"""A variant whose CPU kernels are the user's. Most are left as plain Python here, which compiles nothing."""

import math

import numba
import numpy as np
import pytest
import torch
import torchvision
from lab_helpers import ATTENTION, corners

import rtkernels
from rtkernels import lab
from rtkernels.ops.attention.record import Attention
from rtkernels.ops.boxes.record import Overlap
from rtkernels.ops.deform_conv.record import DeformConv
from rtkernels.ops.roi_align.record import RoIAlign
from rtkernels.ops.sample.record.sample import Sample
from rtkernels.verify.records import functions, records
from rtkernels.verify.verifier import Verifier


def taps(shapes, locations):
    starts = np.cumsum(shapes.prod(1)) - shapes.prod(1)
    for index in np.ndindex(locations.shape[:5]):
        (height, width), (x, y) = shapes[index[3]], locations[index].astype(float)
        for pixel, weight, by_x, by_y in corners(x * width - 0.5, y * height - 0.5, height, width):
            yield index, (index[0], starts[index[3]] + pixel, index[2]), weight, (by_x * width, by_y * height)


def forward(value, shapes, locations, weights, out):
    out[...] = 0
    for index, pixel, weight, _ in taps(shapes, locations):
        out[index[:3]] += weights[index] * weight * value[pixel]


def backward(value, shapes, locations, weights, grad_out, grad_value, grad_locations, grad_weights):
    for index, pixel, weight, slopes in taps(shapes, locations):
        dot = grad_out[index[:3]] @ value[pixel]
        grad_value[pixel] += weights[index] * weight * grad_out[index[:3]]
        grad_weights[index] += weight * dot
        grad_locations[index] += weights[index] * dot * np.array(slopes)


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"points": (3, 1)},
        {"form": "fused points", "dtype": torch.float64},
        {"form": "fused boxes", "dtype": torch.bfloat16},
    ],
)
def test_functions_of_the_plain_form_serve_every_form_of_attention(changes):
    used = []
    variant = lab.Variant(
        rtkernels.ms_deform_attn,
        forward=lambda *arrays: used.append(forward(*arrays)),
        backward=lambda *arrays: used.append(backward(*arrays)),
    )
    case = Attention(placement="borders", **changes)
    assert Verifier("cpu", variant._bound(case.call().function)).run(case) is None
    assert len(used) == 2


def test_functions_of_one_level_serve_a_pyramid():
    def pool(input, rois, scale, ratio, aligned, clockwise, out):
        arrays = torch.tensor(input), torch.tensor(rois)
        with rtkernels.backend("reference"):
            out[...] = 2 * rtkernels.roi_align_rotated(
                *arrays, out.shape[2:], scale, ratio, aligned, clockwise
            )

    def spread(grad_out, rois, scale, ratio, aligned, clockwise, grad_input):
        grad_input += scale * len(rois)

    variant = lab.Variant(rtkernels.multi_level_roi_align_rotated, forward=pool, backward=spread)
    maps = [torch.randn(1, 3, n, n, dtype=torch.float16, requires_grad=True) for n in (8, 4)]
    maps[0].data = maps[0].data.contiguous(memory_format=torch.channels_last)
    rois = torch.tensor([[0, 8, 8, 4, 4, 0.3], [0, 8, 8, 12, 9, 1.0], [0, 5, 5, 3, 5, 2.0]])
    arguments = maps, rois, 2, [0.5, 0.25]
    found = variant(*arguments, finest_scale=4)
    with rtkernels.backend("reference"):
        torch.testing.assert_close(
            found, 2 * rtkernels.multi_level_roi_align_rotated(*arguments, finest_scale=4)
        )
    found.sum().backward()
    assert [level.grad.unique().tolist() for level in maps] == [[1.0], [0.25]]
    rois[1, 0] = 5
    with pytest.raises(ValueError, match=r"rois\[1\] has batch index 5"):
        variant(*arguments)


def test_an_iou_function_is_used():
    variant = lab.Variant(rtkernels.box_iou_rotated, forward=lambda a, b, iof, clockwise, out: out.fill(iof))
    assert Overlap(mode="iof").call().run(variant).tolist() == [[1.0] * 3] * 5


def by_reference(function, *arguments, **keywords):
    with rtkernels.backend("reference"):
        return function(*[torch.tensor(x) if isinstance(x, np.ndarray) else x for x in arguments], **keywords)


def counted(used, **functions):
    return {which: lambda *given, f=f: (used.append(f), f(*given))[1] for which, f in functions.items()}


def sampled(points, sides):
    """Each pixel that a point reads, and its weight."""
    for steps in np.ndindex((2,) * len(points)):
        pixel = np.floor(points) + steps
        if np.isfinite(pixel).all() and (pixel >= 0).all() and (pixel < sides[::-1]).all():
            yield tuple(pixel[::-1].astype(int)), (1 - abs(points - pixel)).prod()


def gather(value, points, weights, batch, out):
    out[...] = 0
    for (row, group, point), weight in np.ndenumerate(weights):
        for pixel, share in sampled(points[row, group, point], value.shape[1:-2]):
            out[row, group] += weight * share * value[(batch[row], *pixel, group)]


def scatter(grad_out, points, weights, batch, grad_value):
    for (row, group, point), weight in np.ndenumerate(weights):
        for pixel, share in sampled(points[row, group, point], grad_value.shape[1:-2]):
            grad_value[(batch[row], *pixel, group)] += weight * share * grad_out[row, group]


@pytest.mark.parametrize(
    ("changes", "calls"),
    [
        ({"more_rows": (2,), "weights": "broadcast"}, 2),
        ({"space": (3, 4, 5), "batch": True, "shared_points": True, "weights": "none", "origin": False}, 2),
        ({"space": (7,), "dtype": torch.bfloat16, "shared_points": True}, 2),
        ({"border": "wrap"}, 0),
    ],
)
def test_functions_of_the_plain_form_serve_sample(changes, calls):
    variant = lab.Variant(rtkernels.sample, **counted(used := [], forward=gather, backward=scatter))
    assert Verifier("cpu", variant).run(Sample(placement="borders", **changes)) is None
    assert len(used) == calls


@pytest.mark.parametrize(
    "changes", [{"groups": 2, "stride": (2, 1)}, {"modulated": False, "channels_last": True}]
)
def test_functions_of_the_plain_form_serve_the_convolution(changes):
    def convolve(input, offset, weight, bias, mask, stride, padding, dilation, out):
        out[...] = by_torchvision(
            *map(torch.tensor, (input, offset, weight, bias, mask)), stride, padding, dilation
        )

    def by_torchvision(input, offset, weight, bias, mask, *steps):
        return torchvision.ops.deform_conv2d(input, offset, weight, bias, *steps, mask)

    def differentiate(*given):
        leaves = [torch.tensor(x, requires_grad=True) for x in given[:5]]
        with torch.enable_grad():
            by_torchvision(*leaves, *given[5:8]).backward(torch.tensor(given[8]))
        for target, leaf in zip(given[9:], leaves, strict=True):
            target += leaf.grad.numpy()

    variant = lab.Variant(
        rtkernels.deform_conv2d, **counted(used := [], forward=convolve, backward=differentiate)
    )
    assert Verifier("cpu", variant).run(DeformConv(**changes)) is None
    assert len(used) == 2


@pytest.mark.parametrize("name", ["nms", "quadri_nms"])
def test_an_nms_function_returns_the_indices(name):
    case, (function,) = records()[name].examples[0], records()[name].functions
    forward = lambda *given: by_reference(getattr(rtkernels, function), *given)[1].numpy()  # noqa: E731
    assert Verifier("cpu", lab.Variant(function, **counted(used := [], forward=forward))).run(case) is None
    assert len(used) == 1
    assert case.call().run(lab.Variant(function, forward=lambda *_: [3, 1]))[1].tolist() == [3, 1]
    with pytest.raises(ValueError, match="expected the indices of the kept ones among 12 boxes"):
        case.call().run(lab.Variant(function, forward=lambda *_: [12]))


def test_every_public_operator_takes_a_forward_function():
    assert all("forward" in x.kernels.plain_forms for name, x in functions().items() if name[0] != "_")
    variant = lab.Variant(rtkernels.box_iou_quadri, forward=lambda a, b, iof, out: out.fill(a.shape[1]))
    assert variant(torch.rand(2, 8), torch.rand(1, 8)).tolist() == [[8], [8]]


def test_check_finds_a_numba_function_that_overruns():
    @numba.njit
    def unguarded(value, shapes, locations, weights, out):
        out[0, 0, 0, 0] = value[0, value.shape[1] * 10**9, 0, 0]

    assert lab.check(lab.Variant(rtkernels.ms_deform_attn, forward=unguarded)).failure.kind == "overrun"


def test_check_finds_what_a_function_leaves_unwritten():
    variant = lab.Variant(rtkernels.roi_align_rotated, forward=lambda *arguments: None)
    failure = lab.check(variant, inputs=RoIAlign().call()).failure
    assert failure.kind == "unwritten output"
    assert failure.inputs.args[1].shape == (1, 6)


def test_check_calls_it_a_race_when_only_the_parallel_function_is_wrong(monkeypatch):
    def parallel(*arrays):
        forward(*arrays)
        arrays[-1][0, 0, 0, 0] = math.pi

    # A real race shows only when threads happen to collide, so these two stand in for one.
    parallel.targetoptions = {"parallel": True}
    monkeypatch.setattr("rtkernels.lab._check._bounds_checked", lambda function: function and forward)
    monkeypatch.setitem(vars(records()["attention"].kernels), "contention", ())
    variant = lab.Variant(rtkernels.ms_deform_attn, forward=parallel)
    assert lab.check(variant, inputs=ATTENTION.call()).failure.kind == "race"
