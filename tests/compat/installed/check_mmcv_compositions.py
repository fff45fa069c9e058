"""mmcv's further operators, against their definitions as plain loops, closed forms and mmcv's test values."""

import itertools
import math

import mmcv.ops
import pytest
import torch
import torchvision
from polygons import crowded_boxes, polygon_ious, random_boxes
from torch.nn import functional


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def leaf(*shape):
    return torch.randn(*shape, requires_grad=True)


def assert_same_with_gradients(actual, expected, *inputs):
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)
    incoming = torch.randn_like(actual)
    grads = (torch.autograd.grad(output, inputs, incoming) for output in (actual, expected))
    torch.testing.assert_close(*grads, rtol=1e-4, atol=1e-4)


def read(image, x, y):
    """RoIAlign's bilinear read of [C, H, W]."""
    height, width = image.shape[1:]
    if not (-1 <= x <= width and -1 <= y <= height):
        return image[:, 0, 0] * 0
    x, y = torch.as_tensor(x).clamp(0, width - 1), torch.as_tensor(y).clamp(0, height - 1)
    left, top = int(x.detach()), int(y.detach())
    right, bottom = min(left + 1, width - 1), min(top + 1, height - 1)
    upper, lower = (image[:, row, left].lerp(image[:, row, right], x - left) for row in (top, bottom))
    return upper.lerp(lower, y - top)


# Inside, across two borders, smaller than a pixel, and off the map.
ROIS = torch.tensor(
    [[1, 2.3, 3.1, 14.9, 11.2], [0, -5.2, 6.3, 9.1, 25], [1, 4.2, 4.4, 4.9, 5.1], [0, 40, 40, 50, 50]]
)
BINS = list(itertools.product(range(2), range(3)))


def per_bin(pool):
    """[K, C, 2, 3] from `pool(k, row, column)`."""
    return torch.stack(
        [torch.stack([pool(k, *place) for place in BINS], 1) for k in range(len(ROIS))]
    ).unflatten(2, (2, 3))


def bin_samples(features, k, row, column, ratio, aligned=True, shift=(0, 0)):
    image, left, top, right, bottom = ROIS[k].tolist()
    width, height = (max((b - a) / 2, 0 if aligned else 1) for a, b in ((left, right), (top, bottom)))
    left, top = left / 2 - aligned / 2 + shift[0] * width, top / 2 - aligned / 2 + shift[1] * height
    across, down = ratio or math.ceil(width / 3), ratio or math.ceil(height / 2)
    xs = [left + (column + (j + 0.5) / across) * width / 3 for j in range(across)]
    ys = [top + (row + (i + 0.5) / down) * height / 2 for i in range(down)]
    return torch.stack([read(features[int(image)], x, y) for y in ys for x in xs])


@pytest.mark.parametrize(("ratio", "aligned"), [(0, True), (2, False)])
@pytest.mark.parametrize("chunk", [1 << 20, 60])  # The smaller holds three samples, so it splits RoIs.
def test_roi_aligns_maximum(ratio, aligned, chunk, monkeypatch):
    for name in ("_CHUNK", "_BACKWARD_CHUNK"):
        monkeypatch.setattr(f"rtkernels.compat._mmcv_ops.roi_align.{name}", chunk)
    features = leaf(2, 3, 9, 11)
    expected = per_bin(lambda *place: bin_samples(features, *place, ratio, aligned).max(0).values)
    layer = mmcv.ops.RoIAlign((2, 3), 0.5, ratio, "max", aligned)
    assert_same_with_gradients(layer(features, ROIS), expected, features)


def test_roi_aligns_maximum_of_odd_boxes():
    layer, features = mmcv.ops.RoIAlign(2, pool_mode="max"), leaf(1, 1, 4, 4)
    pooled = layer(features, torch.tensor([[0.0, 1, 1, 1, 1]]))
    assert not pooled.any() and not torch.autograd.grad(pooled.sum(), features)[0].any()
    for size in (math.nan, 1e6):
        with pytest.raises(ValueError, match="rois must be finite, with at most"):
            layer(features, torch.tensor([[0, 0, 0, size, size]]))


