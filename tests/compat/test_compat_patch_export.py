"""A patched layer is traced and exported as the unpatched one is, unless the user asks for ours."""

import copy
import io

import onnx
import onnxruntime
import pytest
import torch
from model_checks import operator_calls
from tiny_transformers import FAMILIES, FORMS, attention_layer

import rtkernels
from rtkernels import lab
from rtkernels.compat import patch


class Called(torch.nn.Module):
    """The layer, as a function of the floating-point tensors that its model gives it."""

    def __init__(self, family):
        super().__init__()
        self.layer, args, kwargs = attention_layer(family)
        self.given = dict(enumerate(args)) | kwargs
        self.names = [name for name, x in self.given.items() if torch.is_tensor(x) and x.is_floating_point()]
        self.inputs = tuple(self.given[name].clone() for name in self.names)
        self.eval()

    def forward(self, inputs):
        given = self.given | dict(zip(self.names, inputs, strict=True))
        args = [given.pop(name) for name in self.given if isinstance(name, int)]
        return self.layer(*args, **given)[0]


def to_onnx(model, dynamo):
    if dynamo:
        return torch.onnx.export(model, (model.inputs,), dynamo=True, verbose=False).model_proto
    torch.onnx.export(model, (model.inputs,), file := io.BytesIO(), dynamo=False, opset_version=17)
    return onnx.load_from_string(file.getvalue())


def node_types(exported):
    return [node.op_type for node in exported.graph.node]


def assert_same_export(family, dynamo):
    original = Called(family)
    patch(model := copy.deepcopy(original))
    found, expected = to_onnx(model, dynamo), to_onnx(original, dynamo)
    assert node_types(found) == node_types(expected)
    assert [x.type for x in found.graph.output] == [x.type for x in expected.graph.output]
    with operator_calls() as calls:
        model(model.inputs)
    assert calls["rtkernels::ms_deform_attn"] == 1


@pytest.mark.parametrize("family", FAMILIES)
def test_the_torchscript_exporter_writes_the_same_graph(family):
    assert_same_export(family, dynamo=False)


@pytest.mark.parametrize("family", [*FORMS, "rt_detr_v2-discrete"])
def test_the_default_exporter_writes_the_same_graph(family, monkeypatch):
    # Some families assert their shapes with an operator that this exporter refuses, patched or not.
    monkeypatch.setenv("TRANSFORMERS_DISABLE_TORCH_CHECK", "1")
    assert_same_export(family, dynamo=True)


@pytest.mark.parametrize("dynamo", [False, True])
def test_a_form_that_is_asked_for_is_written(dynamo):
    model = Called("deformable_detr")
    model.inputs = tuple(x + 0.01 * i for i, x in enumerate(model.inputs))
    expected = model(model.inputs)
    patch(model)
    with rtkernels.onnx.export_as("mmdeploy"):
        exported = to_onnx(model, dynamo)
    assert "MMCVMultiScaleDeformableAttention" in node_types(exported)
    options = onnxruntime.SessionOptions()
    options.register_custom_ops_library(rtkernels.onnx.get_onnxruntime_op_path())
    session = onnxruntime.InferenceSession(exported.SerializeToString(), options)
    feeds = {given.name: x.numpy() for given, x in zip(session.get_inputs(), model.inputs, strict=True)}
    torch.testing.assert_close(torch.from_numpy(session.run(None, feeds)[0]), expected, rtol=1e-4, atol=1e-4)


RECORDERS = {
    "trace": lambda model: torch.jit.trace(model, (model.inputs,), check_trace=False),
    "export": lambda model: torch.export.export(model, (model.inputs,)).module(),
    "strict export": lambda model: torch.export.export(model, (model.inputs,), strict=True).module(),
}


@pytest.mark.parametrize("recorder", RECORDERS)
def test_a_program_holds_our_operator_only_if_asked_to(recorder):
    model = Called("mask2former")
    expected = model(model.inputs)
    patch(model)
    plain = RECORDERS[recorder](model)
    with rtkernels.onnx.export_as("standard"):
        ours = RECORDERS[recorder](model)
    for program in (plain, ours):
        with operator_calls() as calls:
            torch.testing.assert_close(program(model.inputs), expected)
        assert bool(calls["rtkernels::ms_deform_attn"]) == (program is ours)


def test_a_program_keeps_the_sampler_that_it_was_exported_under():
    model = Called("mask2former")
    bilinear = model(model.inputs)
    patch(model)
    with lab.Sampler(lambda d: (1 - d) ** 2, 1):
        expected, program = model(model.inputs), RECORDERS["export"](model)
    assert not torch.allclose(expected, bilinear, atol=1e-3)
    torch.testing.assert_close(program(model.inputs), expected)
