"""One training step and one prediction of an mmdet or mmrotate config, on made-up images and labels.

Widths, heads and losses stay as configured. Depths and numbers of boxes are cut, and no weights are loaded.
"""

import importlib
from pathlib import Path
from typing import Any

import numpy as np
import torch
from mmdet.models.backbones import ResNet
from mmdet.structures import DetDataSample, ReIDDataSample, TrackDataSample
from mmdet.structures.bbox import HorizontalBoxes
from mmdet.structures.mask import BitmapMasks
from mmengine import Config
from mmengine.logging import MessageHub
from mmengine.model import revert_sync_batchnorm
from mmengine.optim import build_optim_wrapper
from mmengine.registry import MODELS, init_default_scope
from mmengine.structures import InstanceData, PixelData

# As fractions of the image's side.
BOXES = torch.tensor([[0.1, 0.12, 0.55, 0.45], [0.35, 0.3, 0.95, 0.9]])
ANGLES = torch.tensor([0.4, -0.9])
LIMITS = {
    "num": 16,
    "max_per_img": 20,
    "nms_pre": 100,
    "max_num": 20,
    "num_proposals": 20,
    "num_queries": 30,
    "num_points": 256,
}
NO_WEIGHTS = ("pretrained", "teacher_ckpt", "checkpoint")


def shrink(settings: Any) -> None:
    if isinstance(settings, dict):
        if settings.get("type") == "ScoreHLRSampler":
            settings["score_thr"] = 0.0
        for key, value in list(settings.items()):
            if key in NO_WEIGHTS:
                settings[key] = False if isinstance(value, bool) else None
            elif key == "init_cfg" and "checkpoint" in str(value):
                settings[key] = None
            elif key in LIMITS and isinstance(value, int):
                settings[key] = min(value, LIMITS[key])
            elif key == "score_thr" and value is not None:
                settings[key] = 0.0  # An untrained model would give NMS nothing to do.
            elif key == "batch_augments":
                settings[key] = None  # They resize to the real size.
            elif key == "std" and value == [1, 1, 1]:
                settings[key] = [58.0] * 3  # Only trained weights make up for unscaled pixels.
        settings = list(settings.values())
    if isinstance(settings, list | tuple):
        for each in settings:
            shrink(each)


def shorten_resnets(family: type) -> None:
    for depth, layout in vars(family).get("arch_settings", {}).items():
        if isinstance(layout, tuple):
            family.arch_settings[depth] = layout[0], (1, 1, 1, 1)
    for subclass in family.__subclasses__():
        shorten_resnets(subclass)


def boxes_for(config: Config, side: int) -> Any:
    upright = HorizontalBoxes(BOXES * side)
    if config.default_scope != "mmrotate":
        return upright
    rotated = upright.convert_to("rbox")
    rotated.tensor[:, 4] = ANGLES
    steps = [step for step in config.train_pipeline if step["type"] == "ConvertBoxType"]
    return rotated.convert_to(steps[-1]["box_type_mapping"]["gt_bboxes"] if steps else "qbox")


def labelled_image(config: Config, side: int, frame: int = 0) -> DetDataSample:
    shape = side, side
    sample = DetDataSample(metainfo=dict.fromkeys(("img_shape", "ori_shape", "pad_shape"), shape))
    sample.set_metainfo({"scale_factor": (1.0, 1.0), "img_id": frame, "frame_id": frame, "video_length": 2})
    sample.set_metainfo({"border": np.float32([0, side, 0, side]), "homography_matrix": np.eye(3, dtype="f")})
    masks = np.zeros((len(BOXES), *shape), np.uint8)
    for mask, (left, top, right, bottom) in zip(masks, (BOXES * side).int(), strict=True):
        mask[top:bottom, left:right] = 1
    boxes, labels = boxes_for(config, side), torch.zeros(len(BOXES), dtype=torch.long)
    sample.gt_instances = InstanceData(bboxes=boxes, labels=labels, instances_ids=torch.arange(len(BOXES)))
    if config.default_scope != "mmrotate" and config.model.type != "RTMDet":
        sample.gt_instances.masks = BitmapMasks(masks, *shape)
    sample.ignored_instances = InstanceData(bboxes=boxes[:0], labels=labels[:0])
    sample.gt_sem_seg = PixelData(sem_seg=torch.full((1, *shape), 100))
    if config.model.type == "FastRCNN":
        sample.proposals = InstanceData(bboxes=BOXES * side + 2, scores=torch.ones(len(BOXES)))
    return sample


