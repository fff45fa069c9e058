"""A small detector from each package, and a data set of a few pictures of noise."""

from pathlib import Path

import numpy as np
import rfdetr
import torch
import ultralytics
from model_checks import operator_calls
from PIL import Image

from rtkernels.cli.suites.models import disturb_attention

SIZE = 64
LAYERS = 2
IMAGE = np.random.default_rng(0).integers(0, 255, (SIZE, SIZE, 3), np.uint8)
PIXELS = torch.randn(2, 3, SIZE, SIZE, generator=torch.Generator().manual_seed(0))

_RTDETR = f"""
nc: 1
backbone:
  - [-1, 1, Conv, [8, 3, 4]]
  - [-1, 1, Conv, [16, 3, 2]]
  - [-1, 1, Conv, [16, 3, 2]]
  - [-1, 1, Conv, [16, 3, 2]]
head:
  - [[1, 2, 3], 1, RTDETRDecoder, [nc, 32, 6, 4, 2, {LAYERS}, 32]]
"""


def _rtdetr():
    Path("rtdetr-tiny.yaml").write_text(_RTDETR)
    return ultralytics.RTDETR("rtdetr-tiny.yaml")


def _rfdetr():
    sizes = {"resolution": SIZE, "positional_encoding_size": 4, "out_feature_indexes": [1], "hidden_dim": 32}
    sizes |= {"sa_nheads": 2, "ca_nheads": 2, "dim_feedforward": 32, "dec_layers": LAYERS, "group_detr": 1}
    sizes |= {"num_queries": 6, "num_select": 6, "num_classes": 1}
    return rfdetr.RFDETRNano(pretrain_weights=None, device="cpu", **sizes)


PACKAGES = {"ultralytics": _rtdetr, "rfdetr": _rfdetr}


def network_of(wrapper):
    return wrapper.model if isinstance(wrapper, ultralytics.RTDETR) else wrapper.model.model


def build(package):
    torch.manual_seed(0)
    wrapper = PACKAGES[package]()
    disturb_attention(network := network_of(wrapper).eval())
    with torch.no_grad():
        # Many heads start at zero too, and would hide the attention from the outputs.
        for parameter in network.parameters():
            if not parameter.any():
                parameter.normal_(std=0.05)
    return wrapper


def predict(wrapper):
    """Boxes and scores."""
    if isinstance(wrapper, ultralytics.RTDETR):
        return wrapper.predict(IMAGE, imgsz=SIZE, conf=0)[0].boxes.data[:, :5]
    found = wrapper.predict(IMAGE, threshold=0)
    return torch.tensor(np.c_[found.xyxy, found.confidence])


def on_rtkernels(wrapper):
    with operator_calls() as calls:
        predict(wrapper)
    ours, theirs = calls["rtkernels::ms_deform_attn"], calls["aten::grid_sampler"]
    assert bool(ours) != bool(theirs)
    return bool(ours)


def train(wrapper):
    """For one step. The data set is in YOLO's layout, which both packages read."""
    data = Path("data").resolve()
    for split in ("train", "valid", "test"):
        for kind in ("images", "labels"):
            (data / split / kind).mkdir(parents=True, exist_ok=True)
        for i in range(2):
            Image.fromarray(np.roll(IMAGE, i, 0)).save(data / split / "images" / f"{i}.png")
            (data / split / "labels" / f"{i}.txt").write_text("0 0.5 0.5 0.4 0.3\n")
    (data / "data.yaml").write_text("train: train/images\nval: valid/images\nnc: 1\nnames: [thing]\n")
    if isinstance(wrapper, ultralytics.RTDETR):
        options = {"imgsz": SIZE, "batch": 2, "workers": 0, "plots": False, "amp": False, "device": "cpu"}
        wrapper.train(data=data / "data.yaml", epochs=1, project=data.parent / "runs", **options)
    else:
        wrapper.train(epochs=1, use_ema=False, multi_scale=False, grad_accum_steps=1, **rfdetr_options())


def rfdetr_options():
    options = {"dataset_dir": "data", "output_dir": "runs", "batch_size": 2, "num_workers": 0}
    return options | {"tensorboard": False, "eval_backend": "faster_coco_eval", "amp_dtype": None}
