"""The packages' own exporters write the same file for a patched model as for an unpatched one."""

import cv2
import numpy as np
import onnx
import onnxruntime
import torch
from tiny_wrappers import PIXELS, SIZE, build, on_rtkernels

from rtkernels.compat import patch

INPUT = PIXELS[:1].sigmoid().numpy()


def assert_same_onnx(package, export):
    expected = onnx.load(export(build(package))).graph
    patch(wrapper := build(package))
    found = onnx.load(path := str(export(wrapper))).graph
    assert [node.op_type for node in found.node] == [node.op_type for node in expected.node]
    assert found.output == expected.output and found.initializer == expected.initializer
    assert on_rtkernels(wrapper)
    return path, onnxruntime.InferenceSession(path).run(None, {found.input[0].name: INPUT})


def export_ultralytics(**options):
    return lambda wrapper: wrapper.export(imgsz=SIZE, device="cpu", **options)


def test_ultralytics_in_half_precision():
    _, (result,) = assert_same_onnx(
        "ultralytics", export_ultralytics(format="onnx", simplify=False, half=True)
    )
    assert np.isfinite(result).all() and result.any()


def test_ultralytics_in_opencv():
    path, (expected,) = assert_same_onnx("ultralytics", export_ultralytics(format="onnx", simplify=False))
    assert onnx.load(path).graph.output[0].type.tensor_type.shape.dim[0].dim_value == 1
    network = cv2.dnn.readNetFromONNX(path)
    network.setInput(INPUT)
    np.testing.assert_allclose(network.forward(), expected, rtol=1e-3, atol=1e-3)


def test_ultralytics_to_torchscript_needs_nothing_of_ours():
    patch(wrapper := build("ultralytics"))
    graph = str(torch.jit.load(export_ultralytics(format="torchscript")(wrapper)).inlined_graph)
    assert "aten::grid_sampler" in graph and "rtkernels::" not in graph


def test_rfdetr():
    assert_same_onnx("rfdetr", lambda wrapper: wrapper.export(verbose=False))
