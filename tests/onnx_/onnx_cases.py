"""Inputs, one-node models and the float64 oracle that the ONNX tests share."""

from dataclasses import dataclass

import numpy as np
import onnx
import onnxruntime
import torch
from onnx import helper

import rtkernels
import rtkernels.onnx

POOLING = {
    "output_height": 2,
    "output_width": 3,
    "spatial_scale": 0.5,
    "sampling_ratio": 0,
    "aligned": 1,
    "clockwise": 0,
}


def oracle(function, *arguments, **options):
    def widen(argument):
        if isinstance(argument, np.ndarray):
            argument = torch.tensor(argument)
        return argument.double() if torch.is_tensor(argument) and argument.is_floating_point() else argument

    with rtkernels.backend("reference"):
        return function(*map(widen, arguments), **options).numpy()


def random_rois(rng, count, batch, extent=40):
    """Boxes inside, across and outside the map, tiny to large, a few with negative sizes."""
    sizes = rng.uniform(-0.2, 1, (count, 2)) ** 3 * extent * 1.5
    centres = rng.uniform(-0.2, 1.2, (count, 2)) * extent
    return np.c_[rng.integers(0, max(batch, 1), count), centres, sizes, rng.uniform(-4, 4, count)]


@dataclass
class Case:
    """A custom node and inputs for it."""

    node: onnx.NodeProto
    feeds: dict

    def expected(self):
        if self.node.op_type == "MMCVRoIAlignRotated":
            given = {a.name: helper.get_attribute_value(a) for a in self.node.attribute}
            size = given["output_height"], given["output_width"]
            settings = given["spatial_scale"], given["sampling_ratio"], bool(given["aligned"])
            return oracle(
                rtkernels.roi_align_rotated, *self.feeds.values(), size, *settings, bool(given["clockwise"])
            )
        value, shapes, _, locations, weights = self.feeds.values()
        return oracle(rtkernels.ms_deform_attn, value, shapes, locations, weights)

    def model(self, opset=17, nodes=None, initializers=()):
        def describe(name, array, rank):
            return helper.make_tensor_value_info(
                name, helper.np_dtype_to_tensor_dtype(array.dtype), [None] * rank
            )

        inputs = [describe(name, array, array.ndim) for name, array in self.feeds.items()]
        rank = 4 if self.node.op_type == "MMCVRoIAlignRotated" else 3
        output = describe("out", next(iter(self.feeds.values())), rank)
        graph = helper.make_graph(nodes or [self.node], "case", inputs, [output], initializers)
        opsets = [helper.make_opsetid("", opset), helper.make_opsetid(self.node.domain, 1)]
        return helper.make_model(graph, opset_imports=opsets, ir_version=8)


def roi_case(count=30, batch=2, dtype="float32", domain="mmcv", seed=0, **attributes):
    rng = np.random.default_rng(seed)
    feeds = {"features": rng.normal(size=(batch, 5, 13, 17)), "rois": random_rois(rng, count, batch)}
    node = helper.make_node(
        "MMCVRoIAlignRotated", list(feeds), ["out"], "pool", domain=domain, **POOLING | attributes
    )
    return Case(node, {name: array.astype(dtype) for name, array in feeds.items()})


def attention_case(queries=7, batch=2, dtype="float32", index_dtype="int64", seed=0):
    rng = np.random.default_rng(seed)
    feeds = {
        "value": rng.normal(size=(batch, 26, 3, 8)).astype(dtype),
        "shapes": np.array([[4, 5], [2, 3]], index_dtype),
        "starts": np.array([0, 20], index_dtype),
        "locations": rng.uniform(-0.4, 1.4, (batch, queries, 3, 2, 4, 2)).astype(dtype),
        "weights": rng.random((batch, queries, 3, 2, 4)).astype(dtype),
    }
    op_type = "MMCVMultiScaleDeformableAttention"
    return Case(
        helper.make_node(op_type, list(feeds), ["out"], "attend", domain="mmdeploy", im2col_step=64), feeds
    )


def session(model, native=False):
    """A stock session for a path or a model, or one with our library."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    if native:
        options.register_custom_ops_library(rtkernels.onnx.get_onnxruntime_op_path())
    source = model.SerializeToString() if isinstance(model, onnx.ModelProto) else str(model)
    return onnxruntime.InferenceSession(source, options, providers=["CPUExecutionProvider"])


def all_nodes(graph):
    for node in graph.node:
        yield node
        for attribute in node.attribute:
            yield from all_nodes(attribute.g)


def assert_close(actual, expected):
    tolerance = {"float16": 4e-3, "float32": 3e-5, "float64": 1e-12}[actual.dtype.name]
    assert actual.shape == expected.shape
    np.testing.assert_allclose(actual, expected, rtol=tolerance, atol=tolerance)
