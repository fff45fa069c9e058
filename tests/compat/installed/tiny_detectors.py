"""OpenMMLab's own configurations, cut down to a few layers and boxes."""

import collections
import functools
import importlib
from pathlib import Path

import mmcv._ext
import torch
from mmdet.structures import DetDataSample
from mmengine import Config
from mmengine.model import revert_sync_batchnorm
from mmengine.registry import MODELS, init_default_scope
from mmengine.structures import InstanceData

HEIGHT, WIDTH = 96, 128
SMALL_RESNET = {"backbone.depth": 18, "backbone.base_channels": 8}


def build(package, path, changes):
    folder = Path(importlib.import_module(package).__file__).parent / ".mim" / "configs"
    config = Config.fromfile(folder / path)
    config.merge_from_dict({f"model.{key}": value for key, value in changes.items()})
    config.model.backbone.init_cfg = None
    init_default_scope(package)
    torch.manual_seed(0)
    model = revert_sync_batchnorm(MODELS.build(config.model))
    model.init_weights()
    return model, config.optim_wrapper


def batch(boxes):
    samples = []
    for _ in range(2):
        sample = DetDataSample(
            metainfo={"img_shape": (HEIGHT, WIDTH), "ori_shape": (HEIGHT, WIDTH), "scale_factor": (1.0, 1.0)}
        )
        sample.gt_instances = InstanceData(bboxes=boxes.clone(), labels=torch.arange(len(boxes)))
        samples.append(sample)
    images = torch.randint(256, (2, 3, HEIGHT, WIDTH), generator=torch.Generator().manual_seed(1))
    return {"inputs": list(images.byte()), "data_samples": samples}


def count_extension_calls(monkeypatch, names):
    counts = collections.Counter()

    def counted(name, function, *args, **kwargs):
        counts[name] += 1
        return function(*args, **kwargs)

    for name in names:
        monkeypatch.setattr(mmcv._ext, name, functools.partial(counted, name, getattr(mmcv._ext, name)))
    return counts