@pytest.mark.parametrize("ratio", [0, 2])
def test_deformable_roi_pooling(ratio):
    features, offset = leaf(2, 3, 9, 11), leaf(len(ROIS), 2, 2, 3)
    layer = mmcv.ops.DeformRoIPool((2, 3), 0.5, ratio, gamma=0.2)
    expected = per_bin(
        lambda k, i, j: bin_samples(features, k, i, j, ratio, shift=0.2 * offset[k, :, i, j]).mean(0)
    )
    assert_same_with_gradients(layer(features, ROIS, offset), expected, features, offset)
    plain = torchvision.ops.roi_align(features, ROIS, (2, 3), 0.5, ratio, aligned=True)
    assert_same_with_gradients(layer(features, ROIS), plain, features)


def test_roi_pool_rounds_each_bin_and_not_the_box():
    features = leaf(2, 3, 9, 11)

    def pool(k, row, column):
        image, left, top, right, bottom = ROIS[k].tolist()

        def span(start, end, place, bins):
            size = (end + 1 - start) / 2 / bins
            return slice(
                max(math.floor(start / 2 + place * size), 0),
                max(math.ceil(start / 2 + (place + 1) * size), 0),
            )

        pixels = features[int(image), :, span(top, bottom, row, 2), span(left, right, column, 3)].flatten(1)
        return pixels.amax(1) if pixels.numel() else torch.zeros(3)

    assert_same_with_gradients(mmcv.ops.RoIPool((2, 3), 0.5)(features, ROIS), per_bin(pool), features)
    assert not mmcv.ops.RoIPool(2)(features, torch.tensor([[0.0, 5, 1, 2, 6]])).any()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("count", [0, len(ROIS)])
def test_pooling_layers_take_half_precision_and_no_boxes(count, dtype):
    exact = torch.randn(2, 8, 9, 11).to(dtype).float().requires_grad_()
    features = exact.detach().to(dtype).requires_grad_()
    for layer, rois in (
        (mmcv.ops.RoIAlign(2, 0.5, 1, "max"), ROIS),
        (mmcv.ops.RoIPool(2, 0.5), ROIS),
        (mmcv.ops.DeformRoIPool(2, 0.5), ROIS),
        (mmcv.ops.RiRoIAlignRotated(2, 0.5), functional.pad(ROIS, (0, 1), value=0.3)),
    ):
        actual, expected = layer(features, rois[:count]), layer(exact, rois[:count])
        assert actual.shape == (count, 8, 2, 2) and actual.dtype == dtype
        torch.testing.assert_close(actual.float(), expected, rtol=0.02, atol=0.02)
        grads = [
            torch.autograd.grad(y.sum(), x)[0].float() for x, y in ((features, actual), (exact, expected))
        ]
        torch.testing.assert_close(*grads, rtol=0.02, atol=0.02)


@pytest.mark.parametrize("points", [1, 5])
def test_rotated_feature_align(points):
    features = leaf(2, 3, 3, 4)
    boxes = torch.rand(2, 3, 4, 5) * torch.tensor([12, 14, 5, 5, 6]) - torch.tensor([3, 3, 0, 0, 3])
    refined = []
    for n, i, j in itertools.product(range(2), range(3), range(4)):
        y, x, w, h, angle = boxes[n, i, j].tolist()
        turn = complex(math.cos(angle), math.sin(angle))
        corners = [complex(u * w, v * h) / 2 * turn for u in (-1, 1) for v in (-1, 1)]
        places = [(complex(x, y) + step) / 2 for step in [0, *corners][:points]]
        refined.append(features[n, :, i, j] + sum(read(features[n], at.real, at.imag) for at in places))
    expected = torch.stack(refined).view(2, 3, 4, 3).permute(0, 3, 1, 2)
    assert_same_with_gradients(
        mmcv.ops.rotated_feature_align(features, boxes, 0.5, points), expected, features
    )


