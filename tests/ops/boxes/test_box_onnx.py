"""mmdeploy::NMSRotated in ONNX Runtime, and models that end in `nms_rotated`."""

import math

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from box_cases import exact_iou, greedy, random_boxes
from onnx import helper

import rtkernels

pytestmark = pytest.mark.filterwarnings(
    "ignore::DeprecationWarning", "ignore::FutureWarning", "ignore::torch.jit.TracerWarning"
)


def native_session(model):
    options = onnxruntime.SessionOptions()
    options.register_custom_ops_library(rtkernels.onnx.get_onnxruntime_op_path())
    return onnxruntime.InferenceSession(model.SerializeToString(), options)


def run_node(boxes, scores, **attributes):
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
    return native_session(helper.make_model(graph, opset_imports=opsets, ir_version=8)).run(None, inputs)[0]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.float64])
def test_the_node_takes_each_image_and_class_apart(dtype):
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
    assert run_node(boxes, scores, iou_threshold=0.2, score_threshold=0.25).tolist() == expected


@pytest.mark.parametrize("shape", [(0, 2, 4), (1, 0, 4), (1, 2, 0), (1, 2, 4)])
def test_the_node_may_select_nothing(shape):
    rows = run_node(
        torch.ones(shape[0], shape[2], 5), torch.ones(shape), iou_threshold=0.5, score_threshold=1.0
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


@pytest.mark.parametrize(("dynamo", "opset"), [(True, None), (False, None), (False, 11)])
def test_an_exported_model_keeps_the_same_boxes_at_any_count(tmp_path, dynamo, opset):
    path, inputs = tmp_path / "head.onnx", head_inputs(9)
    if dynamo:
        options = {"dynamic_shapes": [{0: torch.export.Dim.DYNAMIC}] * 3}
    else:
        options = {"dynamic_axes": {name: {0: "count"} for name in inputs}, "opset_version": opset}
    torch.onnx.export(
        Head().eval(), tuple(inputs.values()), path, input_names=list(inputs), dynamo=dynamo, **options
    )
    model = onnx.load(path)
    onnx.checker.check_model(model, full_check=True)
    assert [(node.domain, node.op_type) for node in model.graph.node if node.domain] == [
        ("mmdeploy", "NMSRotated")
    ] * 2
    session = native_session(model)
    for count in (200, 1, 0):
        inputs = head_inputs(count)
        results = session.run(None, {name: tensor.numpy() for name, tensor in inputs.items()})
        for found, expected in zip(results, Head()(**inputs), strict=True):
            np.testing.assert_array_equal(found, expected.numpy(), strict=True)
    with pytest.raises(ValueError, match="no standard form of mmdeploy::NMSRotated"):
        rtkernels.onnx.convert(path, path)
