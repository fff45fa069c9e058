import math
from functools import partial

import pytest
import torch
from oracle import assert_close, assert_matches_reference, expected_from, pool, roi_inputs, with_gradients

import rtkernels
from rtkernels.runtime import emulator

layouts = pytest.mark.parametrize("channels_last", [False, True])


@layouts
@pytest.mark.parametrize("ratio", [0, 1, 2, 9])
@pytest.mark.parametrize(("aligned", "clockwise"), [(True, False), (False, True)])
def test_settings(device, channels_last, ratio, aligned, clockwise):
    function = partial(pool, scale=0.75, ratio=ratio, aligned=aligned, clockwise=clockwise)
    output, gradient, _ = assert_matches_reference(
        function, roi_inputs(device, 12, channels_last=channels_last)
    )
    layout = torch.channels_last if channels_last else torch.contiguous_format
    assert output.is_contiguous(memory_format=layout) and gradient.is_contiguous(memory_format=layout)


@pytest.mark.parametrize(
    ("channels", "channels_last"), [(1, False), (71, False), (71, True), (128, False), (600, True)]
)
def test_any_channel_count(device, channels, channels_last):
    assert_matches_reference(pool, roi_inputs(device, 5, channels, channels_last=channels_last))


def test_few_boxes_on_a_large_planar_map(device):
    features, rois = roi_inputs(device, 40, size=(70, 80))
    assert_matches_reference(partial(pool, size=1, ratio=1), [features, rois[:2]])
    rois[1:, 0] = 1  # one image is read in place, the other from a copy
    assert_matches_reference(partial(pool, ratio=2), [features, rois])


@layouts
@pytest.mark.parametrize("size", [1, (1, 70), (13, 11)])
def test_output_sizes(device, channels_last, size):
    assert_matches_reference(partial(pool, size=size), roi_inputs(device, 3, channels_last=channels_last))


@pytest.mark.parametrize("size", [(1, 1), (1, 9), (9, 1), (0, 4)])
def test_degenerate_maps(device, size):
    features, rois = roi_inputs(device, size=size)
    assert_matches_reference(lambda x: pool(x, rois.to(x), ratio=2), [features])


@pytest.mark.parametrize("ratio", [0, 2, 3])
@pytest.mark.parametrize("aligned", [True, False])
def test_zero_and_negative_sizes(device, ratio, aligned):
    features, rois = roi_inputs(device, 8)
    rois[:, 3:5] = torch.tensor(
        [(0, 0), (0, 4.2), (-5.1, 3), (4, -6.3), (-3, -4), (0.3, 0.2), (-60, 4), (1e-30, 2.2)]
    )
    assert_matches_reference(partial(pool, ratio=ratio, aligned=aligned), [features, rois])


def test_the_skirt_around_the_map(device):
    features = torch.arange(1.0, 13, device=device).view(1, 1, 3, 4)
    places = [(-1, 0), (-1.01, 0), (4, 0), (4.01, 0), (0, -1), (0, -1.01), (3.5, 3), (0, 3.01), (0.5, 0.5)]
    rois = torch.tensor([(0, x + 0.5, y + 0.5, 1, 1, 0) for x, y in places], device=device)
    assert pool(features, rois, 1).flatten().tolist() == [1, 0, 4, 0, 1, 0, 12, 0, 3.5]


def test_a_size_that_divides_evenly_in_float32_gets_no_extra_sample(device):
    features, _ = roi_inputs(device)
    rois = torch.tensor([[0, 61, 52, 70, 70, 0.3]], device=device)
    assert_close([pool(features, rois, 7, 0.1)], [pool(features, rois, 7, 0.1, ratio=1)])


@pytest.mark.parametrize("size", [(2, 2), (3, 4)])
@pytest.mark.parametrize(
    "box", [(5, 6, 301, 207), (6, 5, 1e6, 3e5), (2e4, 5, 1e5, 9e4), (4, 7, 1e9, 5), (4, 7, 3e12, 2e12)]
)
def test_a_huge_box_is_exact(device, box, size):
    features, rois = roi_inputs(device)[0], torch.tensor([[1, *box, 0.6]], device=device)
    assert assert_matches_reference(lambda x: pool(x, rois.to(x), size), [features])[0].any()
    if box[0] < 100:  # about a far centre, the angle's gradient is a small difference of large terms
        assert_matches_reference(partial(pool, size=size), [features, rois])


def test_a_huge_box_averages_the_map_over_its_area(device):
    ones, rois = (
        torch.ones(1, 8, 30, 40, device=device),
        torch.tensor([[0, 20, 15, 1e7, 1e7, 0]], device=device),
    )
    torch.testing.assert_close(
        pool(ones, rois + torch.eye(6, device=device)[1:3].sum(0) / 4, 1) * 1e14,
        torch.full_like(ones[..., :1, :1], 31 * 41),
    )


def test_astronomical_boxes_return_at_once(device):
    rois = torch.tensor(
        [[0, 5, 5, 3e38, 3e38, 1], [0, 1e30, -1e30, 3e38, 1e35, 2], [1, 3e38, 5, 4, 4, 1e30]], device=device
    )
    output, gradient, _ = with_gradients(pool, [roi_inputs(device)[0], rois])
    assert output.abs().max() < 1e-30 and gradient.abs().max() < 1e-30


