"""Bad arguments are named, with what came and what was expected."""

import math

import pytest
import torch
from oracle import call_with, roi_inputs

import rtkernels

everywhere = pytest.mark.parametrize("name", ["auto", "emulator", "reference"])


@everywhere
@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"input": lambda x: x[0]}, ValueError, r"input has shape \[8, 11, 13\]; expected \[B, C, H, W\]"),
        ({"input": lambda x: x.byte()}, TypeError, "input has dtype uint8"),
        ({"input": torch.zeros(1).expand(2, 1, 2**16, 2**16)}, ValueError, "the limit is 2147483647"),
        ({"rois": lambda x: x[:, 1:]}, ValueError, r"rois has shape \[6, 5\]; expected \[K, 6\]"),
        ({"rois": lambda x: x.int()}, TypeError, "rois has dtype int32"),
        ({"rois": lambda x: [x]}, TypeError, "rois is a list"),
        ({"output_size": 0}, ValueError, "output_size is .* positive"),
        ({"output_size": 2.5}, TypeError, "output_size is 2.5"),
        ({"output_size": (1, 2, 3)}, TypeError, "output_size is"),
        ({"output_size": 10**6}, ValueError, "output_size is 1000000; the limit is 4096"),
        ({"sampling_ratio": 10**6}, ValueError, "sampling_ratio is 1000000; the limit is 256"),
        ({"sampling_ratio": 1.5}, TypeError, "sampling_ratio is 1.5"),
        ({"spatial_scale": math.nan}, ValueError, "spatial_scale is nan"),
    ],
)
def test_roi_align(name, changes, error, message):
    with rtkernels.backend(name), pytest.raises(error, match=message):
        call_with(rtkernels.roi_align_rotated, "input rois", roi_inputs(), {"output_size": 2}, changes)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"features": []}, ValueError, "features is empty"),
        ({"features": lambda x: x[0]}, TypeError, "features is a Tensor"),
        ({"features": lambda x: [x[0], x[1][:, :4]]}, ValueError, r"features\[1\] has shape"),
        ({"features": lambda x: [x[0], x[1].half()]}, TypeError, r"features\[1\] has dtype float16"),
        ({"spatial_scales": [1]}, ValueError, "spatial_scales has 1 entries; expected 2"),
        ({"finest_scale": 0}, ValueError, "finest_scale is 0"),
    ],
)
def test_multi_level(changes, error, message):
    features, rois = roi_inputs()
    defaults = {"output_size": 2, "spatial_scales": [1, 0.5]}
    with pytest.raises(error, match=message):
        call_with(
            rtkernels.multi_level_roi_align_rotated,
            "features rois",
            [[features] * 2, rois],
            defaults,
            changes,
        )
