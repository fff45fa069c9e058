import math
from functools import partial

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

import rtkernels
from rtkernels.ops.attention.cpu import split_planes
from rtkernels.ops.roi_align.cpu import stripes_for
from rtkernels.runtime import emulator
from rtkernels.runtime.cpu import threads as cpu_threads

pytestmark = pytest.mark.usefixtures("deterministic")


CROWDED = {
    "attention": (attend, partial(attention_inputs, queries=70)),
    "roi": (pool, partial(roi_inputs, boxes=40, channels_last=True)),
}
on_devices = pytest.mark.parametrize(
    "backend", ["emulator", pytest.param("cuda", marks=pytest.mark.gpu)], indirect=True
)


def in_each_order(function, inputs, gradient=None):
    for order in (0, 1, 7):
        with emulator.settings(order=order):
            yield with_gradients(function, inputs, gradient)


def test_the_usual_backward_does_depend_on_the_order():
    torch.set_deterministic_debug_mode("default")
    with rtkernels.backend("emulator"):
        first, second, _ = in_each_order(attend, attention_inputs(queries=70))
    assert not torch.equal(first[1], second[1])


@on_devices
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("name", ["attention", "roi"])
def test_as_accurate_as_the_usual_backward_at_any_scale(device, name, dtype):
    """The images' gradients are sixty orders of magnitude apart, and the channels' four."""
    function, make = CROWDED[name]
    inputs = [x.to(dtype) for x in make(device)]
    gradient = torch.randn(function(*inputs).shape, dtype=dtype)
    gradient[::2] *= 1e30
    gradient[1::2] *= 1e-30
    channels = gradient.movedim(1 if name == "roi" else 2, 0)
    channels[::2] *= 1e-4
    exact = expected_from(function, inputs, gradient)[1]

    def errors():
        difference = with_gradients(function, inputs, gradient)[1].cpu().double() - exact
        axes = (2, 3) if name == "roi" else (1, 2)
        return difference.norm(dim=axes) / exact.norm(dim=axes)

    fixed_point = errors()
    torch.set_deterministic_debug_mode("default")
    assert (fixed_point <= 1.5 * errors() + torch.finfo(dtype).eps).all()


@on_devices
@pytest.mark.parametrize("name", ["attention", "roi"])
def test_inf_and_nan_come_through_where_they_usually_do(device, name):
    function, make = CROWDED[name]
    inputs = make(device)
    gradient = torch.randn(function(*inputs).shape)
    gradient.view(-1)[[3, 67, 101, 230, 300, 411]] = torch.tensor([math.inf, -math.inf, math.nan] * 2)
    first, second, _ = (found[1] for found in in_each_order(function, inputs, gradient))
    assert torch.equal(first.view(torch.int32), second.view(torch.int32))
    torch.set_deterministic_debug_mode("default")
    usual = with_gradients(function, inputs, gradient)[1]
    assert usual.isinf().any() and usual.isnan().any()
    torch.testing.assert_close(first, usual, equal_nan=True, atol=1e-4, rtol=0)


ON_THE_CPU = {
    "grouped heads": (attend_fused, partial(fused_inputs, queries=70, heads=4, points=1)),
    "grouped heads, many terms": (
        attend_fused,
        partial(fused_inputs, queries=90, heads=4, points=1, channels=64),
    ),
    # Few workers make all of a head's gradients in one walk, and many split it.
    "many queries": (attend_fused, partial(fused_inputs, queries=70, heads=3, points=9, channels=64)),
    "boxes": (pool, partial(roi_inputs, boxes=40, channels=64)),
}


@pytest.mark.parametrize(("function", "make"), ON_THE_CPU.values(), ids=ON_THE_CPU)
def test_the_cpu_gives_the_same_bits_for_any_thread_count(monkeypatch, threads, function, make):
    monkeypatch.setattr(cpu_threads, "_WORK_PER_WORKER", 1)  # split as a large call would be
    inputs, results = make(), []
    for count in (1, 2, 3, 64):
        threads(count)
        results.append(with_gradients(function, inputs))
    assert_close(results[0], expected_from(function, inputs))
    for other in results[1:]:
        assert_identical(other, results[0])


def test_one_image_makes_work_for_64_cores():
    by_level, band = split_planes(planes=8, levels=4, channels=32, workers=64)
    assert by_level and 8 * 4 * (32 // band) >= 64
    stripes, _ = stripes_for(((1, 256, 256, 256),), band=64, workers=64)
    assert stripes.shape[0] * (256 // 64) >= 4 * 64
