import copy
import math
import pickle

import numpy as np
import pytest
import sympy
import torch
from lab_helpers import ATTENTION, gradients, keep_cases
from torch.nn.functional import grid_sample

import rtkernels
from rtkernels import lab
from rtkernels.cli.suites.filters import cubic
from rtkernels.lab._filter_compiler import Arithmetic
from rtkernels.ops.attention.record import Attention
from rtkernels.ops.roi_align.record import RoIAlign


def bicubic_attention(value, levels, locations, weights, padding="zeros"):
    maps = value.permute(0, 2, 3, 1).flatten(0, 1).split([h * w for h, w in levels], 2)
    grids = (2 * locations - 1).transpose(1, 2).flatten(0, 1).unbind(2)
    samples = [
        grid_sample(level.unflatten(2, size), grid, "bicubic", padding, False)
        for level, size, grid in zip(maps, levels, grids, strict=True)
    ]
    sums = (torch.stack(samples, 3) * weights.transpose(1, 2).flatten(0, 1)[:, None]).sum((3, 4))
    return sums.reshape(len(value), -1, sums.shape[2]).transpose(1, 2)


def assert_same(call, device, function, expected_function, tolerance=2e-4):
    found = [x.cpu().double() for x in gradients(call.on(device), function)]
    with rtkernels.backend("reference"):
        expected = gradients(call.map(torch.Tensor.double), expected_function)
    torch.testing.assert_close(found, expected, atol=tolerance, rtol=tolerance)


@pytest.mark.parametrize(
    "tent",
    [lambda d: 1 - d, lambda d: sympy.Max(0, 1 - d), lambda d: sympy.Piecewise((1 - d, d < 1), (0, True))],
)
def test_the_tent_is_the_built_in_attention_at_pixel_centres_too(tent, device):
    assert_same(ATTENTION.call(), device, lab.Sampler(tent, 1).ms_deform_attn, None)


@pytest.mark.parametrize(("border", "padding"), [("zeros", "zeros"), ("clamp", "border")])
def test_the_cubic_is_grid_samples_bicubic(border, padding, device):
    sampler = lab.Sampler(cubic, 2, border)
    assert_same(ATTENTION.call(), device, sampler.ms_deform_attn, lambda *x: bicubic_attention(*x, padding))


def test_float64_keeps_its_precision():
    call = Attention(placement="borders", dtype=torch.float64).call()
    assert_same(call, "cpu", lab.Sampler(cubic, 2).ms_deform_attn, bicubic_attention, 1e-11)


def test_wrap_reads_a_map_that_repeats_sideways(device):
    def tiled(value, levels, locations, weights):
        maps = value.split([h * w for h, w in levels], 1)
        wide = [
            m.unflatten(1, size).repeat(1, 1, 7, 1, 1).flatten(1, 2)
            for m, size in zip(maps, levels, strict=True)
        ]
        moved = torch.stack([(locations[..., 0] + 3) / 7, locations[..., 1]], -1)
        return bicubic_attention(torch.cat(wide, 1), [(h, 7 * w) for h, w in levels], moved, weights)

    call = Attention(queries=9, placement="borders", levels=((4, 7), (3, 1))).call()
    assert_same(call, device, lab.Sampler(cubic, 2, ("wrap", "zeros")).ms_deform_attn, tiled)


def test_roi_align_is_the_mean_of_bicubic_samples(device):
    def pooled(input, rois, size, scale, ratio, aligned, clockwise, box_grad):
        x, y, width, height = (rois[:, 1:5] * scale).T[..., None, None]
        cos, sin = rois[:, 5, None, None].cos(), rois[:, 5, None, None].sin()
        v, u = ((torch.arange(n * ratio, dtype=torch.float64) + 0.5) / (n * ratio) - 0.5 for n in size)
        u, v = u * width, v[:, None] * height
        grid = torch.stack(
            [(x + u * cos + v * sin) / input.shape[3], (y - u * sin + v * cos) / input.shape[2]], -1
        )
        samples = grid_sample(input[rois[:, 0].long()], 2 * grid - 1, "bicubic", "zeros", False)
        return torch.nn.functional.avg_pool2d(samples, ratio)

    call = RoIAlign(images=2, boxes=12, placement="borders").call()
    assert_same(call, device, lab.Sampler(cubic, 2).roi_align_rotated, pooled)


@pytest.mark.parametrize(
    ("operator", "border"), [("ms_deform_attn", "wrap"), ("roi_align_rotated", ("wrap", "clamp"))]
)
def test_check_passes_a_wide_filter_with_a_corner_between_pixels(operator, border, monkeypatch):
    for name in ("attention", "roi_align"):
        keep_cases(monkeypatch, name, lambda case: case.quick and case.dtype == torch.float32)
    spline = lab.Sampler(
        lambda d: sympy.Piecewise((0.75 - d**2, d < 0.5), ((d - 1.5) ** 2 / 2, True)), 1.5, border
    )
    report = lab.check(getattr(spline, operator))
    assert report, report


