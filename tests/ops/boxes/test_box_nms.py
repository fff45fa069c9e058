"""Rotated NMS against its definition."""

import math

import pytest
import torch
from box_cases import AWKWARD_PAIRS, exact_iou, greedy, lattice_boxes, random_boxes

import rtkernels
from rtkernels import box_iou_rotated, nms_rotated
from rtkernels.ops.boxes import cpu_index, cpu_nms, cuda, rules
from rtkernels.ops.boxes.record import aerial_boxes, rotated_boxes
from rtkernels.runtime import emulator, route
from rtkernels.runtime.arrays import from_numpy
from rtkernels.runtime.host import NumpyHost
from rtkernels.tune.timing import peak_megabytes

SMALL_CHUNKS = route.register(route.Overrides(tuning={"nms_chunk": 192}))


def kept(device, boxes, scores, threshold, labels=None):
    labels = None if labels is None else labels.to(device)
    return nms_rotated(boxes.to(device), scores.to(device), threshold, labels)[1].tolist()


@pytest.mark.parametrize("threshold", [0, 0.1, 0.5])
@pytest.mark.parametrize("classes", [None, 3])
def test_matches_greedy_on_shapely(anywhere, threshold, classes):
    boxes, scores = random_boxes(130), torch.randint(-10, 10, (130,)).float()
    labels = classes and torch.randint(classes, (130,))
    expected = greedy(exact_iou(boxes[:, None], boxes), scores, threshold, labels)
    assert kept(anywhere, boxes, scores, threshold, labels) == expected


@pytest.mark.parametrize("count", [1, 63, 64, 65, 192, 193, 700])
def test_across_words_and_chunks(device, count):
    boxes, scores, labels = random_boxes(count, 150), torch.rand(count), torch.randint(2, (count,))
    expected = greedy(box_iou_rotated(boxes, boxes), scores, 0.2, labels)
    with route.choose(variant=SMALL_CHUNKS), emulator.settings(order=count % 3):
        assert kept(device, boxes, scores, 0.2, labels) == expected


@pytest.mark.parametrize("count", [2048, 2049, 4500])
def test_across_the_cpus_tiles(count):
    boxes, scores, labels = random_boxes(count, 300), torch.rand(count), torch.randint(2, (count,))
    assert kept("cpu", boxes, scores, 0.3, labels) == greedy(
        box_iou_rotated(boxes, boxes), scores, 0.3, labels
    )


def scene(kind, count):
    boxes = aerial_boxes(count).double()
    if kind == "crowded":
        boxes[:, :2] /= 30
    elif kind == "far from the origin":  # where float32 bounds are coarser than the boxes
        boxes[:, :2] += 1e9
    elif kind == "strays":
        boxes[::50, 0], boxes[1::50, 2], boxes[2::50, 1], boxes[3::500, 2:4] = 1e300, 0, math.nan, 1e25
    elif kind != "aerial":  # areas that float32 cannot hold
        boxes[:, :4] *= {"tiny": 1e-23, "huge": 1e18}[kind]
    return boxes


@pytest.mark.parametrize("kind", ["aerial", "crowded", "far from the origin", "strays", "tiny", "huge"])
def test_the_spatial_index_changes_nothing(monkeypatch, kind):
    monkeypatch.setattr(cpu_nms, "_SCANS_PER_INDEX", 0)
    monkeypatch.setattr(cpu_nms, "_LEAST_INDEXED", 1)
    monkeypatch.setattr(cpu_nms, "is_one_crowd", lambda *_: False)
    count = 2500 if kind == "crowded" else 4300
    boxes, scores = scene(kind, count), torch.randint(999, (count,)).float()
    ious, many = box_iou_rotated(boxes, boxes), torch.randint(-400, 400, (count,)) << 40
    for threshold, labels in [(0, None), (0.1, torch.randint(3, (count,))), (0.7, None), (-1, many)]:
        assert kept("cpu", boxes, scores, threshold, labels) == greedy(ious, scores, threshold, labels)


def test_only_boxes_that_all_meet_are_one_crowd():
    apart = torch.arange(5000.0) * 3 + torch.tensor([0.0, 0, 1, 1, 1])[:, None]
    together = torch.tensor([0.0, 0, 1, 1, 1])[:, None].expand(5, 5000).numpy()
    assert cpu_index.is_one_crowd(together, 0, 2048, None)
    assert not cpu_index.is_one_crowd(together, 0, 2048, torch.arange(5000).numpy() % 31)
    assert not cpu_index.is_one_crowd(apart.numpy(), 0, 2048, None)


def test_the_index_may_be_left_with_nothing():
    boxes = aerial_boxes(1000).repeat(9, 1)
    boxes[2048:, 2] = 0
    found = kept("cpu", boxes, torch.zeros(9000), 0.9)
    assert found == kept("cpu", boxes[:2048], torch.zeros(2048), 0.9) + list(range(2048, 9000))


def test_a_suppressed_box_suppresses_nothing(anywhere):
    chain = torch.tensor([[step, 0.0, 4, 4, 0] for step in range(300)])
    with route.choose(variant=SMALL_CHUNKS):
        assert kept(anywhere, chain, torch.zeros(300), 0.5) == list(range(0, 300, 2))


