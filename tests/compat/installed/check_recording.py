"""Every stand-in, found by walking their modules, is right on other inputs or refuses by name."""

import importlib
import io
import re
import sys

import onnxruntime
import pytest
import torch
from mmcv import ops
from recording_cases import (
    CASES,
    UNPACKAGED,
    WITHOUT_ONNX,
    boxes,
    convolution_inputs,
    maps,
    pixels,
    scored,
    upright,
    with_image,
)
from torch.fx.experimental.proxy_tensor import make_fx

import rtkernels
from rtkernels.compat import _detectron2, _install

pytestmark = pytest.mark.filterwarnings(
    "ignore::DeprecationWarning", "ignore::FutureWarning", "ignore::torch.jit.TracerWarning"
)


def discover():
    modules = [importlib.import_module(name) for name in _install._EXTENSIONS if name not in UNPACKAGED]
    modules += UNPACKAGED.values()
    modules += [module for name, module in list(sys.modules.items()) if name.startswith("mmcv.ops.")]
    members = [x for module in modules for x in list(vars(module).values())]
    members += [x for kind in members if isinstance(kind, type) for x in vars(kind).values()]
    found = {vars(x)["stands_in_for"]: x for x in members if "stands_in_for" in getattr(x, "__dict__", ())}
    return found | {f"detectron2.{x.__name__}": x for x in _detectron2._OPERATORS}


STAND_INS = discover()


class Model(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *tensors):
        return self.function(*tensors)


def varying_axes(example, other):
    return [
        [i for i in range(a.dim()) if a.shape[i] != b.shape[i]] for a, b in zip(example, other, strict=True)
    ]


def exported(model, example, other, strict=False):
    shapes = tuple(dict.fromkeys(axes, torch.export.Dim.DYNAMIC) for axes in varying_axes(example, other))
    return torch.export.export(model, example, dynamic_shapes=(shapes,), strict=strict)


def in_onnxruntime(model, example, other, dynamo, opset=None):
    names = [f"x{i}" for i in range(len(example))]
    if dynamo:
        program = torch.onnx.export(exported(model, example, other), input_names=names, verbose=False)
        content = program.model_proto.SerializeToString()
    else:
        varying = zip(names, varying_axes(example, other), strict=True)
        axes = {name: {i: f"{name}_{i}" for i in found} for name, found in varying}
        torch.onnx.export(
            model,
            example,
            file := io.BytesIO(),
            input_names=names,
            dynamic_axes=axes,
            dynamo=False,
            opset_version=opset,
        )
        content = file.getvalue()
    session = onnxruntime.InferenceSession(content)
    used = [names.index(x.name) for x in session.get_inputs()]
    return lambda *given: [*map(torch.tensor, session.run(None, {names[i]: given[i].numpy() for i in used}))]


RECORDERS = {
    "trace": lambda model, example, _: torch.jit.trace(model, example, check_trace=False),
    "export": lambda *given: exported(*given).module(),
    "strict export": lambda *given: exported(*given, strict=True).module(),
    "onnx": lambda *given: in_onnxruntime(*given, dynamo=True),
}


def assert_same(found, expected, tolerance=2e-5):
    found, expected = ([x] if torch.is_tensor(x) else list(x) for x in (found, expected))
    torch.testing.assert_close(found, expected, rtol=tolerance, atol=tolerance)


def all_cases(names):
    """One model with every case, since each recording has a fixed cost of seconds."""
    example, other = ([CASES[name][1](n) for name in names] for n in (5, 9))

    def run(*tensors):
        results, first = [], 0
        for name, inputs in zip(names, example, strict=True):
            found = CASES[name][0](*tensors[first : first + len(inputs)])
            results += [found] if isinstance(found, torch.Tensor) else found
            first += len(inputs)
        return tuple(results)

    return Model(run).eval(), sum(example, ()), sum(other, ())


def test_every_case_has_its_stand_in():
    assert set(CASES) <= set(STAND_INS)


