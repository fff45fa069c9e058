"""Check and time the compositions that `install()` supplies, beside a compiled mmcv's CPU kernels.

Run it with a Python that has a compiled mmcv. Arguments choose cases by a part of their name.
"""

import importlib.util
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from functools import partial
from types import ModuleType

import mmcv.ops
import torch
from mmcv import _ext as compiled

from rtkernels.compat._mmcv import adjust, fill_extension

TURNS = 5
LEAST_SECONDS = 0.05  # Quick cases take more turns.
CALLERS = [x for name, x in sys.modules.items() if name.startswith("mmcv.ops.") and hasattr(x, "ext_module")]
Case = tuple[str, Callable[[], object]]


def our_nms_module(extension: ModuleType) -> ModuleType:
    """A second `mmcv.ops.nms`, as `install()` leaves it: with some of its Python replaced too."""
    spec = importlib.util.find_spec("mmcv.ops.nms")
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    module.ext_module = extension
    adjust(module)
    return module


def use(extension: ModuleType, nms: ModuleType) -> None:
    for name in ("soft_nms", "batched_nms", "nms_match"):
        setattr(mmcv.ops, name, getattr(nms, name))
    for module in CALLERS:
        module.ext_module = extension


def is_chosen(name: str) -> bool:
    return not sys.argv[1:] or any(part in name for part in sys.argv[1:])


def with_and_without_backward(
    name: str, layer: Callable[..., torch.Tensor], x: torch.Tensor, *others: object
) -> Iterator[Case]:
    yield name, lambda: layer(x, *others)
    if is_chosen(name := f"{name}, with backward"):
        leaf, incoming = x.clone().requires_grad_(), torch.randn_like(layer(x, *others))
        yield name, lambda: torch.autograd.grad(layer(leaf, *others), leaf, incoming)


def detections(count: int, objects: int, spread: float = 0.12) -> tuple[torch.Tensor, torch.Tensor]:
    """Boxes that crowd around some objects in a 1333 x 800 image, and the object of each."""
    owner = torch.randint(objects, (count,))
    centres, sizes = torch.rand(objects, 2) * torch.tensor([1333, 800]), 24 * 8 ** torch.rand(objects, 2)
    centres = centres[owner] + spread * sizes[owner] * torch.randn(count, 2)
    sizes = sizes[owner] * (spread * torch.randn(count, 2)).exp()
    return torch.cat([centres - sizes / 2, centres + sizes / 2], dim=1), owner


def call_op(name: str, *arguments: object) -> object:
    return getattr(mmcv.ops, name)(*arguments)


def nms_cases(count: int, scene: str, objects: int) -> Iterator[Case]:
    (boxes, owner), scores = detections(count, objects), torch.randperm(count) / count
    for method in ("naive", "linear", "gaussian"):
        name = f"soft_nms, {count} {scene}, {method}"
        yield name, partial(call_op, "soft_nms", boxes, scores, 0.5, 0.5, 1e-3, method)
        config = {"type": "soft_nms", "iou_threshold": 0.5, "method": method}
        yield f"{name}, batched", partial(call_op, "batched_nms", boxes, scores, owner % 10, config)
    dets = torch.cat([boxes, scores[:, None]], dim=1)
    yield f"nms_match, {count} {scene}", partial(call_op, "nms_match", dets, 0.5)


def cases() -> Iterator[Case]:
    ops = mmcv.ops
    boxes = torch.rand(1, 128, 128, 5) * torch.tensor([1024, 1024, 100, 100, 3])
    features = torch.randn(1, 256, 128, 128)
    yield from with_and_without_backward("rotated_feature_align", ops.rotated_feature_align, features, boxes)

    indices = torch.stack([torch.randperm(9) + 1 for _ in range(8)], dim=1).view(1, 3, 3, 8).int()
    weight = torch.randn(32, 256, 1, 3, 3)
    yield from with_and_without_backward("active_rotated_filter", ops.active_rotated_filter, weight, indices)

    rois = torch.nn.functional.pad(detections(512, 100)[0], (1, 0))
    layer = ops.RoIAlign(7, 1 / 8, 0, "max")
    yield from with_and_without_backward("RoIAlign, maximum", layer, torch.randn(1, 256, 100, 168), rois)

    for count in (500, 2000, 8000):
        for scene, objects in (("scattered", 10 * count), ("in groups", count // 30), ("in a crowd", 1)):
            yield from nms_cases(count, scene, objects)

    anchors, truths = detections(200_000, 5000)[0], detections(20, 20)[0]
    yield "bbox_overlaps", lambda: ops.bbox_overlaps(truths, anchors)


def share_that_differs(ours: object, theirs: object) -> float:
    first, second = (torch.cat([part.flatten().double() for part in each]) for each in (ours, theirs))
    return 1 - torch.isclose(first, second, rtol=1e-3, atol=1e-3).double().mean().item()


def main() -> None:
    torch.manual_seed(0)
    ours = ModuleType("mmcv._ext")
    fill_extension(ours)
    nms_modules = {ours: our_nms_module(ours), compiled: sys.modules["mmcv.ops.nms"]}
    for name, call in cases():
        if not is_chosen(name):
            continue
        results, times = {}, {ours: [], compiled: []}
        while len(times[ours]) <= TURNS or sum(times[compiled][1:]) < 1000 * LEAST_SECONDS:
            for extension in times:
                use(extension, nms_modules[extension])
                start = time.perf_counter()
                results[extension] = call()
                times[extension].append(1000 * (time.perf_counter() - start))
        mine, theirs = (statistics.median(each[1:]) for each in times.values())
        differing = share_that_differs(*results.values())
        print(
            f"{name:44} {mine:8.3f} ms, mmcv {theirs:8.3f} ms: {theirs / mine:5.2f}x; {differing:.1e} differ",
            flush=True,
        )


if __name__ == "__main__":
    main()
