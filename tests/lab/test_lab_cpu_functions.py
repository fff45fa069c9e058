"""A variant whose CPU kernels are the user's. Most are left as plain Python here, which compiles nothing."""

import math

import numba
import numpy as np
import pytest
import torch
from lab_helpers import ATTENTION, corners

import rtkernels
from rtkernels import lab
from rtkernels.ops.attention.record import Attention
from rtkernels.ops.boxes.record.iou import Overlap
from rtkernels.ops.roi_align.record import RoIAlign
from rtkernels.verify.records import records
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