@pytest.mark.parametrize("recorder", RECORDERS)
def test_a_recording_is_right_on_other_inputs(recorder):
    names = [name for name in CASES if "export" in recorder or "backward" not in name]
    if recorder == "onnx":  # It is slow, and only translates what "export" has recorded.
        names = [
            "mmcv._ext.roi_align_rotated_forward",
            "groundingdino._C.ms_deform_attn_forward",
            "mmcv._ext.nms",
        ]
    model, example, other = all_cases(names)
    assert_same(RECORDERS[recorder](model, example, other)(*other), model(*other))


@pytest.mark.parametrize("opset", [11, None])
@pytest.mark.parametrize("name", [name for name in CASES if name not in WITHOUT_ONNX])
def test_onnx_by_tracing_is_right_on_other_inputs(name, opset):
    """One at a time, since how this exporter rewrites a write in place depends on the rest of the graph."""
    model, example, other = all_cases([name])
    assert_same(in_onnxruntime(model, example, other, dynamo=False, opset=opset)(*other), model(*other))


def inside_a_function(call):
    class Function(torch.autograd.Function):
        @staticmethod
        def forward(ctx, *tensors):
            return call(*tensors)

    return lambda *tensors: Function.apply(*tensors)


def assert_exports(function, make_inputs, opset=None):
    model, example, other = Model(function), make_inputs(5), make_inputs(9)
    assert_same(in_onnxruntime(model, example, other, dynamo=False, opset=opset)(*other), model(*other))


@pytest.mark.parametrize("name", [name for name in CASES if name not in WITHOUT_ONNX])
def test_onnx_by_tracing_inside_an_autograd_function(name):
    """There this exporter loses writes through views, and takes results in the order they were computed."""
    assert_exports(inside_a_function(CASES[name][0]), CASES[name][1])


def inputs_of(name):
    return CASES[f"mmcv._ext.{name}_forward"][1]


def dcnv3(*settings):
    return inside_a_function(lambda *x: STAND_INS["DCNv3.dcnv3_forward"](*x, *settings, 256))


NEUTRAL = {
    "DCNv3": (dcnv3(1, 1, 1, 1, 0, 0, 1, 1, 1, 4, 1), pixels(4, 2, 1)),
    "RoIAlign": (ops.RoIAlign(1), inputs_of("roi_align")),
    "RiRoIAlign": (lambda *x: ops.riroi_align_rotated(*x, 1, 1, 1, 1), inputs_of("riroi_align_rotated")),
    "DeformRoIPool": (lambda *x: ops.deform_roi_pool(*x, (2, 3), 1, 1, 1), inputs_of("deform_roi_pool")),
    "feature alignment": (
        lambda *x: ops.rotated_feature_align(*x, 1, 1),
        inputs_of("rotated_feature_align"),
    ),
    "CARAFE": (ops.CARAFE(1, 1, 1), lambda n: (maps(n), maps(n)[:, :1])),
    "CARAFE's Function": (
        lambda *x: sys.modules["mmcv.ops.carafe"].CARAFEFunction.apply(*x, 3, 1, 2),
        inputs_of("carafe"),
    ),
    "sigmoid": (
        lambda *x: ops.sigmoid_focal_loss(*x, 1.0, 1.0, None, "none"),
        inputs_of("sigmoid_focal_loss"),
    ),
    "softmax": (
        lambda *x: ops.softmax_focal_loss(*x, 1.0, 1.0, None, "none"),
        inputs_of("softmax_focal_loss"),
    ),
    "NMS": (lambda *x: ops.nms(*x, 0.3, offset=1), scored(upright)),
    "the offsets of a larger level": (
        inside_a_function(
            lambda x, offset, mask, weight: ops.modulated_deform_conv2d(x, offset, mask, weight)
        ),
        lambda n: convolution_inputs(n)[:4],
    ),
}


@pytest.mark.parametrize("name", NEUTRAL)
def test_onnx_by_tracing_with_settings_of_one_and_zero(name):
    """Inside an autograd Function, `* 1` or `+ 0` can crash this exporter."""
    assert_exports(*NEUTRAL[name])


@pytest.mark.parametrize("clockwise", [True, False])
def test_our_own_nms_inside_an_autograd_function(clockwise):
    nms = inside_a_function(lambda *x: rtkernels.nms_rotated(*x, 0.2, clockwise=clockwise))
    assert_exports(nms, scored(boxes))