def test_riroi_align_gives_mmcvs_test_values():
    pixels = [
        [1, 2, 3, 4],
        [1, 2, 4, 3],
        [4, 3, 2, 1],
        [1, 2, 5, 6],
        [3, 4, 7, 8],
        [9, 10, 13, 14],
        [11, 12, 15, 16],
        [1, 1, 2, 2],
    ]
    features = torch.tensor(pixels).float().view(1, 8, 2, 2).requires_grad_()
    rois = torch.tensor([[0, 0.5, 0.5, 1, 1, math.pi / 3], [0, 1, 1, 3, 3, math.pi / 2]])
    output = mmcv.ops.RiRoIAlignRotated(2, 1.0, 2)(features, rois)
    first_bins = [
        *[1.8425, 2.4779, 2.7149, 2.9461, 4.1943, 7.5276, 12.1943, 9.5489],
        *[7.6562, 1.0, 1.6562, 1.8438, 0.8438, 2.6562, 3.6562, 6.6562],
    ]
    assert output[:, :, 0, 0].flatten().tolist() == pytest.approx(first_bins, abs=1e-3)
    output.sum().backward()
    assert features.grad.flatten().tolist() == pytest.approx([1.4727, 1.5586, 1.5586, 1.6602] * 8, abs=1e-3)


@pytest.mark.parametrize("clockwise", [False, True])
def test_riroi_align_turns_channels_by_the_angle_as_given(clockwise):
    features, rois = leaf(1, 8, 9, 9), torch.tensor([[0, 4, 4, 5, 3, -1.25 * math.pi / 2]])
    plain = mmcv.ops.RoIAlignRotated(2, 1.0, 0, False, clockwise)(features, rois).unflatten(1, (2, 4))
    expected = (0.25 * plain.roll(-2, 2) + 0.75 * plain.roll(-3, 2)).flatten(1, 2)
    assert_same_with_gradients(
        mmcv.ops.RiRoIAlignRotated(2, 1.0, 0, 4, clockwise)(features, rois), expected, features
    )


def test_active_rotated_filter_by_quarter_turns():
    weight = leaf(3, 2, 1, 3, 3)
    taps = torch.arange(1, 10, dtype=torch.int32).view(1, 3, 3)
    indices = torch.stack([taps.rot90(-turns, (1, 2)) for turns in range(4)], dim=-1)
    expected = torch.stack([weight.rot90(turns, (3, 4)) for turns in range(4)], dim=1).view(12, 2, 3, 3)
    assert_same_with_gradients(mmcv.ops.active_rotated_filter(weight, indices), expected, weight)


@pytest.mark.parametrize("layer", [mmcv.ops.CARAFE, mmcv.ops.CARAFENaive])
def test_carafe(layer):
    features, masks = leaf(2, 6, 3, 4), leaf(2, 2 * 9, 6, 8)
    windows = functional.unfold(features, 3, padding=1).view(2, 2, 3, 9, 3, 4)
    windows = windows.repeat_interleave(2, -1).repeat_interleave(2, -2)
    expected = (windows * masks.view(2, 2, 1, 9, 6, 8)).sum(3).flatten(1, 2)
    assert_same_with_gradients(layer(3, 2, 2)(features, masks), expected, features, masks)


def test_masked_convolution():
    layer, features, mask = mmcv.ops.MaskedConv2d(3, 2, 3, padding=1), leaf(1, 3, 5, 6), torch.randn(1, 5, 6)
    assert_same_with_gradients(layer(features, mask), layer(features) * (mask > 0), features, layer.weight)
    with pytest.raises(ValueError, match=r"mask has shape \(1, 1, 6\); expected \(1, 5, 6\)"):
        layer(features, mask[:, :1])


def test_upright_overlaps():
    boxes = crowded_boxes(24)[0]
    torch.testing.assert_close(
        mmcv.ops.bbox_overlaps(boxes, boxes[:5]), torchvision.ops.box_iou(boxes, boxes[:5])
    )
    first, second = torch.tensor([[0.0, 0, 1, 3]]), torch.tensor([[1.0, 0, 9, 9]])
    assert mmcv.ops.bbox_overlaps(first, second, "iof", True, 1).tolist() == [0.5]