@pytest.mark.parametrize("other", ["emulator", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_every_device_gives_the_same_bits_and_so_the_same_boxes(other, dtype):
    boxes = torch.cat([lattice_boxes(200), random_boxes(100, 10, dtype=torch.float64)]).to(dtype)
    boxes[-20:, 4] *= 1e5
    scores, ious = torch.randint(4, (300,)).float(), box_iou_rotated(boxes, boxes)
    # Thresholds that some IoUs equal, or miss only by rounding.
    for threshold in (0, 0.2, 0.25, 1 / 3, 0.5, 0.6, 1):
        expected = greedy(ious, scores, threshold)
        assert kept("cpu", boxes, scores, threshold) == expected
        with rtkernels.backend("auto" if other == "cuda" else other):
            assert kept("cuda" if other == "cuda" else "cpu", boxes, scores, threshold) == expected
    with rtkernels.backend("auto" if other == "cuda" else other):
        there = boxes.cuda() if other == "cuda" else boxes
        assert torch.equal(box_iou_rotated(there, there).cpu(), ious)


@pytest.mark.parametrize(("threshold", "count"), [(0.6, 2), (0.599999, 1), (math.inf, 2)])
def test_the_threshold_is_strict(anywhere, threshold, count):
    boxes = torch.tensor(AWKWARD_PAIRS["a shared corner and two shared edges"][:2])
    assert len(kept(anywhere, boxes, torch.ones(2), threshold)) == count


def test_the_cut_is_where_float32_rounding_passes_the_threshold():
    for threshold in [0, 0.5, 0.7, 1 - 1e-12, *torch.rand(50).double().tolist()]:
        cut = rules.cut_for(threshold, "float32")
        assert (torch.tensor([cut, math.nextafter(cut, 2)]) > threshold).tolist() == [False, True]


def test_a_negative_threshold_leaves_one_box_of_each_label(anywhere):
    boxes = random_boxes(6, 5000)
    boxes[3] = math.nan
    assert kept(anywhere, boxes, torch.arange(6.0), -0.1, torch.arange(6) % 2) == [5, 4]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16])
def test_odd_scores_sort_as_in_torch_and_unsound_boxes_stay(anywhere, dtype):
    scores = torch.tensor(
        [-0.0, 0, math.nan, -math.inf, 1e-39, math.inf, -math.nan, -1, -0.0, -2], dtype=dtype
    )
    boxes = torch.tensor([[0.0, 0, 0, 4, 0], [0, 0, 4, 4, math.nan]]).repeat(5, 1)
    assert kept(anywhere, boxes, scores, 0) == [2, 6, 5, 4, 0, 1, 8, 7, 9, 3]


@pytest.mark.parametrize(
    "labels",
    [
        torch.tensor([2**60, 2**60 + 1, 2**60]),
        torch.tensor([-1, 1, -1], dtype=torch.int32),
        torch.tensor([True, False, True]),
        torch.tensor([0.0, 0.5, -0.0]),
    ],
    ids=lambda labels: str(labels.dtype),
)
def test_labels_of_any_type(anywhere, labels):
    assert kept(anywhere, random_boxes(1).expand(3, 5), torch.ones(1).expand(3), 0.5, labels) == [0, 1]


@pytest.mark.parametrize("score_dtype", [torch.float16, torch.float32])
def test_half_near_duplicates_go(anywhere, score_dtype):
    boxes = torch.tensor(AWKWARD_PAIRS["near duplicates that float16 NMS kept"][:2], device=anywhere).half()
    with torch.autocast(anywhere, torch.bfloat16):
        dets, keep = nms_rotated(boxes, boxes.new_tensor([0.25, 0.5], dtype=score_dtype), 0.9)
    assert (keep.tolist(), dets.dtype, dets.tolist()) == ([1], score_dtype, [[*boxes[1].tolist(), 0.5]])


def test_the_detections_are_the_inputs_rows_with_their_gradients(anywhere):
    rows = torch.cat([random_boxes(40), torch.rand(40, 1)], 1).to(anywhere).requires_grad_()
    dets, keep = nms_rotated(rows[:, :5], rows[:, 5], 0.1, clockwise=False)
    assert keep.dtype == torch.int64 and 0 < len(keep) < 40 and torch.equal(dets, rows[keep])
    dets.sum().backward()
    assert torch.equal(rows.grad, torch.zeros_like(rows).index_fill(0, keep, 1))


def test_empty_input_gives_empty_tensors(anywhere):
    none = torch.empty(0, 5, device=anywhere)
    for labels in (None, none[:, 0].long()):
        dets, keep = nms_rotated(none, none[:, 0], 0.5, labels)
        assert (dets.shape, keep.shape, keep.dtype) == ((0, 6), (0,), torch.int64)


@pytest.mark.parametrize("where", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_100_000_boxes_fit_in_200_megabytes(where):
    boxes, scores = rotated_boxes(100_000).to(where), torch.rand(100_000, device=where)
    keep = nms_rotated(boxes, scores, 0.1)[1]
    # The definition, on a sample: a box stays exactly if no better one that stays overlaps it.
    sample = torch.cat([keep[::50], torch.arange(500, device=where)])
    better = (scores[keep, None] > scores[sample]) | (
        (scores[keep, None] == scores[sample]) & (keep[:, None] < sample)
    )
    beaten = (better & (box_iou_rotated(boxes[keep], boxes[sample]) > 0.1)).any(0)
    assert torch.equal(~beaten, torch.isin(sample, keep))
    assert peak_megabytes(lambda: nms_rotated(boxes, scores, 0.1), where) < 200


def test_the_cuda_path_allocates_little_for_100_000_boxes():
    sizes = []

    class Counting(NumpyHost):
        def empty(self, *arguments):
            array = super().empty(*arguments)
            sizes.append(array.size * array.itemsize)
            return array

    boxes = rotated_boxes(100_000).numpy()
    with emulator.dry_run():
        cuda.nms(
            Counting("emulator"), rules.NmsArgs(from_numpy(boxes), from_numpy(boxes[:, 0].copy()), 0.5, None)
        )
    assert 1e6 < sum(sizes) < 20e6
