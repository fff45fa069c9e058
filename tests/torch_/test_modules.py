"""The torch modules."""

import copy
import importlib.util
import io
import math
from pathlib import Path
from unittest import mock

import pytest
import torch
from oracle import (
    LEVELS,
    assert_close,
    assert_identical,
    pool,
    roi_inputs,
    with_gradients,
)

import rtkernels
import rtkernels.ext
import rtkernels.torch


def mmcv_attention_module():
    """The class from mmcv-lite, without the rest of `mmcv.ops`, which needs the extension."""
    import mmcv

    with (
        mock.patch("mmcv.utils.ext_loader.load_ext"),
        mock.patch("mmengine.registry.MODELS.register_module", lambda: lambda c: c),
    ):
        path = Path(mmcv.__file__).parent / "ops" / "multi_scale_deform_attn.py"
        spec = importlib.util.spec_from_file_location("mmcv.ops.multi_scale_deform_attn", path)
        module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
    return module.MultiScaleDeformableAttention


def test_attention_module_starts_as_mmcvs():
    module = rtkernels.MultiScaleDeformableAttention(64, 8, 2, 3, value_proj_ratio=0.5)
    assert {name: tuple(x.shape) for name, x in module.state_dict().items()} == {
        "sampling_offsets.weight": (96, 64),
        "sampling_offsets.bias": (96,),
        "attention_weights.weight": (48, 64),
        "attention_weights.bias": (48,),
        "value_proj.weight": (32, 64),
        "value_proj.bias": (32,),
        "output_proj.weight": (64, 32),
        "output_proj.bias": (64,),
    }
    compass = torch.tensor([(1.0, 0), (1, 1), (0, 1), (-1, 1), (-1, 0), (-1, -1), (0, -1), (1, -1)])
    rings = torch.stack([compass, 2 * compass, 3 * compass], 1)
    torch.testing.assert_close(module.sampling_offsets.bias.view(8, 2, 3, 2), torch.stack([rings, rings], 1))
    for name, parameter in module.named_parameters():
        if name.endswith("proj.weight"):
            assert 0.95 < parameter.abs().max() / math.sqrt(6 / 96) <= 1
        elif name != "sampling_offsets.bias":
            assert not parameter.any()


@pytest.mark.parametrize(("batch_first", "reference"), [(False, 2), (True, 4)])
def test_attention_module_is_mmcvs(batch_first, reference):
    """Against the real class. It samples with `grid_sample` on the CPU, so it needs no extension."""
    theirs = mmcv_attention_module()(64, 2, 2, 4, batch_first=batch_first).eval()
    for parameter in theirs.parameters():
        parameter.data += torch.randn_like(parameter) * 0.1
    ours = rtkernels.MultiScaleDeformableAttention(64, 2, 2, 4, batch_first=batch_first).eval()
    ours.load_state_dict(theirs.state_dict())
    query, value, position = (torch.randn((2, n, 64) if batch_first else (n, 2, 64)) for n in (5, 75, 5))
    options = {
        "key_padding_mask": torch.rand(2, 75) < 0.2,
        "spatial_shapes": torch.tensor(LEVELS),
        "query_pos": position,
    }
    inputs = [query, value, torch.rand(2, 5, 2, reference)]
    results = [
        with_gradients(lambda q, v, r, m=m: m(q, None, v, reference_points=r, **options), inputs)
        for m in (ours, theirs)
    ]
    assert_close(*results)


def test_modules_train_under_autocast_and_survive_saving():
    attention = rtkernels.MultiScaleDeformableAttention(64, 2, 2, dropout=0, batch_first=True)
    with torch.autocast("cpu", torch.bfloat16):
        attention(
            torch.randn(2, 75, 64), reference_points=torch.rand(1, 75, 1, 2), spatial_shapes=LEVELS
        ).square().sum().backward()
    assert all(p.grad.isfinite().all() and p.grad.any() for p in attention.parameters())

    features, rois = roi_inputs()
    single = rtkernels.RoIAlignRotated(out_size=(3, 2), spatial_scale=0.5, sample_num=2, clockwise=True)
    multiple = rtkernels.MultiLevelRoIAlignRotated((3, 2), [0.5], 2, clockwise=True)
    file = io.BytesIO()
    torch.save([single, copy.deepcopy(multiple)], file)
    file.seek(0)
    single, multiple = torch.load(file, weights_only=False)
    assert_identical(
        [single(features, rois), multiple([features], rois)],
        [pool(features, rois, (3, 2), 0.5, 2, clockwise=True)] * 2,
    )
    assert "sampling_ratio=2" in repr(single) and not single.state_dict()
