"""The box operators through torch's compiler, NumPy, CuPy and `rtkernels.ext`, and their errors."""

import math
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from box_cases import assert_near, exact_iou, greedy, random_boxes

import rtkernels
import rtkernels.torch
from rtkernels import box_iou_rotated, ext, nms_rotated
from rtkernels.ops.boxes import record
from rtkernels.tune.timing import hold

BOXES, SCORES, LABELS = random_boxes(30, 30), torch.linspace(0, 1, 30), torch.arange(30) % 2
IOUS = exact_iou(BOXES[:, None], BOXES)
KEEP = greedy(IOUS, SCORES, 0.2, LABELS)


def test_the_registered_backward_passes_opcheck_and_the_pairwise_form_has_no_gradient():
    pair, operators = [random_boxes(6, 10, seed) for seed in (0, 1)], torch.ops.rtkernels
    torch.library.opcheck(operators.box_iou_rotated_backward, (torch.rand(6), *pair, "iou", True, "auto"))
    leaves = [boxes.requires_grad_() for boxes in pair]
    assert not operators.box_iou_rotated(*leaves, "iou", False, True, "auto").requires_grad


def test_a_graph_break_at_nms_does_not_trace_the_kernel(recwarn):
    torch.compiler.reset()
    compiled = torch.compile(lambda boxes: nms_rotated(boxes * 1, SCORES, 0.2, LABELS)[1], backend="eager")
    assert compiled(BOXES).tolist() == KEEP
    assert not [warning for warning in recwarn if "Dynamo" in str(warning.message)]


@pytest.mark.parametrize("kind", ["numpy", "emulator", pytest.param("cupy", marks=pytest.mark.gpu)])
def test_arrays_give_arrays(kind):
    module = __import__("cupy") if kind == "cupy" else np
    boxes, scores, labels = (module.asarray(x.numpy()) for x in (BOXES, SCORES, LABELS.int()))
    with rtkernels.backend(kind if kind == "emulator" else "auto"):
        ious = box_iou_rotated(boxes[::-1], boxes)
        dets, keep = nms_rotated(boxes, scores, np.float32(0.2), labels)
        nothing = nms_rotated(boxes[:0], scores[:0], 0.2)
    assert all(type(result) is module.ndarray for result in (ious, dets, keep, *nothing))
    assert_near(torch.tensor(ious.tolist()), IOUS.flip(0), 1e-6)
    assert keep.tolist() == KEEP and dets.dtype == np.float32
    assert dets.tolist() == torch.cat([BOXES, SCORES[:, None]], 1)[KEEP].tolist()
    assert [result.shape for result in nothing] == [(0, 6), (0,)]


@pytest.mark.parametrize("given", [torch.Tensor.clone, torch.Tensor.numpy])
def test_the_extension_has_mmcvs_conventions(given):
    module = ext.load_ext("_ext", ["box_iou_rotated", "nms_rotated"])
    first, second = BOXES[:4], BOXES[4:8]
    for ious in (given(torch.ones(16)), given(torch.ones(32))[::2], given(torch.ones(4, 4).double())):
        module.box_iou_rotated(given(first), given(second), ious, mode_flag=0, aligned=False)
        assert_near(torch.as_tensor(ious).reshape(4, 4), IOUS[:4, 4:8], 1e-6)
    shares = given(torch.ones(4))
    module.box_iou_rotated(given(first), given(second), shares, 1, True)
    assert_near(torch.as_tensor(shares), exact_iou(first, second, "iof"), 1e-6)

    order, labelled = SCORES.argsort(descending=True), torch.cat([BOXES, LABELS[:, None]], 1)
    keep = module.nms_rotated(*map(given, (labelled, SCORES, order, labelled[order], LABELS)), 0.2, True)
    assert type(keep) is type(shares) and keep.tolist() == KEEP
    keep = module.nms_rotated(*map(given, (BOXES, SCORES, order, BOXES[order], LABELS[:0])), 0.2, False)
    assert keep.tolist() == greedy(IOUS, SCORES, 0.2) != KEEP


