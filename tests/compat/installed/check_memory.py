"""Stand-ins that work in steps: the steps are small, and add up to the right result."""

import pytest
import torch
import torchvision
from mmcv import ops
from polygons import crowded_boxes
from torch.utils._python_dispatch import TorchDispatchMode


class Storages(TorchDispatchMode):
    """Notes the size of every storage that an operator returns, by its address."""

    def __init__(self):
        super().__init__()
        self.sizes = set()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        results = function(*args, **(kwargs or {}))
        for result in results if isinstance(results, (tuple, list)) else [results]:
            if torch.is_tensor(result):
                self.sizes.add((result.untyped_storage().data_ptr(), result.untyped_storage().nbytes()))
        return results

    def over(self, megabytes):
        return [size for _, size in self.sizes if size > megabytes * 2**20]


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def test_chamfer_distance_never_holds_all_pairs():
    # Whole numbers, so that many distances are equal and the lowest index must win across steps.
    first, second = (torch.randint(60, (2, count, 2)).float() for count in (1500, 1300))
    with Storages() as storages:
        *distances, to_second, to_first = ops.chamfer_distance(first, second)
    assert not storages.over(4)
    squares = (first[:, :, None] - second[:, None]).square().sum(-1)
    for found, indices, axis in zip(distances, (to_second, to_first), (2, 1), strict=True):
        assert torch.equal(found, squares.amin(axis)) and torch.equal(indices, squares.argmin(axis))


def test_a_point_that_is_nan_is_nobodys_nearest():
    first, second = torch.tensor([[[torch.nan, 0], [1, 0]]]), torch.tensor([[[3.0, 0]]])
    assert ops.chamfer_distance(first, second)[1].tolist() == [[4]]


def test_overlaps_hold_only_their_result():
    boxes = crowded_boxes(1500)[0].float()
    sizes = boxes[:, 2:] - boxes[:, :2]
    zero = torch.zeros(1500, 1)
    prisms = torch.cat([boxes[:, :2] + sizes / 2, zero, sizes, zero + 1, zero], 1)
    with Storages() as storages:
        ious, areas = ops.bbox_overlaps(boxes, boxes), ops.boxes_overlap_bev(prisms, prisms)
    assert len(storages.over(4)) == 2
    torch.testing.assert_close(ious, torchvision.ops.box_iou(boxes, boxes))
    torch.testing.assert_close(areas / (sizes.prod(1)[:, None] + sizes.prod(1) - areas), ious)


def test_focal_loss_holds_only_its_result():
    logits, labels = torch.randn(20000, 80), torch.randint(81, (20000,))
    with Storages() as storages:
        losses = ops.sigmoid_focal_loss(logits, labels, 2.0, 0.25, None, "none")
    assert len(storages.over(4)) <= 2  # the logits, through their views, and the losses
    expected = torchvision.ops.sigmoid_focal_loss(logits, torch.eye(81)[labels, :80])
    torch.testing.assert_close(losses, expected)


def test_roi_aligns_maximum_never_holds_all_of_a_boxs_samples():
    features, layer = torch.rand(1, 16, 4, 4), ops.RoIAlign(7, 1.0, 64, "max")
    with Storages() as storages:
        pooled = layer(features, torch.tensor([[0.0, 0, 0, 4, 4]]))
    assert not storages.over(4)
    torch.testing.assert_close(pooled.amax((2, 3)), features.amax((2, 3)), atol=0.01, rtol=0)
