"""`Sampler.sample`, weights with parameters, and normalised ones."""

import pickle

import pytest
import sympy
import torch
from lab_helpers import ATTENTION, keep_cases
from oracle import assert_close

import rtkernels
from rtkernels import lab
from rtkernels.runtime.cpu.kernel import CpuKernel
from rtkernels.runtime.cuda import nvrtc
from rtkernels.verify.calls import Call
from rtkernels.verify.verifier import results


@pytest.fixture(scope="module")
def gaussian():
    return lab.Sampler(lambda d, s: sympy.exp(-((d / s) ** 2) / 2), 2.5, ("wrap", "zeros"), normalize=True)


def inputs(space=(5, 7), groups=3):
    points = (torch.rand(2, 6, groups, 2, len(space)) * 120 - 20).floor() / 10 + 0.05
    return torch.randn(2, *space, 3, 4), points, torch.randn(3, 2)


def gaussian_by_matrices(value, points, weights, width):
    """Every pixel of a wide range is weighed, with no footprint."""
    pixels = torch.arange(-14, 21)
    distances = (points[..., None] - pixels).abs()
    factors = (-((distances / width.view(-1, 1, 1, 1)) ** 2) / 2).exp() * (distances < 2.5)
    across, down = (factors / factors.sum(-1, keepdim=True)).unbind(-2)
    return torch.einsum(
        "bqgpy,bqgpx,gp,byxgd->bqgd", down[..., 14:19], across, weights, value[:, :, pixels % 7]
    )


def with_parameters(sampler):
    return lambda *x: sampler.sample(*x[:3], parameters=x[3:])


def compare(function, expected_function, tensors, device="cpu"):
    call = Call("", tensors, {}, tuple(range(len(tensors))))
    found = results(call.on(device), function)
    with rtkernels.backend("reference"):
        assert_close(found, results(call.map(torch.Tensor.double), expected_function))


@pytest.mark.parametrize("width", [0.8, [0.5, 1.0, 2.0]])
def test_a_learnt_gaussian_and_its_gradients(gaussian, device, width):
    compare(with_parameters(gaussian), gaussian_by_matrices, (*inputs(), torch.tensor(width)), device)


def test_the_reference_is_that_gaussian_too(gaussian):
    with rtkernels.backend("reference"):
        compare(with_parameters(gaussian), gaussian_by_matrices, (*inputs(groups=1), torch.rand(3) + 0.5))


def test_new_values_compile_nothing_and_are_not_replayed(gaussian, monkeypatch):
    value, points, weights = inputs()
    gaussian.sample(value, points, weights, parameters=[1.0])
    monkeypatch.setattr(CpuKernel, "__init__", None)
    for width in torch.tensor([0.6, 0.9, 1.7]):
        expected = gaussian_by_matrices(value, points, weights, width)
        assert_close([gaussian.sample(value, points, weights, parameters=[width])], [expected])
    arrays = gaussian.sample(value.numpy(), points.numpy(), weights.numpy(), parameters=[1.7])
    assert_close([torch.from_numpy(arrays)], [expected])


def test_every_function_with_shared_points_on_corners(device):
    def weight(d, a, b):
        ellipse = sympy.Piecewise((sympy.sqrt(2 - (d / a) ** 2), d < a), (sympy.cos(d) * sympy.log(b), True))
        return sympy.Max(0, 1 - d / a) + sympy.sinc(3 * d / b) + abs(sympy.tanh(d - b)) + d**b + ellipse

    function = with_parameters(lab.Sampler(weight, 2, "reflect"))
    value, points, weights = inputs((6,), groups=1)
    tensors = value, (points * 2).round() / 2, weights, torch.tensor(1.0), torch.tensor([1.25, 1.75, 2.25])
    compare(function, function, tensors, device)


def test_a_tent_with_a_parameter_has_the_built_in_slopes_at_whole_numbers():
    tent, (value, points, weights) = lab.Sampler(lambda d, s: sympy.Max(0, 1 - d / s), 2), inputs((6,))
    compare(lambda *x: tent.sample(*x, parameters=[1]), rtkernels.sample, (value, points.round(), weights))


def test_normalised_weights_and_reflection_in_attention(device):
    """Twice the tent, normalised, is the tent."""
    call, padding = ATTENTION.call(), "reflect"

    def by_sample(value, levels, locations, weights):
        planes = value.split([h * w for h, w in levels], 1)
        by_level = zip(levels, planes, locations.unbind(3), weights.unbind(3), strict=True)
        return sum(
            rtkernels.sample(
                plane.unflatten(1, sides), own * torch.tensor(sides[::-1]) - 0.5, w, border=padding
            )
            for sides, plane, own, w in by_level
        ).flatten(2)

    call = call.map(lambda x: x + 0.013, (2,))  # off the kinks
    found = results(
        call.on(device), lab.Sampler(lambda d: 2 - 2 * d, 1, padding, normalize=True).ms_deform_attn
    )
    with rtkernels.backend("reference"):
        assert_close(found, results(call.map(torch.Tensor.double), by_sample))


def test_it_is_checked_pickled_and_compiled(gaussian, monkeypatch):
    keep_cases(monkeypatch, "sample", lambda case: case.placement == "not finite" or len(case.space) == 3)
    report = lab.check(gaussian)
    assert report, report
    tensors = *inputs(), torch.tensor(0.7)
    expected, copy = with_parameters(gaussian)(*tensors), pickle.loads(pickle.dumps(gaussian))
    assert torch.equal(
        torch.compile(with_parameters(copy), fullgraph=True, backend="eager")(*tensors), expected
    )
    assert copy._key == gaussian._key
    assert not any(nvrtc.compile_for(kernel, 90).spill_bytes for kernel in gaussian._kernels())


WIDTH = torch.nn.Parameter(torch.tensor(2.0))


@pytest.mark.parametrize(
    "weight",
    [lambda d: 1 - d / WIDTH, lambda d: sympy.exp(WIDTH) * d, lambda d: d * WIDTH.item(), lambda d: WIDTH],
)
def test_a_tensor_in_the_formula_is_refused(weight):
    with pytest.raises(TypeError, match=r"uses a tensor.*parameters="):
        lab.Sampler(weight, 1)


def test_mistakes_are_named(gaussian):
    value, points, weights = inputs()
    for call, words in [
        (lambda: gaussian.sample(value, points), "has 0 parameters; expected 1"),
        (lambda: gaussian.sample(value, points, parameters=[1, 2]), "has 2 parameters; expected 1"),
        (lambda: gaussian.sample(value, points, parameters=WIDTH), "expected a list"),
        (lambda: gaussian.sample(value, points, parameters=[weights]), r"parameters\[0\] has shape"),
        (lambda: gaussian.sample(*inputs((3, 3, 3)), parameters=[1]), "one border, or three"),
        (lambda: ATTENTION.call().run(gaussian.ms_deform_attn), "Only Sampler.sample"),
        (lambda: lab.Sampler(lambda d: 1, 5).sample(*inputs((3, 3, 3))), "the limit is 512"),
        (lambda: lab.Sampler(lambda d, s: sympy.besseli(0, s * d), 1), "with parameters, expected"),
        (lambda: lab.Sampler(lambda d, s: sympy.sin(s * d) / d, 1), "sinc or Piecewise"),
    ]:
        with pytest.raises((TypeError, ValueError), match=words):
            call()
