"""mmrotate's RTMDet-R, from an image to its final boxes, as one standard ONNX file.

    rtkernels run examples/export_rtmdet_r.py CONFIG.py CHECKPOINT.pth OUT.onnx [--size HEIGHT WIDTH]

The file takes `image`, uint8 [height, width, 3] as OpenCV reads it. It gives `boxes` [n, 5] (cx, cy, w, h,
clockwise radians), `scores` [n] and `labels` [n], best first.
"""

import argparse

import torch
from mmdet.apis import init_detector
from torch import Tensor, nn

import rtkernels


class Detector(nn.Module):
    """mmrotate's own prediction decides things in Python, which an export cannot follow. This does not."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, image: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        head, settings = self.model.bbox_head, self.model.test_cfg
        pixels = self.model.data_preprocessor({"inputs": image.permute(2, 0, 1)[None]})["inputs"]
        outputs = head(self.model.extract_feat(pixels))
        centres = head.prior_generator.grid_priors([x.shape[2:] for x in outputs[0]], device=image.device)

        levels = []
        for points, *maps in zip(centres, *outputs, strict=True):
            logits, distances, angles = (x[0].flatten(1).T for x in maps)
            scores, best = logits.flatten().sigmoid().topk(min(settings.nms_pre, logits.numel()))
            angles = head.angle_coder.decode(angles, keepdim=True)
            boxes = head.bbox_coder.decode(points, torch.cat([distances, angles], 1))
            levels.append((boxes[best // head.num_classes], scores, best % head.num_classes))
        boxes, scores, labels = map(torch.cat, zip(*levels, strict=True))

        good = (scores > settings.score_thr) & (boxes[:, 2:4].amin(1) > settings.min_bbox_size)
        boxes, scores, labels = boxes[good], scores[good], labels[good]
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
