"""What is particular to `sample`. tests/conformance has the rest."""

import ctypes
import itertools
import math
import mmap
from dataclasses import replace

import pytest
import torch
from oracle import assert_close, assert_identical
from torch.nn.functional import grid_sample

import rtkernels
from rtkernels.ops.sample import cpu
from rtkernels.ops.sample.record import sample as record
from rtkernels.ops.sample.record.sample import Sample
from rtkernels.runtime import route
from rtkernels.runtime.cpu import threads as cpu_threads
from rtkernels.torch import memory
from rtkernels.verify.calls import Call
from rtkernels.verify.verifier import oracle, results

MODES = {"linear": "bilinear", "nearest": "nearest", "cubic": "bicubic"}
PADDINGS = {"zeros": "zeros", "clamp": "border", "reflect": "reflection"}


def assert_right(call):
    assert_close(results(call), oracle(call))


@pytest.mark.parametrize(("method", "border"), [*itertools.product(MODES, PADDINGS)])
def test_the_reference_is_grid_sample(method, border):
    for space in [(5, 7)] + [(3, 4, 5)] * (method != "cubic"):
        value = torch.randn(2, *space, 1, 3).double()
        grid = torch.rand(2, *space, len(space)).double() * 6 - 3
        points = ((grid + 1) * torch.tensor(space[::-1]) - 1) / 2
        with rtkernels.backend("reference"):
            found = rtkernels.sample(value, points[..., None, None, :], method=method, border=border)
        expected = grid_sample(value[..., 0, :].movedim(-1, 1), grid, MODES[method], PADDINGS[border], False)
        assert_close([found[..., 0, :].movedim(-1, 1)], [expected])


@pytest.mark.parametrize(
    ("border", "expected", "slopes"),
    [
        ("zeros", [0, 5, 10, 40, 0, 0], [0, 10, 10, -40, 0, 0]),
        ("wrap", [20, 25, 10, 40, 20, 0], [20, -30, 10, -30, 20, 0]),
        ("reflect", [20, 10, 10, 40, 20, 0], [-10, 0, 10, 0, -10, 0]),
    ],
)
def test_a_line_by_hand(anywhere, border, expected, slopes):
    """At a whole number the slope is that towards the next pixel."""
    value = torch.tensor([10.0, 20, 40], device=anywhere).view(1, 3, 1, 1)
    points = torch.tensor([-2, -0.5, 0, 2, 4, math.nan], device=anywhere, requires_grad=True)
    found = rtkernels.sample(value, points.view(1, 6, 1, 1, 1), border=border)
    assert found.flatten().tolist() == expected
    assert torch.autograd.grad(found.sum(), points)[0].tolist() == slopes


@pytest.mark.parametrize(
    "shapes",
    [
        ((2, 3, 4, 2, 3, 2), (2, 1, 4, 2, 3), (3, 1, 1, 1, 2)),
        ((2, 3, 4, 1, 3, 2), (3, 1, 2, 3), (2, 1, 4, 1, 1, 2)),
        ((2, 3, 4, 2, 3, 2), (), (3, 1)),
        ((2, 2, 3, 2), (3,), (2,)),
    ],
)
def test_broadcasting(device, shapes):
    points, weights, origin = (((torch.rand(shape) * 96).floor() + 0.25) / 32 for shape in shapes)
    call = record.RECORD.call("sample", torch.randn(2, 6, 9, 2, 16), points, weights, origin=origin)
    assert_right(call.on(device))


def test_broadcast_arguments_are_not_materialised(device, monkeypatch):
    value, points, weights = Sample().call().on(device).args
    expanded = value[:1].expand(50, -1, -1, -1, -1), points[:1, :1].expand(50, 7, -1, -1, -1)
    origin, sizes, allocate = torch.ones(7, 1, 1, 2, device=device), [], memory.allocate
    monkeypatch.setattr(memory, "allocate", lambda shape, *x: sizes.append(shape) or allocate(shape, *x))
    found = rtkernels.sample(*expanded, weights[0, 0], origin=origin)
    assert sizes == [found.shape]
    assert_close(
        [found], [rtkernels.sample(*[x.contiguous() for x in expanded], weights[0, 0], origin=origin)]
    )


