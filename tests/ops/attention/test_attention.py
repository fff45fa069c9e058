import math
from functools import partial

import pytest
import torch
from oracle import (
    LEVELS,
    assert_identical,
    assert_matches_reference,
    attend,
    attend_fused,
    attention_inputs,
    expected_from,
    fused_inputs,
    with_gradients,
)

import rtkernels
import rtkernels.torch
from rtkernels.runtime import emulator


@pytest.mark.parametrize(("channels", "points"), [(32, 4), (1, 1), (16, 1), (71, 3), (320, 9)])
def test_any_head_size(device, channels, points):
    assert_matches_reference(attend, attention_inputs(device, channels=channels, points=points))


@pytest.mark.parametrize(("images", "queries", "heads"), [(1, 1, 1), (67, 2, 1), (3, 130, 3)])
def test_any_batch_and_query_count(device, images, queries, heads):
    assert_matches_reference(attend, attention_inputs(device, images, queries, heads))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_many_queries_read_a_packed_copy(device, dtype):
    levels = [(12, 11), (5, 4)]
    value, *samples = attention_inputs(device, images=1, queries=160, heads=3, levels=levels)
    assert_matches_reference(partial(attend, levels=levels), [value.to(dtype), *samples])


@pytest.mark.parametrize("method", ["bilinear", "discrete"])
def test_points_per_level(device, method):
    value, locations, weights = attention_inputs(device, points=3, levels=[*LEVELS, (2, 2)])
    function = partial(attend, levels=[*LEVELS, (2, 2)], points_per_level=[2, 0, 7], method=method)
    found = assert_matches_reference(function, [value, locations.flatten(3, 4), weights.flatten(3)])
    assert found[2].any() == (method == "bilinear")


def test_discrete_picks_the_stated_pixel(device):
    value = torch.arange(12.0, device=device).view(1, 12, 1, 1)
    places = [
        (0.0, 0.0),
        (0.124, 0.0),
        (0.125, 0.0),
        (0.5, 0.5),
        (-3, 9),
        (3e38, -3e38),
        (math.nan, 0.5),
        (0.5, math.inf),
    ]
    locations = torch.tensor(places, device=device).view(1, -1, 1, 1, 1, 2)
    found = attend(value + 1, locations, torch.ones_like(locations[..., 0]), [(3, 4)], method="discrete")
    assert found.flatten().tolist() == [1, 1, 2, 11, 9, 4, 0, 0]


@pytest.mark.parametrize(("reference", "channels", "points"), [(2, 32, 4), (4, 32, 4), (4, 6, 3)])
def test_fused(device, reference, channels, points):
    assert_matches_reference(attend_fused, fused_inputs(device, reference, channels=channels, points=points))


def test_fused_with_half_offsets_keeps_float32_positions(device):
    value, points, offsets, logits = fused_inputs(device)
    assert_matches_reference(attend_fused, [value.bfloat16(), points, offsets.bfloat16(), logits.bfloat16()])


def test_fused_softmax_takes_extreme_logits(device):
    inputs = fused_inputs(device)
    inputs[3][:, 0] += 3000
    inputs[3][:, 1] -= 3000
    inputs[3][:, 2] *= 40
    inputs[3][..., 3] = -math.inf
    assert_matches_reference(attend_fused, inputs)


@pytest.mark.parametrize("dtype", [torch.int64, torch.int32])
def test_shapes_as_a_tensor(device, dtype):
    inputs = attention_inputs(device)
    shapes = torch.tensor(LEVELS, dtype=dtype, device=device).T.contiguous().T
    assert_identical([attend(*inputs, shapes), attend(*inputs, shapes.cpu())], [attend(*inputs)] * 2)


@pytest.mark.parametrize("levels", [[(1, 1), (1, 6)], [(0, 5), (6, 1)]])
def test_degenerate_levels(device, levels):
    assert_matches_reference(partial(attend, levels=levels), attention_inputs(device, levels=levels))


