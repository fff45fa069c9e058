"""The patch-ordered forward and the sorted scatter."""

# ruff: noqa: F401
from functools import partial

import pytest
import torch
from candidates import ALL_ON, backend, counts, launching
from oracle import (
    assert_identical,
    assert_matches_reference,
    attend,
    attend_fused,
    attention_inputs,
    fused_inputs,
    with_gradients,
)
from test_attention import (
    ENCODER_LEVELS,
    test_a_bad_gradient_in_an_encoder_reaches_only_its_pixels,
    test_a_bad_pixel_reaches_only_its_neighbours,
    test_a_wild_location_is_outside,
    test_any_batch_and_query_count,
    test_degenerate_levels,
    test_fused_softmax_takes_extreme_logits,
    test_nonsense_shapes_on_the_device_give_nan_and_stay_in_bounds,
)

from rtkernels.ops.attention.record import RECORD, realistic
from rtkernels.runtime import emulator
from rtkernels.runtime.emulator import Counts

ODD = {
    "attention_patch_threads": 96,
    "attention_patch_turns": 3,
    "attention_patch_rows": 5,
    "attention_scatter_threads": 96,
    "attention_scatter_rows": 3,
}


@pytest.mark.parametrize(
    ("channels", "points", "dtype", "method", "architecture", "launch"),
    [
        (71, (3, 0, 6, 1), torch.float32, "bilinear", 90, ODD),
        (48, (2, 2, 2, 2), torch.bfloat16, "discrete", 75, {"attention_scatter_threads": 1024}),
    ],
)
def test_an_encoder_of_odd_sizes(device, channels, points, dtype, method, architecture, launch):
    shape = 1, 442, 2, sum(points)
    inputs = torch.randn(1, 442, 2, channels).to(dtype), torch.rand(*shape, 2) * 1.2 - 0.1, torch.randn(shape)
    function = partial(attend, levels=ENCODER_LEVELS, points_per_level=points, method=method)
    with launching(ALL_ON | launch), emulator.settings(architecture=architecture, order=7):
        assert_matches_reference(function, [x.to(device) for x in inputs])


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_deterministic_mode_gives_the_default_kernels_bits_in_any_order(device, deterministic, dtype):
    inputs = [x.to(dtype) for x in attention_inputs(device, queries=75)]
    gradient, huge = torch.randn(2, 75, 64, dtype=dtype), torch.finfo(dtype).max / 2
    gradient[0] *= 1e-30
    gradient[1, 3, 5], gradient[1, 9, 40], gradient[1, 20, 7] = torch.inf, torch.nan, huge
    with launching({}):
        expected = with_gradients(attend, inputs, gradient)
    assert expected[1].isinf().any() and expected[1].isnan().any()
    for order in (0, 1, 7):
        with emulator.settings(order=order):
            assert_identical(with_gradients(attend, inputs, gradient)[1:2], expected[1:2])


def test_fused_with_boxes(device):
    assert_matches_reference(attend_fused, fused_inputs(device, reference=4, queries=75, points=3))


def test_the_sorted_scatter_issues_under_a_third_of_the_atomics():
    encoder = RECORD.small_workloads["encoder"]()
    usual, candidates = counts(encoder, {}), counts(encoder, ALL_ON)
    assert set(candidates) == {"attention_patch_forward", "attention_scatter", "attention_backward"}
    # Today: one atomic for every four channels of each tap that lies on its level.
    sides = torch.tensor(encoder.args[1]).flip(1)[:, None]
    below = (encoder.args[2].double() * sides - 0.5).floor()
    taps = sum(((below + step >= 0) & (below + step < sides)).long() for step in (0, 1)).prod(-1).sum()
    assert Counts.total(usual.values()).atomics == taps * 32 // 4
    assert 0 < 3 * Counts.total(candidates.values()).atomics <= taps * 32 // 4