@layouts
def test_a_bad_pixel_reaches_only_its_neighbours(device, channels_last):
    features, rois = roi_inputs(device, 40, channels_last=channels_last)
    features[:, :, 0, 0] = features[:, :, -1, -1] = math.nan
    found, expected = pool(features, rois), expected_from(pool, [features, rois])[0]
    assert torch.equal(found.isnan().cpu(), expected.isnan()) and 0 < expected.isnan().float().mean() < 0.2
    assert_close([found.nan_to_num()], [expected.nan_to_num()])


@pytest.mark.parametrize(
    ("column", "bad"),
    [
        (0, 2),
        (0, -1),
        (0, math.nan),
        (0, 1e30),
        (1, math.inf),
        (2, math.nan),
        (3, -math.inf),
        (4, math.nan),
        (5, math.inf),
    ],
)
@pytest.mark.parametrize("aligned", [True, False])
def test_a_bad_roi(backend, device, column, bad, aligned):
    features, rois = roi_inputs(device)
    rois[3, column] = bad
    function = partial(pool, aligned=aligned)
    if backend == "cpu":
        with pytest.raises(ValueError, match=r"rois\[3\]"):
            function(features, rois)
        return
    others = [0, 1, 2, 4, 5]
    output, gradient, by_box = with_gradients(function, [features, rois], torch.ones(6, 8, 3, 2))
    assert output[3].isnan().all() and not by_box[3].any()
    assert_close(
        [output[others], gradient, by_box[others]],
        expected_from(function, [features, rois[others]], torch.ones(5, 8, 3, 2)),
    )


@layouts
def test_multi_level_is_the_single_level_on_each_boxs_level(device, channels_last):
    scales = [1, 0.5, 0.25]
    maps = [
        roi_inputs(device, size=(24 // n, 20 // n), channels_last=channels_last ^ (n == 2))[0]
        for n in (1, 2, 4)
    ]
    rois = roi_inputs(device, 40, size=(24, 20))[1]
    rois[:6, 3:5] = torch.tensor([(4, 4), (2, 7.99), (8, 8), (90, 70), (0.1, 0.1), (-9, 9)])
    levels = [1, 0, 2, 2, 0, 0]

    def function(rois, *maps):
        return rtkernels.multi_level_roi_align_rotated(
            maps, rois, (3, 2), scales, 2, finest_scale=2, box_grad=True
        )

    output = assert_matches_reference(function, [rois, *maps])[0]
    assert_close(
        output[:6], [pool(maps[k], rois[i, None], scale=scales[k], ratio=2)[0] for i, k in enumerate(levels)]
    )


def test_boxes_get_no_gradient_unless_asked(device):
    features, rois = (x.requires_grad_() for x in roi_inputs(device))
    rtkernels.roi_align_rotated(features, rois, 2).sum().backward()
    assert rois.grad is None and features.grad.any()


@layouts
@pytest.mark.parametrize("ratio", [0, 1, 3])
def test_feature_gradient_for_boxes_of_every_scale(device, channels_last, ratio):
    features, rois = roi_inputs(device, 48, 2, (21, 38), channels_last)
    rois[:, 3:5] = 10 ** (torch.rand(48, 2, device=device) * 5 - 3) * torch.randn(48, 2, device=device).sign()
    rois[::3, 1:5] = rois[::3, 1:5].round()  # samples on pixel centres and on the patches' edges
    rois[::3, 5] = 0
    assert_matches_reference(lambda x: pool(x, rois.to(x), (7, 6), 1.0, ratio), [features])


@pytest.mark.parametrize(
    ("images", "boxes", "size"), [(1, 1100, (3, 4)), (35, 1100, (2, 3)), (2, 70, (5, 6))]
)
def test_feature_gradient_for_many_boxes_on_small_maps(device, images, boxes, size):
    features, rois = roi_inputs(device, boxes, 3, size, images=images)
    assert_matches_reference(lambda x: pool(x, rois.to(x), 1, 1.0, 1), [features])


@pytest.mark.parametrize("architecture", [75, 120])
def test_both_kinds_of_atomics(architecture):
    features, rois = roi_inputs(channels_last=True)
    with rtkernels.backend("emulator"), emulator.settings(architecture=architecture):
        assert_matches_reference(lambda x: pool(x, rois), [features])


@layouts
def test_a_bad_gradient_reaches_only_its_bins_pixels(device, channels_last):
    features, rois = roi_inputs(device, 1, channels_last=channels_last)
    rois[0] = torch.tensor([0, 6.1, 5.2, 7, 6, 0.4])
    gradient = torch.randn(1, 8, 3, 2)
    gradient[0, 1, 0, 0], gradient[0, 2, 2, 1] = math.inf, math.nan
    found, expected = (run(pool, [features, rois], gradient)[1] for run in (with_gradients, expected_from))
    assert expected.isinf().any() and expected.isnan().any()
    torch.testing.assert_close(found.cpu(), expected.float(), equal_nan=True, atol=1e-5, rtol=0)


@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.parametrize("size", [(7, 7), (9, 8)])
def test_results_written_past_the_caches(monkeypatch, channels_last, size):
    monkeypatch.setattr("rtkernels.ops.roi_align.cpu_boxes.CACHED_BYTES", 0)
    assert_matches_reference(partial(pool, size=size), roi_inputs(channels=64, channels_last=channels_last))


def test_no_channels(device):
    found = assert_matches_reference(pool, roi_inputs(device, channels=0))
    assert found[0].shape == (6, 0, 3, 2) and not any(x.any() for x in found)