@pytest.mark.parametrize("bad", [math.nan, math.inf, -math.inf, 3e38, -1e20])
def test_a_wild_location_is_outside(device, bad):
    inputs = attention_inputs(device)
    inputs[1][:, :, :, 0, 1, 0] = inputs[1][:, :, :, 1, 2, 1] = bad
    found = assert_matches_reference(attend, inputs)
    assert not found[2][:, :, :, 0, 1].any() and not found[3][:, :, :, 1, 2].any()


@pytest.mark.parametrize("bad", [math.nan, math.inf])
def test_a_bad_pixel_reaches_only_its_neighbours(device, bad):
    value, locations, weights = attention_inputs(device, queries=60)
    clean = with_gradients(attend, [value, locations, weights])
    value[:, 0] = value[:, -1] = bad  # where a masked or clamped read would land
    spoiled = with_gradients(attend, [value, locations, weights])
    first, last = (locations[..., i, :, :] * locations.new_tensor(LEVELS[i][::-1]) - 0.5 for i in (0, 1))
    near = torch.stack([first.abs().amax(-1) < 1, (last - last.new_tensor([2, 3])).abs().amax(-1) < 1], 3)
    assert torch.equal(~spoiled[3].isfinite(), near)
    touched = near.flatten(3).any(3).repeat_interleave(32, 2)
    assert 0 < touched.sum() < touched.numel()
    assert torch.equal(~spoiled[0].isfinite(), touched) and torch.equal(
        spoiled[0][~touched], clean[0][~touched]
    )


@pytest.mark.parametrize("backend", ["emulator", pytest.param("cuda", marks=pytest.mark.gpu)], indirect=True)
@pytest.mark.parametrize(
    "shapes",
    [
        [(7, 9), (4, 4)],
        [(7, 9), (1, 1)],
        [(-7, -9), (4, 3)],
        [(2**32, 2**32), (5, 15)],
        [(2**32 + 7, 9), (4, 3)],
    ],
)
@pytest.mark.parametrize("queries", [5, 75])
def test_nonsense_shapes_on_the_device_give_nan_and_stay_in_bounds(device, shapes, queries):
    function = partial(attend, levels=torch.tensor(shapes, device=device))
    output, *gradients = with_gradients(function, attention_inputs(device, queries=queries))
    assert output.isnan().all() and not any(gradient.any() for gradient in gradients)


@pytest.mark.parametrize("architecture", [75, 120])
@pytest.mark.parametrize("queries", [5, 75])
def test_both_kinds_of_atomics(architecture, queries):
    with rtkernels.backend("emulator"), emulator.settings(architecture=architecture):
        assert_matches_reference(attend, attention_inputs(queries=queries))


@pytest.mark.parametrize(
    ("heads", "levels", "points"), [(8, 1, 1), (4, 1, 2), (6, 2, 1), (2, 2, 2), (3, 1, 2)]
)
@pytest.mark.parametrize("reference", [0, 2, 4])
@pytest.mark.parametrize("staged", [False, True])
def test_heads_with_few_samples_share_a_vector(monkeypatch, heads, levels, points, reference, staged):
    if staged:
        monkeypatch.setattr("rtkernels.ops.attention.cpu._CACHED_BYTES", 0)
    # Two whole runs of queries, and part of a third.
    sizes = {"heads": heads, "channels": 12, "points": points, "levels": LEVELS[:levels], "queries": 37}
    inputs = fused_inputs(reference=reference, **sizes) if reference else attention_inputs(**sizes)
    assert_matches_reference(partial(attend_fused if reference else attend, levels=LEVELS[:levels]), inputs)


@pytest.mark.parametrize("points", [1, 4])
def test_planes_too_large_to_stage_or_address(monkeypatch, points):
    monkeypatch.setattr("rtkernels.ops.attention.cpu._MOST_PACKED", 1)
    assert_matches_reference(attend, attention_inputs(channels=1030 if points == 1 else 32, points=points))


