import collections

import numpy as np
import pytest
import tiny_detectors
import torch
from mmengine.optim import build_optim_wrapper
from mmrotate.evaluation import eval_rbbox_map
from mmrotate.structures import RotatedBoxes
from model_checks import assert_same_gradients
from polygons import mmcvs_own_iou, polygon_ious

BOXES = RotatedBoxes(torch.tensor([[40.0, 36, 50, 24, 0.4], [88, 60, 44, 30, -0.9]]))
TWO_STAGE = tiny_detectors.SMALL_RESNET | {
    "neck.in_channels": [8, 16, 32, 64],
    "neck.out_channels": 16,
    "rpn_head.in_channels": 16,
    "rpn_head.feat_channels": 16,
    "train_cfg.rpn_proposal.max_per_img": 40,
    "test_cfg.rpn.max_per_img": 40,
}


def roi_stage(index=""):
    return {
        f"roi_head.bbox_roi_extractor{index}.out_channels": 16,
        f"roi_head.bbox_head{index}.in_channels": 16,
        f"roi_head.bbox_head{index}.fc_out_channels": 16,
    }


ROTATED = ["box_iou_rotated"]  # `nms_rotated` is replaced in Python, above the extension.
POOLED = [*ROTATED, "nms", "roi_align_rotated_forward", "roi_align_rotated_backward"]
# name: (configuration, changes, the extension's functions that it must reach)
DETECTORS = {
    "oriented-rcnn": ("oriented_rcnn/oriented-rcnn-le90_r50_fpn_1x_dota.py", TWO_STAGE | roi_stage(), POOLED),
    "roi-transformer": (
        "roi_trans/roi-trans-le90_r50_fpn_1x_dota.py",
        TWO_STAGE | roi_stage(".0") | roi_stage(".1"),
        [*POOLED, "roi_align_forward", "roi_align_backward"],
    ),
    "rtmdet-r": (
        "rotated_rtmdet/rotated_rtmdet_tiny-3x-dota.py",
        {"test_cfg.score_thr": 0.0, "test_cfg.nms_pre": 100},
        ROTATED,
    ),
}


@pytest.mark.parametrize("detector", DETECTORS)
def test_detector_trains_and_infers(detector, monkeypatch, take_cuda_branches):
    path, changes, functions = DETECTORS[detector]
    model, _ = tiny_detectors.build("mmrotate", path, changes)
    calls = tiny_detectors.count_extension_calls(monkeypatch, functions)
    take_cuda_branches()

    optimizer = build_optim_wrapper(model, {"optimizer": {"type": "AdamW", "lr": 1e-3}})
    steps = [model.train().train_step(tiny_detectors.batch(BOXES), optimizer) for _ in range(6)]
    assert all(loss.isfinite().all() for losses in steps for loss in losses.values())
    if detector == "rtmdet-r":
        # It weights each box's loss by that box's IoU, so the loss rises as the boxes improve.
        assert steps[-1]["loss_bbox"] > 10 * steps[0]["loss_bbox"] > 0
    else:
        assert steps[-1]["loss"] < steps[0]["loss"]

    with torch.no_grad():
        found = model.eval().test_step(tiny_detectors.batch(BOXES))[0].pred_instances
    assert len(found) > 1 and found.bboxes.shape == (len(found), 5) and found.bboxes.isfinite().all()
    same_label = (found.labels[:, None] == found.labels).triu(1)
    assert not (polygon_ious(found.bboxes, found.bboxes)[same_label] > 0.1 + 1e-3).any()
    assert set(calls) == set(functions)


def test_rtmdets_gradients_are_those_of_mmcvs_own_iou_formula(monkeypatch):
    model, _ = tiny_detectors.build("mmrotate", *DETECTORS["rtmdet-r"][:2])
    for layer in model.bbox_head.rtm_reg:
        torch.nn.init.normal_(layer.weight, std=0.3)  # Boxes of some size, and of either sign.

    def gradients():
        model.zero_grad()
        losses = model(**model.data_preprocessor(tiny_detectors.batch(BOXES), True), mode="loss")
        sum(losses["loss_bbox"]).backward()
        return {name: p.grad for name, p in model.bbox_head.named_parameters() if p.grad is not None}

    actual = gradients()
    assert actual["rtm_ang.0.weight"].any()
    monkeypatch.setattr("mmrotate.models.losses.rotated_iou_loss.diff_iou_rotated_2d", mmcvs_own_iou)
    assert_same_gradients(actual, gradients())


def test_mean_average_precision_takes_boxes_with_their_scores_attached():
    truth = BOXES.tensor.numpy()
    found = np.float32([[*truth[0], 0.9], [300, 300, 20, 10, 0, 0.8], [*truth[1], 0.7]])
    annotation = {
        "bboxes": truth,
        "labels": np.zeros(2, int),
        "bboxes_ignore": np.zeros((0, 5)),
        "labels_ignore": np.zeros(0, int),
    }
    score, _ = eval_rbbox_map([[found]], [annotation], use_07_metric=False, logger="silent", nproc=1)
    assert score == pytest.approx((1 + 2 / 3) / 2)


def test_every_package_imports_and_collections_is_left_as_it_was():
    import mmdet.apis  # noqa: F401
    import mmrotate.utils

    mmrotate.utils.register_all_modules()
    assert not hasattr(collections, "Sequence")
