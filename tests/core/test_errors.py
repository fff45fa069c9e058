"""Bad arguments are named, with what came and what was expected."""

import math
import sys

import pytest
import torch
from oracle import LEVELS, attention_inputs, fused_inputs, roi_inputs

import rtkernels
from rtkernels.runtime import cuda

everywhere = pytest.mark.parametrize("name", ["auto", "emulator", "reference"])


def call(function, names, inputs, defaults, changes):
    arguments = dict(zip(names.split(), inputs, strict=True)) | defaults
    return function(**arguments | {k: v(arguments[k]) if callable(v) else v for k, v in changes.items()})


@everywhere
@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"value": lambda x: x[0]}, ValueError, r"value has shape \[75, 2, 32\]; expected \[B, S, H, D\]"),
        ({"value": lambda x: x.long()}, TypeError, "value has dtype int64; expected one of float16"),
        ({"value": lambda x: x.tolist()}, TypeError, "value is a list"),
        ({"value": lambda x: x[:, 1:]}, ValueError, "spatial_shapes .* add up to 75 pixels; expected .* 74"),
        ({"spatial_shapes": [(7, 9, 1), (4, 3, 1)]}, ValueError, "spatial_shapes is .* pairs"),
        ({"spatial_shapes": [(7.0, 9), (4, 3)]}, TypeError, "spatial_shapes is .* integers"),
        ({"spatial_shapes": [(-7, -9), (4, 3)]}, ValueError, "spatial_shapes is .* negative"),
        ({"spatial_shapes": []}, ValueError, "spatial_shapes is empty"),
        ({"spatial_shapes": torch.ones(2, 2)}, TypeError, "spatial_shapes has dtype float32"),
        ({"spatial_shapes": torch.ones(4).long()}, ValueError, r"spatial_shapes has shape \[4\]"),
        ({"spatial_shapes": [(2**20 + 1, 0), (75, 1)]}, ValueError, "the limit is 1048576"),
        ({"spatial_shapes": [(75, 1)] + [(0, 0)] * 32}, ValueError, "levels .* 33; the limit is 32"),
        (
            {"sampling_locations": lambda x: x[:1]},
            ValueError,
            r"sampling_locations has shape \[1, .* = \[2, ",
        ),
        ({"sampling_locations": lambda x: x[..., 0]}, ValueError, "sampling_locations has shape"),
        ({"sampling_locations": lambda x: x.repeat(1, 1, 1, 1, 65, 1)}, ValueError, "the limit is 512"),
        ({"sampling_locations": lambda x: x.numpy()}, TypeError, "sampling_locations is a ndarray"),
        ({"attention_weights": lambda x: x.to("meta")}, ValueError, "attention_weights is on meta; .* cpu"),
        ({"attention_weights": lambda x: x[..., :3]}, ValueError, "attention_weights has shape"),
        ({"attention_weights": lambda x: x.to(torch.complex64)}, TypeError, "attention_weights has dtype"),
        ({"points_per_level": [4, 4]}, ValueError, "sampling_locations .* with points_per_level"),
        ({"points_per_level": [8]}, ValueError, r"points_per_level is \[8\]; expected 2 counts"),
        ({"points_per_level": 4}, TypeError, "points_per_level is 4"),
        ({"method": "cubic"}, ValueError, "method is 'cubic'"),
    ],
)
def test_attention(name, changes, error, message):
    names = "value sampling_locations attention_weights"
    with rtkernels.backend(name), pytest.raises(error, match=message):
        call(rtkernels.ms_deform_attn, names, attention_inputs(), {"spatial_shapes": LEVELS}, changes)


@everywhere
@pytest.mark.parametrize("argument", ["reference_points", "sampling_offsets", "attention_logits"])
def test_fused(name, argument):
    names, changes = (
        "value reference_points sampling_offsets attention_logits",
        {argument: lambda x: x[..., :1]},
    )
    with rtkernels.backend(name), pytest.raises(ValueError, match=f"{argument} has shape"):
        call(rtkernels.ms_deform_attn_fused, names, fused_inputs(), {"spatial_shapes": LEVELS}, changes)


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
        call(rtkernels.roi_align_rotated, "input rois", roi_inputs(), {"output_size": 2}, changes)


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
        call(
            rtkernels.multi_level_roi_align_rotated,
            "features rois",
            [[features] * 2, rois],
            defaults,
            changes,
        )


def test_unknown_backend():
    with pytest.raises(ValueError, match="backend is 'gpu'"):
        rtkernels.backend("gpu")


def test_missing_cupy_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "cupy", None)
    with pytest.raises(RuntimeError, match=r"pip install cupy-cuda1[23]x"):
        cuda.load_cupy.__wrapped__()
