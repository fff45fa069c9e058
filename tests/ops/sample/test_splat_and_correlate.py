"""What is particular to `sample`'s two transposes. tests/conformance has the rest."""

import math
from dataclasses import replace

import numpy as np
import onnxruntime
import pytest
import torch
from oracle import assert_close

import rtkernels
from rtkernels import lab
from rtkernels.ops.sample.record import correlate, splat
from rtkernels.ops.sample.record.correlate import Correlate
from rtkernels.ops.sample.record.sample import Sample
from rtkernels.ops.sample.record.splat import Splat
from rtkernels.torch import memory
from rtkernels.verify.verifier import oracle, results


def three_sums(operators, case, **settings):
    """The sum of rows * sample(value, weights), from each of the three functions."""
    call = replace(case, dtype=torch.float64).call()
    (value, points, weights), settings = call.args, {"origin": call.kwargs["origin"], **settings}
    rows = torch.randn(*points.shape[:-3], *value.shape[-2:], dtype=torch.float64)
    images = {"batch_size": len(value)} if "batch" in settings else {}
    return [
        (operators.sample(value, points, weights, **settings) * rows).sum(),
        (operators.splat(rows, points, case.space, weights, **settings, **images) * value).sum(),
        (operators.correlate(rows, value, points, **settings) * weights).sum(),
    ]


@pytest.mark.parametrize("method", ["linear", "nearest", "cubic"])
@pytest.mark.parametrize("border", ["zeros", "clamp", "wrap", "reflect"])
def test_the_references_are_transposes(method, border):
    for space in [(7,), (6, 9), (3, 4, 5)]:
        case, batch = Sample(space=space, placement="borders", batch=True), torch.tensor([1, 1, 0, 1, 0])
        with rtkernels.backend("reference"):
            first, *others = three_sums(rtkernels, case, method=method, border=border, batch=batch)
        assert_close(others, [first, first])


def test_the_kernels_are_transposes():
    first, *others = three_sums(rtkernels, Sample(placement="borders"))
    assert_close(others, [first, first])


def test_a_samplers_three_agree_on_the_sum_and_on_its_parameters_gradient():
    import sympy

    gaussian = lab.Sampler(lambda d, width: sympy.exp(-((d / width) ** 2)), 1, "wrap")
    width = torch.tensor([0.7, 1.2], dtype=torch.float64, requires_grad=True)
    case, found = Sample(placement="borders", channels=2, points=1), []
    for backend in ("reference", "auto"):
        torch.manual_seed(0)
        with rtkernels.backend(backend):
            sums = three_sums(gaussian, case, parameters=[width])
        found += [[x.detach(), *torch.autograd.grad(x, width)] for x in sums]
    for other in found[1:]:
        assert_close(other, found[0])


def test_splatting_an_image_is_index_add():
    call = splat.softmax_splat(16, 24)
    assert_close(results(call), results(call.map(torch.Tensor.double), splat.index_add_form))


def test_a_cost_volume_is_shifted_products_and_allocates_only_its_results(monkeypatch):
    call, sizes, allocate = correlate.cost_volume(5, 7, 8, radius=1), [], memory.allocate
    monkeypatch.setattr(memory, "allocate", lambda shape, *x: sizes.append(shape) or allocate(shape, *x))
    found = results(call)
    assert [math.prod(shape) for shape in sizes] == [x.numel() for x in found]

    def planar(query, value, *_, **__):
        maps = [x[..., 0, :].movedim(-1, 1) for x in (query, value)]
        return correlate.shifted_products(*maps, 3).movedim(1, -1)[..., None, :]

    assert_close(found, results(call.map(torch.Tensor.double), planar))


def test_a_float32_query_is_not_rounded_to_the_values_half():
    call = Correlate().call().map(torch.Tensor.bfloat16, (1,))
    found = results(call)
    assert [x.dtype for x in found[:3]] == [torch.float32, torch.float32, torch.bfloat16]
    assert_close(found, oracle(call))


@pytest.mark.parametrize("kind", [Splat, Correlate])
def test_a_bad_batch_index(backend, device, kind):
    call = kind(batch=True).call().on(device)
    good = results(call)
    call.kwargs["batch"][3] = 2
    if backend == "cpu":
        with pytest.raises(ValueError, match=r"batch\[3\] is 2; expected 0 <= index < 2"):
            call.run()
        return
    found = results(call)
    if kind is Splat:  # that row adds nothing
        call.kwargs["batch"][3], call.args[0][3] = 0, 0
        assert_close(found[:1], oracle(call)[:1])
    else:
        assert found[0][3].isnan().all() and torch.equal(found[0][:3], good[0][:3])


