"""One training step and one prediction of an mmdetection3d config, on a made-up scene with two boxes.

Widths, heads, losses and voxel sizes stay as configured. The scene is a few metres wide, the numbers of
sampled points are cut, and no weights are loaded.
"""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
import zoo_models
from mmdet3d.structures import Det3DDataSample, PointData, get_box_type
from mmengine import Config
from mmengine.structures import InstanceData

POINTS, FEWER_BY = 768, 8
POINT_COUNTS = re.compile(r"num_(points?|proposal|keypoints|sampled_\w+)|fps_sample_range_lists")
RANGES = ("point_cloud_range", "pc_range", "ranges")
# Ahead of the sensor along x, with z at the bottom.
BOXES = torch.tensor([[3.0, -1.2, -1.7, 3.9, 1.6, 1.56, 0.1], [4.0, 1.5, -1.0, 0.8, 0.6, 1.73, 1.4]])
LIDAR_TO_CAMERA = np.float32([[0, -1, 0, 0], [0, 0, -1, 0], [1, 0, 0, 0], [0, 0, 0, 1]])


def tables(settings: Any) -> Iterator[dict[str, Any]]:
    if isinstance(settings, dict):
        yield settings
        settings = list(settings.values())
    if isinstance(settings, list | tuple):
        for each in settings:
            yield from tables(each)


def first(settings: Any, key: str, default: Any = None) -> Any:
    return next((table[key] for table in tables(settings) if key in table), default)


def fewer(count: Any) -> Any:
    if isinstance(count, list | tuple):
        return type(count)(map(fewer, count))
    return count // FEWER_BY if count and count >= FEWER_BY else count


def narrowed(limits: list[Any], width: float) -> list[Any]:
    """The lowest corner and perhaps the highest, or a list of such ranges. Heights stay."""
    if isinstance(limits[0], list):
        return [narrowed(each, width) for each in limits]
    return [0, -width / 2, limits[2], width, width / 2, limits[5]] if limits[2:] else [0, -width / 2]


def shrink_scene(model: dict[str, Any]) -> None:
    if model["type"] == "Cylinder3D":
        model["data_preprocessor"]["voxel_layer"]["grid_shape"] = model["backbone"]["grid_size"] = [32] * 3
        return
    cells = 128 if first(model, "sparse_shape") else 48 if first(model, "output_shape") else 16
    width = cells * np.ravel(first(model, "voxel_size", 0.4))[0].item()
    for table in tables(model):
        for key, value in table.items():
            if POINT_COUNTS.fullmatch(key):
                table[key] = fewer(value)
            elif key in RANGES:
                table[key] = narrowed(value, width)
            elif key in ("output_shape", "grid_size", "n_voxels") and not isinstance(value, int):
                table[key] = [cells, cells, *value[2:]]
            elif key == "sparse_shape":
                table[key] = [value[0], cells, cells]


def channels(model: dict[str, Any], training: bool) -> int:
    if encoder := model.get("voxel_encoder") or model.get("pts_voxel_encoder"):
        return (
            4 if model["type"] == "Cylinder3D" else encoder.get("in_channels", encoder.get("num_features", 4))
        )
    made_by_model = 3 * (not training and first(model, "use_normalized_coord", False))
    return first(model.get("pts_backbone") or model["backbone"], "in_channels") - made_by_model


