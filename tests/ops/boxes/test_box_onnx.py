"""Rotated IoU and NMS in ONNX Runtime: as standard nodes, and as mmdeploy::NMSRotated."""

import io
import math
import subprocess
import sys

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from box_cases import exact_iou, greedy, random_boxes
from onnx import helper
from runtimes import in_openvino

import rtkernels

pytestmark = pytest.mark.filterwarnings(
    "ignore::DeprecationWarning", "ignore::FutureWarning", "ignore::torch.jit.TracerWarning"
)


def native_session(model):
    options = onnxruntime.SessionOptions()
    options.register_custom_ops_library(rtkernels.onnx.get_onnxruntime_op_path())
    return onnxruntime.InferenceSession(model.SerializeToString(), options)


def run_node(boxes, scores, convert_in=None, **attributes):
    inputs = {"boxes": boxes.numpy(), "scores": scores.numpy()}
    graph = helper.make_graph(
        [helper.make_node("NMSRotated", list(inputs), ["rows"], domain="mmdeploy", **attributes)],
        "nms",
        [
            helper.make_tensor_value_info(n, helper.np_dtype_to_tensor_dtype(x.dtype), None)
            for n, x in inputs.items()
        ],
        [helper.make_tensor_value_info("rows", onnx.TensorProto.INT64, None)],
    )
    opsets = [helper.make_opsetid("", 11), helper.make_opsetid("mmdeploy", 1)]
    model = helper.make_model(graph, opset_imports=opsets, ir_version=8)
    if convert_in is None:
        return native_session(model).run(None, inputs)[0]
    onnx.save(model, path := convert_in / "nms.onnx")
    with pytest.raises(ValueError, match=r"no standard form of mmdeploy::NMSRotated .* without Loop"):
        rtkernels.onnx.convert(path, path, form="no-loop")
    assert rtkernels.onnx.convert(path, path) == 1
    return onnxruntime.InferenceSession(path).run(None, inputs)[0]


@pytest.fixture(params=["native", "converted"])
def convert_in(request, tmp_path):
    return tmp_path if request.param == "converted" else None


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.float64])
def test_the_node_takes_each_image_and_class_apart(dtype, convert_in):
    boxes, scores = (
        random_boxes(80, 40).view(2, 40, 5).to(dtype),
        (torch.randint(8, (2, 3, 40)) / 8).to(dtype),
    )
    expected = [
        [image, label, box]
        for image in range(2)
        for label in range(3)
        for box in greedy(exact_iou(boxes[image, :, None], boxes[image]), scores[image, label], 0.2)
        if scores[image, label, box] > 0.25
    ]
    assert run_node(boxes, scores, convert_in, iou_threshold=0.2, score_threshold=0.25).tolist() == expected


@pytest.mark.parametrize("shape", [(0, 2, 4), (1, 0, 4), (1, 2, 0), (1, 2, 4)])
def test_the_node_may_select_nothing(shape, convert_in):
    rows = run_node(
        torch.ones(shape[0], shape[2], 5),
        torch.ones(shape),
        convert_in,
        iou_threshold=0.5,
        score_threshold=1.0,
    )
    assert (rows.shape, rows.dtype) == ((0, 3), np.int64)


@pytest.mark.parametrize(
    ("boxes", "message"), [((1, 4, 4), "boxes has shape"), ((1, 3, 5), "scores has shape")]
)
def test_the_node_names_a_wrong_shape(boxes, message):
    with pytest.raises(Exception, match=message):
        run_node(torch.ones(boxes), torch.ones(1, 2, 4), iou_threshold=0.5, score_threshold=0.0)


class Head(torch.nn.Module):
    def forward(self, boxes, scores, labels):
        return (
            *rtkernels.nms_rotated(boxes, scores, 0.2),
            *rtkernels.nms_rotated(boxes, scores, 0.7, labels, clockwise=False),
        )