def test_half_offsets_far_from_the_origin_stay_accurate(device):
    ramp = torch.arange(4000.0, device=device).view(1, -1, 1, 1)
    offset = torch.full((1, 1, 1, 1), 0.375, dtype=torch.bfloat16, device=device)
    assert rtkernels.sample(ramp, offset, origin=ramp.new_tensor(3001.0)).item() == 3001.375


@pytest.mark.parametrize(
    "case",
    [
        Sample(rows=300, images=1, dtype=torch.bfloat16, channels=32, space=(3, 4, 5)),
        Sample(rows=90, batch=True, images=1),
        Sample(rows=900, images=1, groups=1, channels=3, points=1, space=(30, 40)),
    ],
)
def test_dense_planes_stripes_and_one_walk_give_the_same_bits(monkeypatch, threads, case):
    monkeypatch.setattr(cpu, "_CACHED_BYTES", 0)
    monkeypatch.setattr(cpu_threads, "_WORK_PER_WORKER", 1)
    call, found = case.call(), []
    for count in (1, 2, 7):
        threads(count)
        found.append(results(call))
        assert_identical(found[-1], found[0])
    assert_close(found[0], oracle(call))


@pytest.mark.parametrize(
    "change",
    [
        {"channels": 3, "groups": 1},
        {"channels": 1, "space": (9, 10, 11), "border": ("wrap", "reflect", "clamp")},
        {"channels": 2, "dtype": torch.float16, "method": "nearest", "shared_points": True},
    ],
)
def test_rows_of_one_point_and_a_few_channels(change):
    """Whole vectors of samples lie inside the map, or partly on its last pixel, or anywhere."""
    case = Sample(rows=300, points=1, **{"space": (30, 40)} | change)
    for placement in ("inside", "whole", "borders", "not finite"):
        assert_right(replace(case, placement=placement).call())


@pytest.mark.posix
def test_three_channels_are_not_read_past_the_end_of_the_map():
    page = torch.frombuffer(mmap.mmap(-1, 2 * mmap.PAGESIZE), dtype=torch.float32).view(2, -1)
    value = page[0, -48:].copy_(torch.randn(48)).view(1, 4, 4, 1, 3)
    assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(page[1].data_ptr()), mmap.PAGESIZE, 0) == 0
    call = Sample(images=1, rows=256, groups=1, channels=3, points=1, space=(4, 4)).call()
    assert_right(call.map(lambda _: value, (0,)))


def test_a_gradient_from_one_walk_has_derivatives_too():
    def penalty(value, points, weights):
        where = points, weights, None, None, None, "linear", "zeros", []
        if route.current.route == "reference":
            found = torch.autograd.grad(rtkernels.sample(*leaves), leaves, incoming, create_graph=True)
        else:
            both = torch.ops.rtkernels.sample_scatter_and_project
            found = both(incoming, value, [True, True, False], *where, "auto")
        return torch.autograd.grad(sum(x.square().sum() for x in found), [incoming, *leaves])

    call = Sample(dtype=torch.float64).call()
    leaves = [x.requires_grad_() for x in call.args]
    incoming = torch.randn_like(call.run()).requires_grad_()
    with rtkernels.backend("reference"):
        expected = penalty(*leaves)
    assert_close(penalty(*leaves), expected)


@pytest.mark.parametrize("shape", [(2, 0, 9, 2, 16), (2, 6, 9, 2, 0)])
def test_an_empty_map_reads_zeros(device, shape):
    call = Sample().call()
    found = results(call.map(lambda _: torch.zeros(shape), (0,)).on(device))
    assert found[0].shape == (2, 5, 2, shape[-1]) and not any(x.any() for x in found)


