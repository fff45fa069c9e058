"""The gathered gradient, and the NCHW forward through a window in shared memory."""

# ruff: noqa: F401
from functools import partial

import pytest
import torch
from candidates import ALL_ON, backend, counts, launching
from oracle import assert_identical, assert_matches_reference, pool, roi_inputs, with_gradients
from test_roi_align import (
    test_a_bad_gradient_reaches_only_its_bins_pixels,
    test_a_bad_pixel_reaches_only_its_neighbours,
    test_a_bad_roi,
    test_a_huge_box_is_exact,
    test_astronomical_boxes_return_at_once,
    test_degenerate_maps,
    test_multi_level_is_the_single_level_on_each_boxs_level,
    test_output_sizes,
    test_settings,
    test_zero_and_negative_sizes,
)

from rtkernels.ops.roi_align.record import RECORD
from rtkernels.runtime import emulator
from rtkernels.runtime.emulator import Counts

ODD = {"roi_gather_threads": 96, "roi_gather_bins": 3, "roi_forward_threads": 96, "roi_window_kilobytes": 2}


@pytest.mark.parametrize(
    ("channels", "dtype", "launch"),
    [(139, torch.bfloat16, {}), (70, torch.float64, ODD | {"roi_least_blocks": 90})],
)
def test_boxes_of_every_scale(device, channels, dtype, launch):
    """With the small window, some are read in place and the others take several rounds."""
    features, rois = roi_inputs(device, 24, channels, (21, 38))
    rois[:, 3:5] = 10 ** (torch.rand(24, 2, device=device) * 3 - 1) * torch.randn(24, 2, device=device).sign()
    rois[::3, 1:5], rois[::3, 5] = rois[::3, 1:5].round(), 0  # samples on pixel centres and patches' edges
    with launching(ALL_ON | launch), emulator.settings(order=7):
        assert_matches_reference(lambda x: pool(x, rois.to(x.device), (3, 4), 1.0, 2), [features.to(dtype)])


def test_sliced_boxes_give_the_same_bits_in_any_order(device, deterministic):
    features, rois = roi_inputs(device, 100, size=(5, 6), images=35)
    function = partial(pool, rois=rois, size=2)
    expected = assert_matches_reference(lambda x: pool(x, rois.to(x), 2), [features])
    for order in (1, 7):
        with emulator.settings(order=order):
            assert_identical(with_gradients(function, [features]), expected)


def test_no_atomics_and_no_transposed_map():
    call = RECORD.small_workloads["roi-nchw"]()
    found = counts(call, ALL_ON)
    assert set(found) == {"roi_window_forward", "transpose", "roi_lay_out", "roi_gather"}
    assert Counts.total(found.values()).atomics == 0
    # Only the incoming gradient is transposed: a read of two sectors at most for each that is written.
    assert found["transpose"].sectors <= 3 * (16 * 256 * 49 * 4 // 32)
