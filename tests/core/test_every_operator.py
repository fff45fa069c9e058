"""Behaviour that the operators share: strides, empty inputs, autocast, derivatives, array kinds."""

from functools import partial

import ml_dtypes
import numpy as np
import pytest
import torch
from oracle import (
    assert_close,
    assert_identical,
    attend,
    attend_fused,
    attention_inputs,
    expected_from,
    fused_inputs,
    pool,
    roi_inputs,
    with_gradients,
)
from torch.autograd import forward_ad

import rtkernels
from rtkernels.runtime import emulator

OPERATORS = {
    "attention": (attend, attention_inputs),
    "fused": (attend_fused, fused_inputs),
    "roi": (pool, roi_inputs),
    "roi channels-last": (pool, partial(roi_inputs, channels_last=True)),
}
operators = pytest.mark.parametrize(("function", "make"), OPERATORS.values(), ids=OPERATORS)


def misaligned(x):
    return x.new_empty(x.numel() + 1)[1:].as_strided(x.shape, x.stride()).copy_(x)


def with_gaps(x):
    return torch.stack([x, x * float("nan")], -1)[..., 0]


def reversed_axes(x):
    axes = list(reversed(range(x.dim())))
    return x.permute(axes).contiguous().permute(axes)


@operators
@pytest.mark.parametrize("disguise", [misaligned, with_gaps, reversed_axes])
def test_any_strides_and_alignment(device, function, make, disguise):
    inputs = make(device)
    gradient = torch.randn_like(function(*inputs))
    disguised = [disguise(x) for x in inputs]
    assert_close(
        with_gradients(function, disguised, disguise(gradient)), expected_from(function, inputs, gradient)
    )
    assert_identical(disguised, inputs)


@operators
def test_broadcast_inputs_and_gradients(device, function, make):
    inputs = make(device)
    inputs[0] = inputs[0][:1].expand_as(inputs[0])
    gradient = torch.ones((), device=device).expand_as(function(*inputs))
    assert_close(with_gradients(function, inputs, gradient), expected_from(function, inputs, gradient))


@pytest.mark.parametrize(
    ("name", "sizes", "shape"),
    [
        *[
            (name, sizes, shape)
            for name in ("attention", "fused")
            for sizes, shape in [
                ({"queries": 0}, (2, 0, 64)),
                ({"images": 0}, (0, 5, 64)),
                ({"points": 0}, (2, 5, 64)),
                ({"channels": 0}, (2, 5, 0)),
            ]
        ],
        ("roi", {"boxes": 0}, (0, 8, 3, 2)),
        ("roi", {"boxes": 0, "images": 0}, (0, 8, 3, 2)),
        ("roi", {"channels": 0}, (6, 0, 3, 2)),
    ],
)
def test_empty(device, name, sizes, shape):
    function, make = OPERATORS[name]
    inputs = make(device, **sizes)
    for found in (with_gradients(function, inputs), expected_from(function, inputs)):
        assert [x.shape for x in found] == [shape, *(x.shape for x in inputs)]
        assert not any(x.any() for x in found)


@pytest.mark.parametrize("name", ["attention", "roi"])
def test_autocast_rounds_nothing(device, name):
    function, make = OPERATORS[name]
    values, *coordinates = make(device)
    for inputs in ([values, *coordinates], [values.bfloat16(), *coordinates]):
        with torch.autocast(device, torch.bfloat16):
            found = with_gradients(function, inputs)
        assert found[0].dtype == inputs[0].dtype
        assert_close(found, expected_from(function, inputs))


@operators
def test_higher_and_forward_derivatives_are_refused(function, make):
    inputs = [x.requires_grad_() for x in make()]
    for gradient in torch.autograd.grad(function(*inputs).square().sum(), inputs, create_graph=True):
        with pytest.raises(NotImplementedError, match="second derivative"):
            gradient.sum().backward(retain_graph=True)
    with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="forward-mode"):
        function(forward_ad.make_dual(inputs[0].detach(), inputs[0].detach()), *inputs[1:])


@operators
def test_backward_uses_the_backend_of_its_forward(monkeypatch, function, make):
    launches, launch = [], emulator._emulate
    monkeypatch.setattr(emulator, "_emulate", lambda *a, **k: (launches.append(a[0].entry), launch(*a, **k)))
    inputs = [x.requires_grad_() for x in make()]
    on_cpu = function(*inputs).sum()
    with rtkernels.backend("emulator"):
        on_cpu.backward()
        assert not launches
        emulated = function(*inputs).sum()
    emulated.backward()
    assert any("backward" in entry for entry in launches)


@operators
@pytest.mark.parametrize("name", ["auto", "emulator"])
def test_numpy_arrays(function, make, name):
    inputs = make()
    arrays = [x.numpy() for x in inputs]
    awkward = [np.flip(np.flip(x).copy()) for x in arrays[:-1]] + [arrays[-1].astype(">f4")]
    for array in awkward:
        array.flags.writeable = False
    with rtkernels.backend(name):
        found, expected = [function(*arrays), function(*awkward)], function(*inputs)
    assert all(type(x) is np.ndarray and x.flags.writeable for x in found)
    assert_close([torch.from_numpy(x) for x in found], [expected] * 2)


def test_numpy_bfloat16():
    value, *samples = attention_inputs()
    found = attend(value.numpy().astype(ml_dtypes.bfloat16), *(x.numpy() for x in samples))
    assert found.dtype == ml_dtypes.bfloat16
    assert np.array_equal(found.astype(np.float32), attend(value.bfloat16(), *samples).float().numpy())


@operators
def test_meta_tensors(function, make):
    inputs = make()
    found, expected = function(*[x.to("meta") for x in inputs]), function(*inputs)
    assert (found.shape, found.stride()) == (expected.shape, expected.stride())
