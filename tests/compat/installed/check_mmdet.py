import copy
import inspect

import pytest
import tiny_detectors
import torch
from mmcv.ops import multi_scale_deform_attn
from mmengine.optim import build_optim_wrapper
from model_checks import assert_same_gradients

from rtkernels.cli.suites.models import disturb_attention

BOXES = torch.tensor([[10.0, 12, 60, 50], [64, 30, 120, 90]])
SMALL = tiny_detectors.SMALL_RESNET | {
    "neck.in_channels": [16, 32, 64],
    "num_queries": 12,
    "encoder.num_layers": 1,
    "decoder.num_layers": 2,
    "encoder.layer_cfg.ffn_cfg.feedforward_channels": 32,
    "decoder.layer_cfg.ffn_cfg.feedforward_channels": 32,
    "test_cfg.max_per_img": 5,
}
DETECTORS = {
    "dino": ("dino/dino-4scale_r50_8xb2-12e_coco.py", SMALL | {"dn_cfg.group_cfg.num_dn_queries": 4}),
    "deformable-detr": ("deformable_detr/deformable-detr_r50_16xb2-50e_coco.py", SMALL),
}
LAYERS = 3


def mmcvs_own_attention():
    """The grid_sample form, taken from the source file because `install` has replaced it."""
    source = inspect.getsource(multi_scale_deform_attn)
    name = "multi_scale_deformable_attn_pytorch"
    scope = dict(vars(multi_scale_deform_attn))
    exec(source[source.index(f"def {name}") : source.index("@MODELS.register_module")], scope)
    return scope[name]


def infer_and_train(model, optimizer):
    model = copy.deepcopy(model)
    with torch.no_grad():
        found = [sample.pred_instances for sample in model.eval().test_step(tiny_detectors.batch(BOXES))]
    gradients = {}
    for name, parameter in model.named_parameters():
        if parameter.requires_grad:
            parameter.register_hook(lambda gradient, name=name: gradients.update({name: gradient.clone()}))
    torch.manual_seed(3)
    losses = model.train().train_step(tiny_detectors.batch(BOXES), build_optim_wrapper(model, optimizer))
    return [(each.bboxes, each.scores, each.labels) for each in found], losses, gradients


@pytest.mark.parametrize("detector", DETECTORS)
def test_detector_matches_mmcvs_pytorch_code_on_both_branches(detector, monkeypatch, take_cuda_branches):
    model, optimizer = tiny_detectors.build("mmdet", *DETECTORS[detector])
    disturb_attention(model)
    with monkeypatch.context() as original:
        original.setattr(
            multi_scale_deform_attn, "multi_scale_deformable_attn_pytorch", mmcvs_own_attention()
        )
        *expected, expected_gradients = infer_and_train(model, optimizer)

    monkeypatch.setattr(torch.nn.functional, "grid_sample", None)
    on_cpu = infer_and_train(model, optimizer)

    take_cuda_branches()
    names = [
        f"{name}_{way}"
        for name in ("ms_deform_attn", "sigmoid_focal_loss")
        for way in ("forward", "backward")
    ]
    calls = tiny_detectors.count_extension_calls(monkeypatch, names)
    as_on_cuda = infer_and_train(model, optimizer)
    assert calls["ms_deform_attn_forward"] == 2 * LAYERS and calls["ms_deform_attn_backward"] == LAYERS
    assert calls["sigmoid_focal_loss_forward"] == calls["sigmoid_focal_loss_backward"] > 0

    for *results, gradients in (on_cpu, as_on_cuda):
        torch.testing.assert_close(results, expected, rtol=1e-4, atol=1e-3)
        assert_same_gradients(gradients, expected_gradients)
