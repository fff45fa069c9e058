"""More than 2³¹ elements. Only the far end is touched, so on the host the untouched pages cost nothing."""

import mmap

import pytest
import torch
from oracle import assert_close, attend, attention_inputs, expected_from, pool, roi_inputs, with_gradients


def zeros(shape, device):
    count = torch.Size(shape).numel()
    assert count > 2**31
    if device == "cuda":
        return torch.zeros(shape, dtype=torch.bfloat16, device=device)
    return torch.frombuffer(mmap.mmap(-1, 2 * count, mmap.MAP_PRIVATE), dtype=torch.bfloat16).view(shape)


def test_attention_within_one_image(device):
    small, locations, weights = attention_inputs(device, images=1, levels=[(1, 1), (4, 3)])
    value, levels = zeros((1, 6000**2 + 12, 2, 32), device), [(6000, 6000), (4, 3)]
    small[:, 0], value[:, -12:] = 0, small[:, 1:]
    found = with_gradients(
        lambda *samples: attend(value, *samples, levels), [locations, weights], torch.ones(1, 5, 64)
    )
    expected = expected_from(
        lambda *x: attend(*x, [(1, 1), (4, 3)]), [small.bfloat16(), locations, weights], torch.ones(1, 5, 64)
    )
    assert_close(found, expected[:1] + expected[2:])
    if device == "cuda":
        assert_close(
            [
                with_gradients(
                    lambda v: attend(v, locations, weights, levels), [value], torch.ones(1, 5, 64)
                )[1][:, -12:]
            ],
            [expected[1][:, 1:]],
        )


@pytest.mark.parametrize("channels_last", [False, True])
def test_roi_align_in_the_last_image(device, channels_last):
    small, rois = roi_inputs(device, 2, images=1, size=(128, 128))
    images = 2**14 + 2
    features = (
        zeros((images, 128, 128, 8), device).permute(0, 3, 1, 2)
        if channels_last
        else zeros((images, 8, 128, 128), device)
    )
    features[-1] = small[0]
    far = rois + torch.eye(6, device=device)[0] * (images - 1)
    expected = expected_from(pool, [small.bfloat16(), rois])
    assert_close(with_gradients(lambda boxes: pool(features, boxes), [far]), expected[::2])
    if device == "cuda":
        assert_close([with_gradients(lambda x: pool(x, far), [features])[1][-1:]], [expected[1]])
