"""What is particular to NMS's CUDA kernels: the sort, the sweep's slabs, and the replay."""

from unittest import mock

import pytest
import torch
from box_cases import random_boxes
from launches import launches

import rtkernels
import rtkernels.ext
from rtkernels.ops.boxes import cuda
from rtkernels.runtime import emulator, route


@pytest.fixture(params=["emulator", pytest.param("cuda", marks=pytest.mark.gpu)])
def keep(request):
    def run(boxes, scores, threshold, on_the_cpu="emulator"):
        device = "cuda" if request.param == "cuda" else "cpu"
        with rtkernels.backend("auto" if device == "cuda" else on_the_cpu):
            return rtkernels.nms_rotated(boxes.to(device), scores.to(device), threshold)[1].cpu()

    return run


def test_the_sort_is_stable_across_runs_and_merges(monkeypatch, keep):
    """Runs of 64 that merge in pairs take these few boxes through as many passes as millions need."""
    monkeypatch.setattr(cuda, "_RUN", 64)
    monkeypatch.setattr(cuda, "_FAN", 2)
    for count in (64, 65, 128, 129, 600):
        scores = torch.randint(-9, 9, (count,)).float()
        assert torch.equal(
            keep(torch.zeros(count, 5), scores, 0.5), scores.argsort(descending=True, stable=True)
        )


def test_a_chunk_wider_than_the_sweeps_shared_rows(keep):
    boxes, scores = random_boxes(40, 500).repeat(110, 1), torch.randint(999, (4400,)).float()
    boxes[:, 0] += torch.arange(4400) // 400 * 1000
    with route.choose(variant=route.register(route.Overrides(tuning={"nms_chunk": 8192}))):
        assert torch.equal(
            keep(boxes, scores, 0.3, "translator"), rtkernels.nms_rotated(boxes, scores, 0.3)[1]
        )


def test_the_sorts_traffic_grows_with_the_boxes_and_not_their_pairs():
    def sectors(count):
        with rtkernels.backend("emulator"), emulator.counting() as counts:
            rtkernels.nms_rotated(torch.zeros(count, 5), torch.linspace(1, 0, count), 0.5)
        return counts["nms_runs"].sectors + counts["nms_sort"].sectors

    assert sectors(256) == 4 * sectors(64)


def test_a_replay_keeps_its_own_number_of_boxes(monkeypatch, keep):
    monkeypatch.setattr(cuda, "nms", planned := mock.Mock(wraps=cuda.nms))
    for spread in (60, 1, 500, 1, 60):
        boxes, scores = random_boxes(50, spread), torch.rand(50)
        assert torch.equal(keep(boxes, scores, 0.2), rtkernels.nms_rotated(boxes, scores, 0.2)[1])
    assert planned.call_count == 2


def test_one_chunk_takes_five_launches():
    boxes, scores = random_boxes(50), torch.rand(50)
    found = launches(lambda: rtkernels.ext.nms_rotated(boxes, scores, None, None, None, 0.5, False))
    found = [name for name in found if name != "fill_"]  # the tests poison new memory
    assert found == ["nms_runs", "nms_sort", "nms_mask", "nms_sweep", "zero_"]
