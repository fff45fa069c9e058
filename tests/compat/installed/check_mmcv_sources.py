"""Operators that are compiled from mmcv's own sources, against plain torch. Each costs a compilation."""

import mmcv.ops
import pytest
import torch
from mmcv import _ext
from torch.nn import functional

from rtkernels.compat import _mmcv_sources


def cloud(*shape):
    return torch.rand(*shape, 3, generator=torch.Generator().manual_seed(sum(shape)))


def test_every_function_that_mmcv_asks_for_has_a_source():
    sources = _mmcv_sources.installed_sources()
    asked = [name for name in vars(_ext) if not name.startswith("_")]
    assert len(asked) > 90
    assert [name for name in asked if not sources.file_of(name)] == []


def test_a_function_that_mmcv_lacks(caplog):
    with pytest.raises(NotImplementedError, match="no_such_forward is not in the sources"):
        _ext.no_such_forward()
    del _ext.no_such_forward
    assert "mmcv._ext.no_such_forward failed" in caplog.text


def test_an_mmcv_without_its_sources(monkeypatch, tmp_path):
    monkeypatch.setattr(mmcv, "__path__", [str(tmp_path)])
    with pytest.raises(NotImplementedError, match="Install mmcv-lite"):
        _mmcv_sources.installed_sources.__wrapped__()


def test_furthest_points():
    points = cloud(2, 70)
    for each, found in zip(points, mmcv.ops.furthest_point_sample(points, 9), strict=True):
        chosen = [0]
        while len(chosen) < 9:
            chosen.append(torch.cdist(each, each[chosen]).amin(1).argmax().item())
        assert found.tolist() == chosen


def test_nearest_neighbours():
    points, centres = cloud(2, 40), cloud(2, 7)
    expected = torch.cdist(points, centres).topk(5, 1, largest=False).indices
    assert torch.equal(mmcv.ops.knn(5, points, centres).long(), expected)


def test_points_in_boxes_by_kernel_and_by_mmcvs_cpu_code():
    points = cloud(1, 200) * 4 - 2
    boxes = torch.tensor([[[0, 0, -1, 3, 1, 2, 0.5], [1, 1, 0, 2, 2, 1, -1.0]]])
    x, y, z = (points[:, :, None] - boxes[:, None, :, :3]).unbind(-1)
    length, width, height, yaw = boxes[0, :, 3:].T
    along, across = x * yaw.cos() + y * yaw.sin(), y * yaw.cos() - x * yaw.sin()
    inside = (along.abs() < length / 2) & (across.abs() < width / 2) & (z > 0) & (z < height)
    assert inside.any(1).all()
    assert torch.equal(mmcv.ops.points_in_boxes_all(points, boxes).bool(), inside)
    assert torch.equal(mmcv.ops.points_in_boxes_cpu(points, boxes).bool(), inside)


@pytest.mark.parametrize("deterministic", [False, True])
def test_voxels(deterministic):
    points = cloud(60)
    layer = mmcv.ops.Voxelization([0.5] * 3, [0, 0, 0, 1, 1, 1], 60, 8, deterministic)
    voxels, places, counts = layer(points)
    assert counts.sum() == len(points)
    for voxel, place, count in zip(voxels, places, counts, strict=True):
        expected = points[((points * 2).int() == place.flip(0)).all(1)]
        assert sorted(voxel[:count].tolist()) == sorted(expected.tolist())


def test_correlation_and_its_gradients():
    torch.manual_seed(0)
    first, second = (torch.randn(2, 3, 4, 5, dtype=torch.double, requires_grad=True) for _ in range(2))
    shifted = functional.unfold(second, 3, padding=1).view(2, 3, 3, 3, 4, 5)
    expected = (first[:, :, None, None] * shifted).sum(1)
    found, incoming = mmcv.ops.Correlation(max_displacement=1)(first, second), torch.randn_like(expected)
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(
        *(torch.autograd.grad(x, (first, second), incoming) for x in (found, expected))
    )


def test_pixel_groups_whose_source_has_false_assertions():
    seed, inside = torch.tensor([[1, 0, 0], [0, 0, 0]]), torch.tensor([[True, True, False], [False] * 3])
    scores, embedding = torch.tensor([[0.25, 0.75, 0], [0, 0, 0]]), torch.zeros(2, 3, 1)
    groups = mmcv.ops.pixel_group(scores, inside, embedding, seed.int(), seed.byte(), 2, 1.0)
    assert groups == [[0, 0], [0.5, 2, 0, 0, 1, 0]]  # the mean score, the count, and each x and y


class Nearest(torch.nn.Module):
    def forward(self, points):
        return mmcv.ops.knn(2, points)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("record", [torch.jit.trace, torch.export.export])
def test_recording_is_refused_by_name(record):
    with pytest.raises(RuntimeError, match=r"mmcv\._ext\.knn_forward cannot be traced or exported"):
        record(Nearest(), (cloud(1, 5),))
