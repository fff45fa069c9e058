"""Check and time the compositions that `install()` supplies, beside a compiled mmcv's CPU kernels.

Run it with a Python that has a compiled mmcv. Arguments choose cases by a part of their name.
"""

import statistics
import sys
import time
from collections.abc import Callable, Iterator
from types import ModuleType

import mmcv.ops
import torch
from mmcv import _ext as compiled

from rtkernels.compat._mmcv import fill_extension

TURNS = 5
Case = tuple[str, Callable[[], object]]


def use(extension: ModuleType) -> None:
    for name, module in list(sys.modules.items()):
        if name.startswith("mmcv.ops.") and hasattr(module, "ext_module"):
            module.ext_module = extension


def with_and_without_backward(
    name: str, layer: Callable[..., torch.Tensor], x: torch.Tensor, *others: object
) -> Iterator[Case]:
    yield name, lambda: layer(x, *others)
    leaf, incoming = x.clone().requires_grad_(), torch.randn_like(layer(x, *others))
    yield f"{name}, with backward", lambda: torch.autograd.grad(layer(leaf, *others), leaf, incoming)


def detections(count: int, objects: int, spread: float = 0.12) -> tuple[torch.Tensor, torch.Tensor]:
    """Boxes that crowd around some objects in a 1333 x 800 image, and the object of each."""
    owner = torch.randint(objects, (count,))
    centres, sizes = torch.rand(objects, 2) * torch.tensor([1333, 800]), 24 * 8 ** torch.rand(objects, 2)
    centres = centres[owner] + spread * sizes[owner] * torch.randn(count, 2)
    sizes = sizes[owner] * (spread * torch.randn(count, 2)).exp()
    return torch.cat([centres - sizes / 2, centres + sizes / 2], dim=1), owner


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

    for count, objects in ((500, 15), (2000, 60), (8000, 400)):
        found, owner = detections(count, objects)
        arguments = (
            found,
            torch.randperm(count) / count,
            owner % 10,
            {"type": "soft_nms", "iou_threshold": 0.5},
        )
        yield f"soft_nms, {count}", lambda arguments=arguments: ops.batched_nms(*arguments)

    dets = torch.cat([detections(2000, 200, 0.3)[0], torch.randperm(2000)[:, None] / 2000], dim=1)
    yield "nms_match", lambda: ops.nms_match(dets, 0.5)
    anchors, truths = detections(200_000, 5000)[0], detections(20, 20)[0]
    yield "bbox_overlaps", lambda: ops.bbox_overlaps(truths, anchors)


def share_that_differs(ours: object, theirs: object) -> float:
    first, second = (torch.cat([part.flatten().double() for part in each]) for each in (ours, theirs))
    return 1 - torch.isclose(first, second, rtol=1e-3, atol=1e-3).double().mean().item()


def main() -> None:
    torch.manual_seed(0)
    ours = ModuleType("mmcv._ext")
    fill_extension(ours)
    for name, call in cases():
        if sys.argv[1:] and not any(part in name for part in sys.argv[1:]):
            continue
        results, times = {}, {ours: [], compiled: []}
        for _ in range(1 + TURNS):
            for extension in times:
                use(extension)
                start = time.perf_counter()
                results[extension] = call()
                times[extension].append(1000 * (time.perf_counter() - start))
        mine, theirs = (statistics.median(each[1:]) for each in times.values())
        differing = share_that_differs(*results.values())
        print(
            f"{name:40} {mine:8.2f} ms, mmcv {theirs:8.2f} ms: {theirs / mine:5.2f}x; {differing:.1e} differ",
            flush=True,
        )


if __name__ == "__main__":
    main()