def batch(config: Config, side: int, training: bool) -> dict[str, Any]:
    def pixels(*frames: int) -> torch.Tensor:
        return torch.randint(256, (*frames, 3, side, side), dtype=torch.uint8)

    preprocessor = config.model.get("data_preprocessor", {}).get("type", "")
    if "Track" in preprocessor:
        video = TrackDataSample(video_data_samples=[labelled_image(config, side, frame) for frame in (0, 1)])
        for frame in video.video_data_samples:
            frame.gt_instances.bboxes = frame.gt_instances.bboxes.tensor
        video.set_metainfo({"key_frames_inds": [0], "ref_frames_inds": [1]})
        return {"inputs": [pixels(2)], "data_samples": [video]}
    if "ReID" in preprocessor:
        people = [ReIDDataSample().set_gt_label(np.array(person)) for person in (0, 0, 1, 1)]
        return {"inputs": [pixels()[:, :, : side // 2] for _ in people], "data_samples": people}
    count = 2 if training else 1
    images = {
        "inputs": [pixels() for _ in range(count)],
        "data_samples": [labelled_image(config, side) for _ in range(count)],
    }
    if "MultiBranch" in preprocessor and training:
        branches = {
            name: batch(Config(config.to_dict() | {"model": config.model.detector}), side, True)
            for name in config.branch_field
        }
        return {key: {name: each[key] for name, each in branches.items()} for key in images}
    return images


def built(config: Config) -> Any:
    shrink(config.model)
    shorten_resnets(ResNet)
    if config.default_scope == "mmrotate":
        shorten_resnets(importlib.import_module("mmrotate.models.backbones").ReResNet)
    init_default_scope(config.default_scope)
    torch.manual_seed(0)
    if "MMSyncBN" in str(config.model):
        torch.distributed.get_world_size = lambda group=None: 1  # With one rank, it exchanges nothing.
        model = MODELS.build(config.model)
    else:
        model = revert_sync_batchnorm(MODELS.build(config.model))
    model.init_weights()
    MessageHub.get_current_instance().update_info_dict({"iter": 0, "epoch": 0})
    return model


def train(model: Any, data: dict[str, Any]) -> None:
    model.train()
    losses = model.train_step(data, build_optim_wrapper(model, {"optimizer": {"type": "SGD", "lr": 1e-6}}))
    if not losses["loss"].isfinite() or not all(each.isfinite().all() for each in model.parameters()):
        raise FloatingPointError(f"the loss or a gradient is not finite: {losses}")


def predict(model: Any, data: dict[str, Any]) -> None:
    model.eval()
    with torch.no_grad():
        model.test_step(data)


def train_and_predict(path: Path, side: int, config: Config | None = None) -> None:
    config = config or Config.fromfile(path)
    if isinstance(teacher := config.model.get("teacher_config"), str):
        config.model.teacher_config = Config.fromfile(path.parents[2] / teacher)
        shrink(config.model.teacher_config.model)
    model = built(config)
    # Untrained, QueryInst moves boxes off the image, where pasting masks fails.
    if config.model.type == "QueryInst":
        for head in model.roi_head.bbox_head:
            torch.nn.init.normal_(head.fc_reg.weight, std=1e-3)

    # Trackers that only wrap a detector are trained as that detector.
    if config.model.type in ("ByteTrack", "OCSORT", "DeepSORT", "StrongSORT"):
        model.detector.data_preprocessor = MODELS.build(
            {"type": "DetDataPreprocessor", "mean": [128] * 3, "std": [58] * 3}
        )
        images = Config(config.to_dict() | {"model": config.model.detector})
        train(model.detector, batch(images, side, training=True))
    else:
        train(model, batch(config, side, training=True))
    predict(model, batch(config, side, training=False))
