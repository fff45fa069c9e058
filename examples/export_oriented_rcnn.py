"""mmrotate's Oriented R-CNN, both stages from an image to its final boxes, as one standard ONNX file.

    rtkernels run examples/export_oriented_rcnn.py CONFIG.py CHECKPOINT.pth OUT.onnx [--size HEIGHT WIDTH]

The file takes `image`, uint8 [height, width, 3] as OpenCV reads it. It gives `boxes` [n, 5] (cx, cy, w, h,
clockwise radians), `scores` [n] and `labels` [n], best first.
"""

import argparse
import math

import torch
from mmdet.apis import init_detector
from mmrotate.structures.bbox import RotatedBoxes, rbox2hbox
from torch import Tensor, nn
from torchvision.ops import nms

import rtkernels


def decode_proposals(anchors: Tensor, deltas: Tensor, coder: nn.Module) -> Tensor:
    """mmrotate's `MidpointOffsetCoder.decode`, whose own last step is OpenCV's and cannot be exported."""
    shift, growth, slide = (deltas * deltas.new_tensor(coder.stds) + deltas.new_tensor(coder.means)).split(
        2, 1
    )
    extent, limit = anchors[:, 2:] - anchors[:, :2], math.log(1000 / 16)
    centre = (anchors[:, :2] + anchors[:, 2:]) / 2 + extent * shift
    size, slide = extent * growth.clamp(-limit, limit).exp(), slide.clamp(-0.5, 0.5)
    # Two corners, on the top and right sides of the upright box. The nearer moves out to make a rectangle.
    top = size * torch.stack([slide[:, 0], torch.full_like(slide[:, 0], -0.5)], 1)
    right = size * torch.stack([torch.full_like(slide[:, 1], 0.5), slide[:, 1]], 1)
    reaches = top.norm(dim=1, keepdim=True), right.norm(dim=1, keepdim=True)
    top, right = top * torch.maximum(*reaches) / reaches[0], right * torch.maximum(*reaches) / reaches[1]
    along, across = right - top, right + top
    shape = torch.stack([along.norm(dim=1), across.norm(dim=1), torch.atan2(along[:, 1], along[:, 0])], 1)
    return RotatedBoxes(torch.cat([centre, shape], 1)).regularize_boxes(coder.angle_version)


class Detector(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def propose(self, features: tuple[Tensor, ...]) -> Tensor:
        head, settings = self.model.rpn_head, self.model.test_cfg.rpn
        anchors = head.prior_generator.grid_priors([x.shape[2:] for x in features], device=features[0].device)
        levels = []
        for priors, logits, deltas in zip(anchors, *head(features), strict=True):
            logits, deltas = logits[0].permute(1, 2, 0).flatten(), deltas[0].permute(1, 2, 0).reshape(-1, 6)
            logits, best = logits.topk(min(settings.nms_pre, logits.numel()))
            boxes = decode_proposals(priors.tensor[best], deltas[best], head.bbox_coder)
            keep = nms(rbox2hbox(boxes), logits.sigmoid(), settings.nms.iou_threshold)
            levels.append((boxes[keep], logits[keep]))
        boxes, logits = map(torch.cat, zip(*levels, strict=True))
        return boxes[logits.argsort(descending=True)[: settings.max_per_img]]

    def forward(self, image: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        stage, settings = self.model.roi_head, self.model.test_cfg.rcnn
        pixels = self.model.data_preprocessor({"inputs": image.permute(2, 0, 1)[None]})["inputs"]
        features = self.model.extract_feat(pixels)
        proposals = self.propose(features)

        strides, layer = stage.bbox_roi_extractor.featmap_strides, stage.bbox_roi_extractor.roi_layers[0]
        pooled = rtkernels.multi_level_roi_align_rotated(
            features[: len(strides)],
            nn.functional.pad(proposals, (1, 0)),
            layer.output_size,
            [1 / stride for stride in strides],
            layer.sampling_ratio,
            layer.aligned,
            layer.clockwise,
        )
        logits, deltas = stage.bbox_head(pooled)
        boxes = stage.bbox_head.bbox_coder.decode(proposals, deltas, max_shape=image.shape[:2]).tensor

        scores = logits.softmax(1)[:, :-1]
        rows, labels = (scores > settings.score_thr).nonzero().unbind(1)
        boxes, scores = boxes[rows], scores[rows, labels]
        _, keep = rtkernels.nms_rotated(boxes, scores, settings.nms.iou_threshold, labels)
        keep = keep[: settings.max_per_img]
        return boxes[keep], scores[keep], labels[keep]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    for name in ("config", "checkpoint", "output"):
        parser.add_argument(name)
    parser.add_argument("--size", type=int, nargs=2, default=[1024, 1024], help="multiples of 32")
    given = parser.parse_args()
    model = init_detector(given.config, given.checkpoint, palette="random", device="cpu")
    example = torch.zeros(*given.size, 3, dtype=torch.uint8)
    names = {"input_names": ["image"], "output_names": ["boxes", "scores", "labels"]}
    # The older exporter takes seconds for this model, and the default one a minute.
    torch.onnx.export(Detector(model).eval(), (example,), given.output, dynamo=False, **names)


if __name__ == "__main__":
    main()
