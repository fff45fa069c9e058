"""The scripts in examples/, on small seeded models, against mmrotate's own prediction on other images."""

import functools
import runpy
import sys
from pathlib import Path

import mmrotate
import numpy as np
import onnx
import pytest
import torch
from commands import ROOT
from mmdet.apis import init_detector
from mmdet.structures import DetDataSample
from mmengine import Config
from runtimes import RUNTIMES
from tiny_detectors import HEIGHT, SMALL_RESNET, WIDTH

DETECTORS = {
    "rtmdet_r": (
        "rotated_rtmdet/rotated_rtmdet_tiny-3x-dota.py",
        {
            "data_preprocessor.bgr_to_rgb": True,  # unlike the config: the script must follow it
            "backbone.deepen_factor": 0.1,
            "backbone.widen_factor": 0.125,
            "neck.in_channels": [32, 64, 128],
            "neck.out_channels": 16,
            "bbox_head.in_channels": 16,
            "bbox_head.feat_channels": 16,
            "test_cfg.nms_pre": 300,
            "test_cfg.score_thr": 0.6,
        },
    ),
    "oriented_rcnn": (
        "oriented_rcnn/oriented-rcnn-le90_r50_fpn_1x_dota.py",
        SMALL_RESNET
        | {
            "neck.in_channels": [8, 16, 32, 64],
            "neck.out_channels": 16,
            "rpn_head.in_channels": 16,
            "rpn_head.feat_channels": 16,
            "rpn_head.anchor_generator.scales": [4],
            "roi_head.bbox_roi_extractor.out_channels": 16,
            "roi_head.bbox_head.in_channels": 16,
            "roi_head.bbox_head.fc_out_channels": 16,
            "test_cfg.rpn.nms_pre": 100,
            "test_cfg.rpn.max_per_img": 150,
            "test_cfg.rcnn.score_thr": 0.09,
        },
    ),
}


def picture(seed):
    return torch.randint(256, (HEIGHT, WIDTH, 3), generator=torch.Generator().manual_seed(seed)).byte()


def lively_model(config):
    """Random weights, scaled so that the results vary with the image and no two scores tie."""
    torch.manual_seed(0)
    model = init_detector(config, palette="random", device="cpu")
    scaled, hooks = set(), []

    def rescale(name, layer, inputs, output):
        if layer.weight in scaled:
            return None
        scaled.add(layer.weight)
        # Large inside, where SiLU then scales like ReLU and does not blow a difference up.
        spread = 0.3 if "_reg" in name else 0.7 if "_cls" in name or "_ang" in name else 5
        layer.weight *= spread / output.std()
        if "rtm_reg" in name:
            layer.bias += 1.5  # so that sizes are positive
        return layer.forward(*inputs)

    for name, layer in model.named_modules():
        if isinstance(layer, torch.nn.Conv2d | torch.nn.Linear):
            torch.nn.init.normal_(layer.weight, std=0.1)
            if layer.bias is not None:
                torch.nn.init.zeros_(layer.bias)
            hooks.append(layer.register_forward_hook(functools.partial(rescale, name)))
    predict(model, picture(0))
    for hook in hooks:
        hook.remove()
    return model


def predict(model, image):
    sample = DetDataSample(
        metainfo={"img_shape": (HEIGHT, WIDTH), "ori_shape": (HEIGHT, WIDTH), "scale_factor": (1.0, 1.0)}
    )
    with torch.no_grad():
        (result,) = model.test_step({"inputs": [image.permute(2, 0, 1)], "data_samples": [sample]})
    return [getattr(result.pred_instances, name).numpy() for name in ("bboxes", "scores", "labels")]


@pytest.fixture(scope="module", params=DETECTORS)
def exported(request, tmp_path_factory):
    folder, (path, changes) = tmp_path_factory.mktemp(request.param), DETECTORS[request.param]
    config = Config.fromfile(Path(mmrotate.__file__).parent / ".mim" / "configs" / path)
    config.merge_from_dict({f"model.{key}": value for key, value in changes.items()})
    files = [str(folder / name) for name in ("config.py", "weights.pth", "detector.onnx")]
    config.dump(files[0])
    model = lively_model(config)
    torch.save({"state_dict": model.state_dict(), "meta": {"dataset_meta": {}}}, files[1])
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "argv", ["example", *files, "--size", str(HEIGHT), str(WIDTH)])
        runpy.run_path(str(ROOT / "examples" / f"export_{request.param}.py"), run_name="__main__")
    assert len(list(folder.iterdir())) == 3
    assert [entry.domain for entry in onnx.load(files[2]).opset_import] == [""]
    return model, files[2]


@pytest.mark.parametrize("runtime", RUNTIMES)
def test_the_file_finds_what_mmrotate_finds(exported, runtime):
    model, path = exported
    run, counts = RUNTIMES[runtime](path), set()
    for image in map(picture, (1, 2, 3)):
        (boxes, scores, labels), expected = run({"image": image.numpy()}), predict(model, image)
        np.testing.assert_array_equal(labels, expected[2])
        np.testing.assert_allclose(scores, expected[1], atol=1e-4)
        np.testing.assert_allclose(boxes, expected[0], atol=5e-3)
        counts.add(len(labels))
    assert len(counts) > 1 and min(counts) > 5