def cloud(count: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Points of `count` channels, and for each its box. The last third lie anywhere, and get a 2."""
    owners = torch.arange(POINTS) * 3 // POINTS
    around = torch.cat([BOXES, torch.tensor([[3.2, 0, -2, 6, 6, 2.5, 0]])])[owners]
    points = torch.rand(POINTS, count)
    points[:, :3] = around[:, :3] + (points[:, :3] - torch.tensor([0.5, 0.5, 0])) * around[:, 3:6]
    return points, owners


def labelled_scene(config: Config, side: int, owners: torch.Tensor) -> Det3DDataSample:
    kind, mode = get_box_type(first(config.train_dataloader, "box_type_3d", "LiDAR"))
    camera = np.float32([[side / 2, 0, side / 2, 0], [0, side / 2, side / 2, 0], [0, 0, 1, 0], [0, 0, 0, 1]])
    projection = camera @ LIDAR_TO_CAMERA
    sample = Det3DDataSample(metainfo=dict.fromkeys(("img_shape", "ori_shape", "pad_shape"), (side, side)))
    sample.set_metainfo({"box_type_3d": kind, "box_mode_3d": mode, "scale_factor": np.ones(2, "f")})
    sample.set_metainfo({"cam2img": camera, "lidar2img": projection, "depth2img": projection[:3, :3]})
    sample.set_metainfo({"trans_mat": np.diag(np.float32([0.25, 0.25, 1])), "affine_aug": False})
    if config.model.type == "MultiViewDfM":
        sample.set_metainfo({"num_views": 1, "num_ref_frames": 0, "scale_factor": [np.ones(2, "f")]})
        sample.set_metainfo({"lidar2cam": [LIDAR_TO_CAMERA], "ori_cam2img": [camera]})

    boxes = torch.cat([BOXES, torch.zeros(2, 2 * (config.dataset_type == "NuScenesDataset"))], 1)
    if mode.name == "CAM":
        boxes[:, :6] = boxes[:, [1, 2, 0, 3, 5, 4]] * torch.tensor([-1, -1, 3, 1, 1, 1])
    with_yaw = config.dataset_type != "ScanNetDataset"
    boxes = kind(boxes, boxes.shape[1]) if with_yaw else kind(boxes[:, :6], 6, with_yaw=False)
    labels, centres = torch.arange(2) % first(config.model, "num_classes", 1), boxes.gravity_center
    if config.model.type.startswith(("PartA2", "PointRCNN", "PointVoxel", "SASSD")):
        labels = torch.tensor([2, 0]).clamp(max=first(config.model, "num_classes") - 1)  # a car, a pedestrian
    depths = centres[:, 2]
    pixels = (centres[:, :2] / depths[:, None] + 1) * side / 2
    sample.gt_instances_3d = InstanceData(bboxes_3d=boxes, labels_3d=labels)
    if mode.name == "CAM":
        sample.gt_instances_3d.set_data({"centers_2d": pixels, "depths": depths, "attr_labels": labels})
    sample.gt_instances = InstanceData(bboxes=torch.cat([pixels - 14, pixels + 14], 1), labels=labels)
    classes = torch.where(owners < 2, owners, first(config.model, "num_classes", 2))
    sample.gt_pts_seg = PointData(pts_semantic_mask=classes, pts_instance_mask=owners)
    sample.eval_ann_info = None
    return sample


def batch(config: Config, side: int, training: bool) -> dict[str, Any]:
    model, inputs, samples = config.model, {"points": [], "img": []}, []
    only_sees = model.type.endswith("Mono3D") or model.type in ("PGD", "ImVoxelNet", "MultiViewDfM")
    for _ in range(2 if training else 1):
        points, owners = cloud(3 if only_sees else channels(model, training))
        samples.append(labelled_scene(config, side, owners))
        if "decode_head" in model:
            samples[-1].gt_pts_seg.pts_semantic_mask = owners
        if model.type == "EncoderDecoder3D":
            points[:, :3] = torch.rand(POINTS, 3) * 0.9  # It predicts one block of a room at a time.
        views = [1] * (model.type == "MultiViewDfM")
        inputs["points"].append(points)
        inputs["img"].append(torch.randint(256, (*views, 3, side, side), dtype=torch.uint8))
    unused = "points" if only_sees else None if model.get("img_backbone") else "img"
    return {"inputs": {key: each for key, each in inputs.items() if key != unused}, "data_samples": samples}


def train_and_predict(path: Path, side: int) -> None:
    config = Config.fromfile(path)
    if path.parent.name == "nuimages":  # These are mmdet's models, still configured as for mmdet 2.
        del config.model["pretrained"]
        config.default_scope = "mmdet"
        config.model.data_preprocessor = {"type": "DetDataPreprocessor", "mean": [128] * 3, "std": [58] * 3}
        return zoo_models.train_and_predict(path, side, config)
    shrink_scene(config.model)
    model = zoo_models.built(config)
    zoo_models.train(model, batch(config, side, training=True))
    zoo_models.predict(model, batch(config, side, training=False))
