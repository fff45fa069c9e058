"""Whole transformers models at their published sizes, after `compat.patch` and as they come.

One 512×768 image, random weights. A training step is the model's own loss, backward and AdamW.
"""

from __future__ import annotations

import copy
import functools
import importlib.util
from collections.abc import Callable
from typing import Any

import torch

from rtkernels.compat import patch
from rtkernels.tune.timing import Contest, Run

HEIGHT, WIDTH = 512, 768
_OBJECTS = 5
# Top-k proposals, thresholded masks and box matching each turn a rounding error into another choice.
_TOLERANCE = 1e-2


def disturb_attention(model: torch.nn.Module) -> None:
    """Make sampling depend on the query, as after training: these layers' weights start at zero."""
    for name, layer in model.named_modules():
        if name.endswith(("sampling_offsets", "attention_weights")) and isinstance(layer, torch.nn.Linear):
            torch.nn.init.normal_(layer.weight, std=layer.in_features**-0.5)


def _deformable_detr(transformers: Any) -> Any:
    backbone = transformers.ResNetConfig(out_features=["stage2", "stage3", "stage4"])
    model = transformers.DeformableDetrForObjectDetection(
        transformers.DeformableDetrConfig(backbone_config=backbone, num_labels=91)
    )
    # The recipe trains the last three stages, but transformers freezes a ResNet that is not timm's.
    model.model.backbone.model.encoder.stages[1:].requires_grad_(True)
    return model


def _grounding_dino(transformers: Any) -> Any:
    return transformers.GroundingDinoForObjectDetection(transformers.GroundingDinoConfig())


def _mask2former(transformers: Any) -> Any:
    stages = ["stage1", "stage2", "stage3", "stage4"]
    config = transformers.Mask2FormerConfig(
        backbone_config=transformers.SwinConfig(out_features=stages), num_labels=80
    )
    return transformers.Mask2FormerForUniversalSegmentation(config)


def _rt_detr(transformers: Any) -> Any:
    return transformers.RTDetrForObjectDetection(transformers.RTDetrConfig(num_labels=80))


_MODELS = {
    "deformable-detr": _deformable_detr,
    "grounding-dino": _grounding_dino,
    "mask2former": _mask2former,
    "rt-detr": _rt_detr,
}


def _batch(model: Any, training: bool) -> dict[str, Any]:
    """An image, a caption if the model reads one, and for training a few objects."""
    tensors = {"pixel_values": torch.randn(1, 3, HEIGHT, WIDTH)}
    if hasattr(model.config, "text_config"):
        tensors["input_ids"] = torch.tensor([[101, 4937, 1012, 3899, 1012, 102]])  # "cat. dog."
    batch: dict[str, Any] = {name: tensor.to(model.device) for name, tensor in tensors.items()}
    if not training:
        return batch
    classes = torch.arange(_OBJECTS, device=model.device) % 2
    if model.config.model_type == "mask2former":
        masks = (torch.rand(_OBJECTS, HEIGHT, WIDTH, device=model.device) < 0.2).float()
        return batch | {"class_labels": [classes], "mask_labels": [masks]}
    boxes = 0.2 + 0.3 * torch.rand(_OBJECTS, 4, device=model.device)
    return batch | {"labels": [{"class_labels": classes, "boxes": boxes}]}


def _inference(model: Any, batch: dict[str, Any]) -> Run:
    model.eval()

    @torch.inference_mode()
    def run() -> torch.Tensor:
        outputs = model(**batch)
        scores = outputs["logits" if "logits" in outputs else "class_queries_logits"].sigmoid()
        # Two-stage models order their queries by near-equal scores, which rounding may swap.
        return scores.flatten().sort().values

    return run


def _training_step(model: Any, batch: dict[str, Any]) -> Run:
    # A rate of zero does all the work and keeps the weights, so every step has the same answer.
    optimizer = torch.optim.AdamW(model.train().parameters(), lr=0)

    def run() -> list[torch.Tensor]:
        torch.manual_seed(0)  # for dropout
        loss = model(**batch).loss
        loss.backward()
        gradients = [parameter.grad for parameter in model.parameters() if parameter.grad is not None]
        norm = torch.nn.utils.get_total_norm(gradients)
        optimizer.step()
        optimizer.zero_grad()
        return [loss.detach(), norm]

    return run


def compare(model: Any, training: bool) -> Contest:
    disturb_attention(model)
    batch = _batch(model, training)
    patched = copy.deepcopy(model)
    patch(patched)
    task = _training_step if training else _inference
    return Contest({"rtkernels": task(patched, batch), "transformers": task(model, batch)}, _TOLERANCE)


def _contest(name: str, training: bool, device: str) -> Contest:
    import transformers

    torch.manual_seed(0)
    return compare(_MODELS[name](transformers).to(device), training)


def contests(device: str) -> dict[str, Callable[[], Contest]]:
    if not importlib.util.find_spec("transformers"):
        return {}
    # transformers' losses match boxes with SciPy.
    tasks = {"inference": False} | ({"training": True} if importlib.util.find_spec("scipy") else {})
    return {
        f"{name} {task}": functools.partial(_contest, name, training, device)
        for name in _MODELS
        for task, training in tasks.items()
    }