@pytest.mark.parametrize("opset", [11, 15, 16])
@pytest.mark.parametrize(("aligned", "ratio"), [(True, 0), (True, 2), (False, 0)])
def test_upright_roi_align_in_onnx_down_to_empty_boxes(opset, aligned, ratio):
    def make_inputs(n):
        corners, sides = torch.rand(4 * n, 2) * 40 - 4, torch.rand(4 * n, 2) ** 3 * 30
        sides[0] = 0
        return maps(n), with_image(torch.cat([corners, corners + sides], 1))

    torch.manual_seed(0)
    assert_exports(ops.RoIAlign((2, 3), 0.25, ratio, aligned=aligned), make_inputs, opset)


@pytest.mark.parametrize("loss", [ops.sigmoid_focal_loss, ops.softmax_focal_loss])
def test_weighted_focal_loss_at_the_oldest_opset(loss):
    def make_inputs(n):
        return *inputs_of("softmax_focal_loss")(n), torch.rand(3)

    assert_exports(lambda logits, target, weight: loss(logits, target, 2.0, 0.25, weight), make_inputs, 11)


@pytest.mark.parametrize("dynamo", [True, False])
def test_focal_loss_in_onnx_at_large_logits(dynamo):
    def losses(*given):
        return [
            loss(*given, 1.5, 0.25, None, "none") for loss in (ops.sigmoid_focal_loss, ops.softmax_focal_loss)
        ]

    logits = torch.tensor([0, 12, 17, 30, 90, 200, 1e4])[:, None] * torch.tensor([1, -1, 1])
    inputs = logits, torch.ones(7, dtype=torch.long)
    found = in_onnxruntime(Model(losses).eval(), inputs, inputs, dynamo)(*inputs)
    assert_same(found, losses(*inputs))
    # Every answer is wrong and certain, so the loss is the logit's size times its class's weight.
    assert_same(found[0][3:], logits[3:].abs() * torch.tensor([0.75, 0.25, 0.75]))


@pytest.mark.parametrize("name", sorted(set(STAND_INS) - set(CASES)))
def test_any_other_refuses_by_name(name):
    """If this fails for a stand-in that can be recorded, give it a case in recording_cases.py."""
    example = torch.ones(2), torch.ones(2)
    for record in (torch.jit.trace, torch.export.export, lambda model, inputs: make_fx(model)(*inputs)):
        with pytest.raises(RuntimeError, match=f"{re.escape(name)} cannot be traced or exported"):
            record(Model(STAND_INS[name]), example)


@pytest.mark.parametrize("name", [name for name in CASES if "backward" in name])
def test_torchscript_refuses_backward_functions_by_name(name):
    model, example, _ = all_cases([name])
    with pytest.raises(RuntimeError, match=f"{name.rpartition('.')[2]} cannot be traced"):
        torch.jit.trace(model, example)


def test_an_operator_with_no_onnx_form_refuses_by_name():
    model, example, other = all_cases(["mmcv._ext.roi_align_rotated_backward"])
    with pytest.raises(Exception, match="roi_align_rotated_backward has no ONNX form"):
        in_onnxruntime(model, example, other, dynamo=True)


def test_an_example_without_boxes_freezes_nothing():
    model, other = Model(CASES["nms_rotated"][0]), scored(boxes)(9)
    assert_same(torch.jit.trace(model, scored(boxes)(0))(*other), model(*other))


def test_wrong_level_starts_stop_a_recording_too():
    model, example, _ = all_cases(["groundingdino._C.ms_deform_attn_forward"])
    with pytest.raises(ValueError, match="spatial_shapes"):
        torch.export.export(model, example).module()(*example[:2], example[2] + 1, *example[3:])


def test_a_device_without_kernels_gets_the_reference(monkeypatch):
    model, example, _ = all_cases(list(CASES))
    expected = model(*example)
    for name, module in list(sys.modules.items()):
        if name.startswith("rtkernels.") and "has_kernels" in vars(module):
            monkeypatch.setattr(module, "has_kernels", lambda tensor: False)
    monkeypatch.setattr(rtkernels.torch.shortcut, "ENABLED", False)
    monkeypatch.delattr(rtkernels.ops.declaration.Operator, "run")
    assert_same(model(*example), expected)