def head_inputs(count):
    boxes, scores = random_boxes(count, 12), torch.randint(-4, 4, (count,)).float()
    labels = torch.randint(-1, 2, (count,)) * 1000
    if count > 20:
        scores[:2], boxes[:2, 0] = torch.tensor([math.nan, -math.inf]), torch.tensor([100, 200])
        # An IoU of 0.7, which is above the float32 nearest to it.
        boxes[2:4], labels[2:4] = torch.tensor([[300.0, 0, 10, 1, 0], [300, 0, 7, 1, 0]]), 0
    return {"boxes": boxes, "scores": scores, "labels": labels}


def exported(model, inputs, form="standard", dynamo=False, opset=None):
    """With every input's first axis dynamic."""
    arguments, names = tuple(inputs.values()), list(inputs)
    with rtkernels.onnx.export_as(form):
        if dynamo:
            shapes = [{0: torch.export.Dim.DYNAMIC}] * len(names)
            program = torch.onnx.export(model.eval(), arguments, input_names=names, dynamic_shapes=shapes)
            return program.model_proto
        options = {"dynamic_axes": {name: {0: name} for name in names}, "opset_version": opset}
        torch.onnx.export(model, arguments, file := io.BytesIO(), input_names=names, dynamo=False, **options)
    return onnx.load_from_string(file.getvalue())


def runner(model, native=False):
    onnx.checker.check_model(model, full_check=True)
    session = native_session(model) if native else onnxruntime.InferenceSession(model.SerializeToString())
    return lambda **inputs: session.run(None, {name: x.numpy() for name, x in inputs.items()})


@pytest.mark.parametrize(
    ("form", "dynamo", "opset"),
    [
        ("standard", True, None),
        ("standard", False, None),
        ("standard", False, 11),
        ("mmdeploy", True, None),
        ("no-loop", False, 11),
    ],
)
def test_an_exported_model_keeps_the_same_boxes_at_any_count(form, dynamo, opset):
    model, custom = exported(Head(), head_inputs(9), form, dynamo, opset), form in ("mmdeploy", "no-loop")
    assert [node.op_type for node in model.graph.node if node.domain] == ["NMSRotated"] * 2 * custom
    run = runner(model, native=custom)
    for count in (900, 200, 1, 0):
        inputs = head_inputs(count)
        for found, expected in zip(run(**inputs), Head()(**inputs), strict=True):
            np.testing.assert_array_equal(found, expected.numpy(), strict=True)


class Keep(torch.nn.Module):
    def __init__(self, threshold):
        super().__init__()
        self.threshold = threshold

    def forward(self, boxes, scores, labels=None):
        return rtkernels.nms_rotated(boxes, scores, self.threshold, labels)[1]


def test_a_chain_of_suppressions_longer_than_a_block():
    """Each box overlaps only its neighbours, so that every other one stays."""
    boxes = torch.tensor([0.0, 0, 10, 4, 0]) + torch.arange(1001)[:, None] * torch.tensor([6, 0, 0, 0, 0])
    inputs = {"boxes": boxes, "scores": -boxes[:, 0]}
    run = runner(exported(Keep(0.1), {name: x[:3] for name, x in inputs.items()}))
    assert run(**inputs)[0].tolist() == list(range(0, 1001, 2))


def test_openvino_keeps_the_same_boxes_though_its_sort_is_not_stable(tmp_path):
    def inputs(count):
        given = (
            random_boxes(count, count**0.5 * 3).float(),
            torch.randint(99, (count,)).float(),
            torch.randint(4, (count,)),
        )
        return dict(zip(("boxes", "scores", "labels"), given, strict=True))

    onnx.save(exported(Keep(0.2), inputs(9)), path := tmp_path / "nms.onnx")
    run = in_openvino(path)
    for given in map(inputs, (3000, 1, 2, 0, 40)):
        assert run({name: x.numpy() for name, x in given.items()})[0].tolist() == Keep(0.2)(**given).tolist()