class InPython(Arithmetic):
    """In float64, whichever dtype's coefficients are used."""

    number, select = float, staticmethod(np.where)

    def call(self, name, a, b, c):
        assert name == "fma"
        return a * b + c


@pytest.mark.parametrize(
    ("weight", "radius"),
    [
        (lambda d: 3 * sympy.sin(sympy.pi * d) * sympy.sin(sympy.pi * d / 3) / (sympy.pi * d) ** 2, 3),
        (lambda d: sympy.exp(-8 * d**2), 1.3),
        (lambda d: sympy.besseli(0, 4 * sympy.sqrt(1 - d**2 / 4)) / 11, 2),
        (lambda d: 1 - d ** sympy.Rational(3, 2), 1),
        (lambda d: sympy.Min(1, 2 - 2 * d**2), 1),
        (lambda d: 1, 0.5),
    ],
)
def test_any_formula_and_its_derivative_are_matched_to_rounding(weight, radius):
    profile, d = lab.Sampler(weight, radius)._profile, sympy.Symbol("d", positive=True)
    exact = sympy.lambdify(d, [sympy.S(weight(d)), sympy.diff(weight(d), d)], "mpmath")
    for distance in np.linspace(0.013, math.ceil(radius) - 0.017, 23):
        expected = [float(x) for x in exact(distance)] if distance < radius else [0, 0]
        for dtype, tolerance in (("float32", 1e-6), ("float64", 1e-12)):
            found = profile.evaluate(InPython(dtype), -int(distance), [distance], True)
            np.testing.assert_allclose(found, expected, atol=tolerance)


def test_lanczos_is_finite_where_its_formula_is_not():
    sampler = lab.Sampler(lambda d: sympy.sinc(sympy.pi * d) * sympy.sinc(sympy.pi * d / 3), 3)
    value = torch.randn(1, 32, 1, 1)
    location = torch.tensor([2.5 / 8, 1.5 / 4]).view(1, 1, 1, 1, 1, 2).requires_grad_()
    sample = sampler.ms_deform_attn(value, [(4, 8)], location, torch.ones(1, 1, 1, 1, 1))
    torch.testing.assert_close(sample.item(), value[0, 10].item(), atol=1e-6, rtol=0)
    assert torch.autograd.grad(sample, location)[0].isfinite().all()


def test_far_outside_a_clamped_map_the_weights_still_follow_the_position(device):
    sampler = lab.Sampler(lambda d: 1 - d**2, 1, "clamp")
    location = torch.tensor([40.75, -30.0], device=device).view(1, 1, 1, 1, 1, 2)
    ones = torch.ones(1, 1, 1, 1, device=device)
    sample = sampler.ms_deform_attn(ones, [(1, 1)], location, ones[None])
    assert sample.item() == (2 - 0.25**2 - 0.75**2) * (2 - 2 * 0.5**2)


def test_a_block_changes_the_filter_everywhere_but_in_the_discrete_read():
    sampler, call, discrete = lab.Sampler(cubic, 2), ATTENTION.call(), Attention(form="discrete").call()
    with sampler:
        found, picked = call.run(), discrete.run()
        with rtkernels.backend("reference"):
            by_reference = call.run()
    torch.testing.assert_close([found, by_reference], [call.run(bicubic_attention)] * 2)
    assert torch.equal(picked, discrete.run())


def test_a_sampler_compiles_for_a_gpu_and_survives_pickling_and_torch_compile():
    sampler, call = lab.Sampler(cubic, 2, "clamp"), ATTENTION.call()
    assert "attention_backward" in sampler.resources(80, inputs=call)
    expected = call.run(sampler.ms_deform_attn)
    assert torch.equal(call.run(pickle.loads(pickle.dumps(sampler)).ms_deform_attn), expected)
    assert torch.equal(
        call.run(torch.compile(sampler.ms_deform_attn, fullgraph=True, backend="eager")), expected
    )
    assert copy.deepcopy(sampler) is sampler


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((lambda d: 1 - d, 0), "radius is 0"),
        ((lambda d: 1 - d, 100), "the limit is 8"),
        ((lambda d: 1 - d, 1, "mirror"), "border is 'mirror'"),
        ((lambda d: 1 - d if d < 1 else 0, 1), "Piecewise"),
        ((lambda d: math.exp(d), 1), "SymPy's functions"),
        ((lambda d: "1 - d", 1), "SymPy"),
        ((lambda d: sympy.Symbol("a") - d, 1), r"depends on \['a'\]"),
        ((lambda d: sympy.sqrt(1 - d), 2), "not a real number"),
        ((lambda d: sympy.Piecewise((1, d < 1)), 2), "not a real number"),
        ((lambda d: 1 / d, 1), "without bound"),
    ],
)
def test_a_filter_that_makes_no_sense_is_refused(arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        lab.Sampler(*arguments)