def test_no_points_sum_to_zero(device):
    found = results(Sample(points=0, weights="none", origin=False).call().on(device))
    assert found[0].numel() and not any(x.any() for x in found)


@pytest.mark.parametrize("index", [-1, 2, 2**40])
def test_a_bad_batch_index(backend, device, index):
    call = Sample(batch=True).call().on(device)
    good = results(call)
    call.kwargs["batch"][3] = index
    if backend == "cpu":
        with pytest.raises(ValueError, match=rf"batch\[3\] is {index}; expected 0 <= index < 2"):
            call.run()
        return
    output, by_value, by_points, by_weights, _ = results(call)
    assert output[3].isnan().all() and by_value.isfinite().all()
    assert not by_points[3].any() and not by_weights[3].any()
    assert torch.equal(output[:3], good[0][:3])


def test_cubics_derivatives_up_to_the_one_that_vanishes(device):
    def derivatives(value, points):
        points, found = points.clone().requires_grad_(), []
        total = rtkernels.sample(value, points, method="cubic", border="reflect").sum()
        for order in range(7):
            found += torch.autograd.grad(total, points, create_graph=True, materialize_grads=True)
            total = found[-1][..., order % 2].sum() + 0 * points.sum()
        return [x.detach().cpu() for x in found]

    call = Sample(dtype=torch.float64, method="cubic", channels=3, points=1, origin=False).call()
    found = derivatives(*call.on(device).args[:2])
    with rtkernels.backend("reference"):
        assert_close(found[:6], derivatives(*call.args[:2])[:6])
    assert found[5].any() and not found[6].any()


def test_the_far_end_of_more_than_2_to_the_31_elements(device):
    shape, call = (1, 8200, 8200, 2, 16), Sample(images=1, dtype=torch.bfloat16).call().on(device)
    if device == "cuda":
        value = torch.zeros(shape, dtype=torch.bfloat16, device=device)
    else:  # pages that are never touched cost nothing
        value = torch.frombuffer(mmap.mmap(-1, 2 * math.prod(shape), mmap.MAP_PRIVATE), dtype=torch.bfloat16)
    value.view(shape)[:, -6:, -9:] = call.args[0]
    origin = call.kwargs["origin"] + torch.tensor([8191, 8194], device=device)
    far = Call("sample", (value.view(shape), *call.args[1:]), {"origin": origin}, (1, 2))
    assert_close(results(far), oracle(Call("sample", call.args, call.kwargs, (1, 2))))


def test_the_benchmarks_warp_is_the_same_on_both_sides():
    call = record.warp(16, 24)
    assert_close([call.run()[..., 0, :].movedim(-1, 1)], [record._bare_grid_sample(call, False)()])


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"method": "bilinear"}, "method is 'bilinear'"),
        ({"border": "mirror"}, "border is 'mirror'"),
        ({"border": ("wrap",) * 3}, "one for each of 2 axes"),
        ({"points": torch.zeros(2, 5, 3, 3, 2)}, "points has shape"),
        ({"points": torch.zeros(2, 5, 2, 3, 3)}, "N = 2"),
        ({"points": torch.zeros(2, *[1] * 8, 2, 3, 2)}, "the limit is 7"),
        ({"weights": torch.zeros(4)}, "weights has shape"),
        ({"origin": torch.zeros(3)}, "origin has shape"),
        ({"batch": torch.zeros(3, dtype=torch.long)}, "batch has shape"),
        ({"batch": torch.zeros(2)}, "batch has dtype"),
        ({"value": torch.zeros(()).expand(2, 2**20 + 1, 1, 2, 4)}, "the limit is 1048576"),
    ],
)
def test_mistakes_are_named(change, words):
    with pytest.raises((TypeError, ValueError), match=words):
        rtkernels.sample(
            **{"value": torch.zeros(2, 6, 9, 2, 4), "points": torch.zeros(2, 5, 2, 3, 2)} | change
        )