def test_threads_at_once():
    boxes, scores = random_boxes(2500, 400), torch.rand(2500)

    def run(_):
        return box_iou_rotated(boxes[:200], boxes), nms_rotated(boxes, scores, 0.3)[1]

    with ThreadPoolExecutor(4) as pool:
        torch.testing.assert_close(list(pool.map(run, range(8))), [run(0)] * 8, rtol=0, atol=0)


ERRORS = [
    (
        lambda: box_iou_rotated(BOXES[:, :4], BOXES),
        ValueError,
        r"bboxes1 has shape \[30, 4\]; expected \[N, 5\]",
    ),
    (lambda: box_iou_rotated(BOXES, BOXES[0]), ValueError, r"bboxes2 has shape \[5\]"),
    (lambda: box_iou_rotated(BOXES, BOXES.long()), TypeError, "bboxes2 has dtype int64"),
    (lambda: box_iou_rotated(BOXES, BOXES.numpy()), TypeError, "bboxes2 is a ndarray"),
    (lambda: box_iou_rotated(BOXES, BOXES.to("meta")), ValueError, "bboxes2 is on meta"),
    (lambda: box_iou_rotated(BOXES, BOXES, "giou"), ValueError, "mode is 'giou'"),
    (lambda: box_iou_rotated(BOXES, BOXES, 1), ValueError, "mode is 1"),
    (
        lambda: box_iou_rotated(BOXES, BOXES[:3], aligned=True),
        ValueError,
        r"bboxes2 has shape \[3, 5\].*aligned",
    ),
    (lambda: box_iou_rotated(BOXES[:1].expand(2**31, 5), BOXES), ValueError, "the limit is 2147483647"),
    (lambda: nms_rotated(BOXES[None], SCORES, 0.5), ValueError, r"dets has shape \[1, 30, 5\]"),
    (
        lambda: nms_rotated(BOXES, SCORES[1:], 0.5),
        ValueError,
        r"scores has shape \[29\]; expected \[N\] = \[30\]",
    ),
    (lambda: nms_rotated(BOXES, LABELS, 0.5), TypeError, "scores has dtype int64"),
    (lambda: nms_rotated(BOXES, SCORES, "0.5"), TypeError, "iou_threshold is '0.5'"),
    (lambda: nms_rotated(BOXES, SCORES, math.nan), ValueError, "iou_threshold is nan"),
    (lambda: nms_rotated(BOXES, SCORES, 0.5, LABELS[:3]), ValueError, r"labels has shape \[3\]"),
    (lambda: nms_rotated(BOXES, SCORES, 0.5, LABELS.cfloat()), TypeError, "labels has dtype complex64"),
    (lambda: nms_rotated(BOXES, SCORES, 0.5, [0] * 30), TypeError, "labels is a list"),
    (lambda: ext.box_iou_rotated(BOXES, BOXES, SCORES, 0, False), ValueError, r"ious has shape \[30\]"),
    (lambda: ext.box_iou_rotated(BOXES, BOXES, SCORES, 2, True), ValueError, "mode_flag is 2"),
]


@pytest.mark.parametrize("name", ["auto", "reference"])
@pytest.mark.parametrize(("call", "error", "message"), ERRORS)
def test_bad_arguments_are_named(name, call, error, message):
    name = "auto" if "ext" in call.__code__.co_names else name  # the extension has no reference backend
    with rtkernels.backend(name), pytest.raises(error, match=message):
        call()


def test_the_benchmarks_contenders_agree():
    for contest in (
        record.contest(lambda: record._pairs(60, 60), "cpu"),
        record.contest(lambda: record._detections(60, overlapping=True), "cpu"),
        record._loss("cpu", 60),
    ):
        assert not any(timing.problem for timing in hold(contest, seconds=0))
    overlapping = record.rotated_boxes(2048, overlapping=True)
    assert box_iou_rotated(overlapping, overlapping).min() > 0