@pytest.mark.parametrize("change", [{"points": 0}, {"channels": 0}, {"space": (0, 9)}])
@pytest.mark.parametrize("kind", [Splat, Correlate])
def test_nothing_to_sum_gives_zeros(device, kind, change):
    call = kind(**change).call()
    found = results(call.on(device))
    assert [x.shape for x in found] == [x.shape for x in oracle(call)] and not any(x.any() for x in found)


def test_a_variants_functions_get_the_plain_form():
    def add(values, points, weights, batch, out):
        out[batch[0], 0, 0] = values.sum(0) * weights.max()

    def multiply(query, value, points, batch, out):
        out[:] = query.sum(-1, keepdims=True) + points[..., 0]

    values, points = torch.randn(1, 5, 2, 4), torch.rand(1, 5, 1, 4, 2)
    splatted = lab.Variant(rtkernels.splat, forward=add)(values, points, (3, 3))
    products = lab.Variant(rtkernels.correlate, forward=multiply)(values, splatted, points)
    expected = [values.sum(1) / 4, values.sum(-1, keepdim=True) + points[..., 0]]
    assert_close([splatted[:, 0, 0], products], expected)


class ToItsOwnSize(torch.nn.Module):
    def forward(self, image, points, batch):
        moved = rtkernels.splat(image, points, image.shape[1:3], batch=batch, batch_size=image.shape[0] + 1)
        return rtkernels.correlate(image, moved, points, batch=batch, method="nearest")


def moving(images, height, width):
    points = torch.rand(images, height, width, 1, 1, 2) * 9 - 1
    return torch.randn(images, height, width, 2, 4), points, torch.randint(images + 1, (images,))


@pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning")
def test_a_size_may_vary_in_a_compiled_or_exported_model(tmp_path):
    model, first, other = ToItsOwnSize().eval(), moving(3, 5, 7), moving(6, 8, 9)
    with rtkernels.backend("reference"):
        expected = [model(*other)]
    compiled = torch.compile(model, fullgraph=True, dynamic=True, backend="eager")
    compiled(*first)
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_close([compiled(*other)], expected)

    shapes = [dict.fromkeys(range(axes), torch.export.Dim.DYNAMIC) for axes in (3, 3, 1)]
    torch.onnx.export(model, first, path := tmp_path / "model.onnx", dynamic_shapes=shapes, verbose=False)
    feeds = {name: x.numpy() for name, x in zip(("image", "points", "batch"), other, strict=True)}
    assert_close([*map(torch.tensor, onnxruntime.InferenceSession(path).run(None, feeds))], expected)
    with pytest.raises(TypeError, match=r"Under torch\.jit\.trace a size cannot vary"):
        torch.jit.trace(model, first)


def test_a_size_may_be_one_of_numpys_integers():
    points = np.float32([0.25, 2]).reshape(1, 1, 1, 2, 1)
    found = rtkernels.splat(np.full((1, 1, 1, 1), 8, np.float32), points, np.int64(3))
    assert found.ravel().tolist() == [3, 1, 4]


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"size": (6,)}, "one for each of a point's N coordinates"),
        ({"size": (6, -9)}, "size is .* expected nothing negative"),
        ({"size": (6, 9.0)}, "size holds a float"),
        ({"size": (6, 2**20 + 1)}, "a side of the result is 1048577; the limit"),
        ({"batch": torch.zeros(2, dtype=torch.long)}, "without one batch_size"),
        ({"batch_size": 3}, "without batch, expected 2"),
        ({"values": torch.zeros(2, 6, 2, 4)}, r"values has shape \[2, 6, 2, 4\]"),
        ({"values": torch.zeros(2, 5, 3, 4)}, "G = 3 or 1"),
    ],
)
def test_mistakes_are_named(change, words):
    given = {"values": torch.zeros(2, 5, 2, 4), "points": torch.zeros(2, 5, 2, 3, 2), "size": (6, 9)}
    with pytest.raises((TypeError, ValueError), match=words):
        rtkernels.splat(**given | change)
