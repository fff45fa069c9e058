"""Bad arguments are named, with what came and what was expected."""

import pytest
import torch
from oracle import LEVELS, attention_inputs, call_with, fused_inputs

import rtkernels

everywhere = pytest.mark.parametrize("name", ["auto", "emulator", "reference"])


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
        call_with(rtkernels.ms_deform_attn, names, attention_inputs(), {"spatial_shapes": LEVELS}, changes)


@everywhere
@pytest.mark.parametrize("argument", ["reference_points", "sampling_offsets", "attention_logits"])
def test_fused(name, argument):
    names, changes = (
        "value reference_points sampling_offsets attention_logits",
        {argument: lambda x: x[..., :1]},
    )
    with rtkernels.backend(name), pytest.raises(ValueError, match=f"{argument} has shape"):
        call_with(rtkernels.ms_deform_attn_fused, names, fused_inputs(), {"spatial_shapes": LEVELS}, changes)