def test_chamfer_distance_far_from_the_origin():
    first, second = ((1000 + torch.randn(2, count, 2)).requires_grad_() for count in (30, 40))
    squares = (first[:, :, None] - second[:, None]).square().sum(-1)
    *distances, to_second, to_first = mmcv.ops.chamfer_distance(first, second)
    assert_same_with_gradients(
        torch.cat(distances, 1), torch.cat([squares.amin(2), squares.amin(1)], 1), first, second
    )
    assert torch.equal(to_second, squares.argmin(2)) and torch.equal(to_first, squares.argmin(1))


@pytest.mark.parametrize(("reduction", "gamma"), [("none", 2.0), ("mean", 0.5), ("sum", 0.0)])
def test_softmax_focal_loss(reduction, gamma):
    logits, labels, weight = leaf(4, 4), torch.tensor([2, 0, -1, 3]), torch.tensor([0.5, 2, 3, 4])
    entropy = functional.cross_entropy(logits, labels.clamp(min=0), reduction="none")
    expected = 0.3 * (1 - (-entropy).exp()) ** gamma * entropy * torch.tensor([3, 0.5, 0, 4])
    expected = expected if reduction == "none" else getattr(expected, reduction)()
    actual = mmcv.ops.softmax_focal_loss(logits, labels, gamma, 0.3, weight, reduction)
    assert_same_with_gradients(actual, expected, logits)


def test_softmax_focal_loss_is_finite_for_certain_answers():
    logits = torch.tensor([[200.0, -200], [-200, 200]], requires_grad=True)
    mmcv.ops.softmax_focal_loss(logits, torch.tensor([0, 0]), 0.5, 0.25, None, "sum").backward()
    assert logits.grad.tolist() == [[0, 0], [-0.25, 0.25]]


@pytest.mark.parametrize("stats_mode", ["default", "N"])
def test_sync_batch_norm_on_one_rank(stats_mode, monkeypatch):
    monkeypatch.setattr(torch.distributed, "get_world_size", lambda group: 1)
    ours, plain = mmcv.ops.SyncBatchNorm(3, stats_mode=stats_mode), torch.nn.BatchNorm2d(3)
    torch.nn.init.normal_(ours.bias)
    plain.load_state_dict(ours.state_dict())
    plain.weight, plain.bias = ours.weight, ours.bias
    features = (2 + torch.randn(4, 3, 5, 6)).to(memory_format=torch.channels_last).requires_grad_()
    assert_same_with_gradients(ours(features), plain(features), features, ours.weight, ours.bias)
    torch.testing.assert_close(ours.state_dict(), plain.state_dict())


def test_boxes_in_three_dimensions():
    flat, scores = random_boxes(30, 0), torch.rand(30)
    boxes = torch.cat([flat[:, :2], torch.zeros(30, 1), flat[:, 2:4], torch.ones(30, 1), flat[:, 4:]], dim=1)
    ious, areas = polygon_ious(flat, flat), flat[:, 2:4].prod(1)
    torch.testing.assert_close(mmcv.ops.boxes_iou3d(boxes, boxes[:7]), ious[:, :7])
    shared = ious / (1 + ious) * (areas[:, None] + areas)
    torch.testing.assert_close(mmcv.ops.boxes_overlap_bev(boxes, boxes), shared, rtol=1e-5, atol=1e-3)
    kept = []
    for index in scores.argsort(descending=True).tolist():
        kept += [] if (ious[index, kept] > 0.3).any() else [index]
    assert mmcv.ops.nms3d(boxes, scores, 0.3).tolist() == kept
    upright = torchvision.ops.nms(torchvision.ops.box_convert(flat[:, :4], "cxcywh", "xyxy"), scores, 0.3)
    assert mmcv.ops.nms3d_normal(boxes, scores, 0.3).tolist() == upright.tolist() != kept
    assert mmcv.ops.nms3d(boxes[:0], scores[:0], 0.3).tolist() == []