def awkward_boxes(count):
    """Many are equal, touch or share an edge's line; some overlap nothing."""
    boxes = torch.randint(1, 7, (count, 5)) * torch.tensor([1.0, 1, 2, 2, 0])
    boxes[::3, 4] = 0.7
    boxes[:5].diagonal().copy_(torch.tensor([math.nan, math.inf, 0, -2, math.inf]))
    return boxes


@pytest.mark.parametrize(
    ("threshold", "dtype", "label_dtype"),
    [
        (-1, torch.float32, torch.bool),
        (0, torch.float32, torch.uint8),
        (0.5, torch.float16, torch.float32),
        (0.31, torch.float64, torch.int32),
        (1, torch.float32, torch.int64),
    ],
)
def test_awkward_boxes_thresholds_and_dtypes(threshold, dtype, label_dtype):
    scores, labels = torch.randint(9, (300,)).to(dtype), torch.randint(3, (300,)).to(label_dtype)
    scores[10:14] = torch.tensor([math.inf, math.nan, -math.inf, math.nan])
    inputs = {"boxes": awkward_boxes(300).to(dtype), "scores": scores, "labels": labels}
    with rtkernels.backend("reference"):
        expected = Keep(threshold)(**inputs)
    assert runner(exported(Keep(threshold), inputs))(**inputs)[0].tolist() == expected.tolist()


PEAK_MEGABYTES = """
import sys, numpy as np, onnxruntime
session, rng = onnxruntime.InferenceSession(sys.argv[1]), np.random.default_rng(0)
for extent in (4000, 10):  # scattered, and all overlapping
    boxes = rng.random((20_000, 5), "float32") * np.float32([extent, extent, 90, 90, 3])
    boxes[:, 2:4] += 20
    session.run(None, {"boxes": boxes, "scores": rng.random(20_000, "float32")})
print(next(int(line.split()[1]) >> 10 for line in open("/proc/self/status") if "VmHWM" in line))
"""


def test_twenty_thousand_boxes_take_well_under_a_gigabyte(tmp_path):
    path = tmp_path / "nms.onnx"
    onnx.save(exported(Keep(0.3), {"boxes": random_boxes(3, 9), "scores": torch.rand(3)}), path)
    assert int(subprocess.check_output([sys.executable, "-c", PEAK_MEGABYTES, path])) < 700


class Confident(torch.nn.Module):
    def forward(self, boxes, scores):
        return rtkernels.nms_rotated(boxes[scores > 0.5], scores[scores > 0.5], 0.2)[0]


def test_counts_that_depend_on_the_scores():
    run = runner(exported(Confident(), {"boxes": random_boxes(9, 12), "scores": torch.rand(9)}, dynamo=True))
    for scores in (torch.rand(50), torch.zeros(50)):
        inputs = {"boxes": random_boxes(50, 12), "scores": scores}
        np.testing.assert_array_equal(run(**inputs)[0], Confident()(**inputs).numpy(), strict=True)


class Overlaps(torch.nn.Module):
    def forward(self, first, second):
        return (
            rtkernels.box_iou_rotated(first, second),
            rtkernels.box_iou_rotated(first, first.flip(0), "iof", aligned=True, clockwise=False),
        )


@pytest.mark.parametrize(
    ("form", "dynamo", "opset"), [("standard", True, None), ("standard", False, 11), ("no-loop", False, None)]
)
def test_exported_iou_at_any_count(form, dynamo, opset):
    def inputs(rows, columns):
        far = torch.tensor([1e5, -1e5, 0, 0, 0])
        sets = (
            torch.cat([awkward_boxes(9 + n)[: n // 2], random_boxes(n - n // 2, 30)]) for n in (rows, columns)
        )
        return dict(zip(("first", "second"), (boxes.float() + far for boxes in sets), strict=True))

    run = runner(exported(Overlaps(), inputs(4, 6), form, dynamo, opset))
    for counts in ((600, 500), (1, 1), (0, 3), (3, 0)):
        given = inputs(*counts)
        for found, expected in zip(run(**given), Overlaps()(**given), strict=True):
            np.testing.assert_allclose(found, expected.numpy(), rtol=2e-7, atol=1e-12, strict=True)