@pytest.mark.parametrize(
    ("dtype", "channels"), [(torch.float32, 16), (torch.bfloat16, 32), (torch.float64, 8)]
)
def test_a_gradient_written_past_the_caches(monkeypatch, dtype, channels):
    monkeypatch.setattr("rtkernels.ops.attention.cpu._CACHED_BYTES", 0)
    value, *samples = attention_inputs(channels=channels)
    assert_matches_reference(attend, [value.to(dtype), *samples])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_many_queries_written_past_the_caches(monkeypatch, dtype):
    monkeypatch.setattr("rtkernels.ops.attention.cpu._CACHED_BYTES", 0)
    value, *samples = attention_inputs(channels=64, queries=31)
    assert_matches_reference(attend, [value.to(dtype), *samples])


ENCODER_LEVELS = [(19, 14), (0, 3), (5, 35), (1, 1)]


@pytest.mark.parametrize(
    ("channels", "points", "dtype", "method"),
    [
        (32, (4, 4, 4, 4), torch.float32, "bilinear"),
        (71, (3, 0, 6, 1), torch.float32, "bilinear"),
        (48, (2, 2, 2, 2), torch.bfloat16, "discrete"),
        (3, (9, 9, 9, 9), torch.float64, "bilinear"),
    ],
)
@pytest.mark.parametrize("fixed_point", [False, True])
def test_a_query_for_each_pixel(request, device, channels, points, dtype, method, fixed_point):
    if fixed_point:
        request.getfixturevalue("deterministic")
    shape, real = (1, 442, 2, sum(points)), torch.promote_types(dtype, torch.float32)
    inputs = [
        torch.randn(1, 442, 2, channels, dtype=dtype),
        torch.rand(*shape, 2, dtype=real) * 1.2 - 0.1,
        torch.randn(shape, dtype=real),
    ]
    function = partial(attend, levels=ENCODER_LEVELS, points_per_level=points, method=method)
    assert_matches_reference(function, [x.to(device) for x in inputs])


def test_a_bad_gradient_in_an_encoder_reaches_only_its_pixels(device):
    inputs, gradient = attention_inputs(device, queries=75, points=1), torch.randn(2, 75, 64)
    gradient[0, 7, 3], gradient[1, 70, 40] = math.inf, math.nan
    found, expected = (
        with_gradients(attend, inputs, gradient)[1].cpu(),
        expected_from(attend, inputs, gradient)[1],
    )
    assert 0 < (~expected.isfinite()).sum() <= 16
    torch.testing.assert_close(found, expected.float(), equal_nan=True, atol=1e-4, rtol=0)


@pytest.mark.parametrize(("function", "make"), [(attend, attention_inputs), (attend_fused, fused_inputs)])
@pytest.mark.parametrize(
    ("sizes", "shape"),
    [({"images": 0}, (0, 5, 64)), ({"points": 0}, (2, 5, 64)), ({"channels": 0}, (2, 5, 0))],
)
def test_no_images_points_or_channels(device, function, make, sizes, shape):
    found = assert_matches_reference(function, make(device, **sizes))
    assert found[0].shape == shape and not any(x.any() for x in found)


@pytest.mark.parametrize("where", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_opcheck_with_shapes_as_a_tensor(where):
    value, *samples = (x.requires_grad_() for x in attention_inputs(where))
    arguments = value, torch.tensor(LEVELS, device=where), [], *samples, [], "bilinear", "auto"
    assert set(torch.library.opcheck(torch.ops.rtkernels.ms_deform_attn.default, arguments).values()) == {
        "SUCCESS"
    }


@pytest.mark.gpu
def test_shapes_on_the_device_are_not_waited_for():
    (value, *samples), shapes = attention_inputs("cuda"), torch.tensor(LEVELS, device="cuda")

    def step():
        attend(value.requires_grad_(), *samples, shapes).sum().backward()

    step(), step()
    torch.cuda._sleep(4_000_000_000)
    (awake := torch.cuda.Event()).record()
    step()
    assert not awake.query()
    torch.cuda.synchronize()
