"""Every operator in every ONNX form: right at other sizes, in each runtime, or an error that names it."""

from dataclasses import replace

import onnx
import onnxruntime
import pytest
import torch
from example_calls import as_module, assert_close, every_example, forward_only, one_per_operator, resized
from onnxruntime.transformers.float16 import DEFAULT_OP_BLOCK_LIST, convert_float_to_float16
from runtimes import RUNTIMES

import rtkernels
from rtkernels.verify import verifier
from rtkernels.verify.calls import listed
from rtkernels.verify.records import records

pytestmark = pytest.mark.filterwarnings(
    "ignore::DeprecationWarning", "ignore::FutureWarning", "ignore::torch.jit.TracerWarning"
)

# Any other function must refuse.
WITH_A_FORM = (
    "ms_deform_attn",
    "ms_deform_attn_fused",
    "roi_align_rotated",
    "multi_level_roi_align_rotated",
    "sample",
    "splat",
    "correlate",
    "deform_conv2d",
    "box_iou_rotated",
    "nms_rotated",
)
OLDEST_OPSETS = {"splat": 16}  # before which it must refuse
# From the parser's table of operators for TensorRT 10.15. CumSum and TopK are left out: too restricted.
TENSORRT_TAKES = """
    Abs Add And Cast Ceil Clip Concat Constant ConstantOfShape Cos DeformConv Div Equal Expand Flatten Floor
    Gather Greater Identity Less Loop MatMul Max Min Mod Mul NonZero Not Or Range ReduceMax ReduceProd
    ReduceSum Reshape ScatterElements Shape Sin Size Slice Softmax Sqrt Squeeze Sub Transpose Unsqueeze Where
"""
# The inputs that decide a result's size.
SIZE_INPUTS = {"Range": (0, 1, 2), "Reshape": (1,), "Expand": (1,), "ConstantOfShape": (0,), "Slice": (1, 2)}
PLUGIN = "MultiscaleDeformableAttnPlugin_TRT"


def sizes(case, *counts):
    return [forward_only(resized(case, *pair).call()) for pair in ((17, 19), (18, 23), *counts)]


def then_using_sizes(model):
    """The layers after an operator ask for its result's size, which must not be fixed either."""
    model.register_forward_hook(lambda _, __, out: [x + x.new_zeros(x.shape) for x in listed(out)])
    return model.eval()


def export(first, other, path, form="standard", dynamo=False, opset=None):
    """Sizes in which the two calls differ are dynamic."""
    pairs = list(zip(first.tensors(), other.tensors(), strict=True))
    axes = {
        f"x{n}": [i for i in range(a.dim()) if a.shape[i] != b.shape[i]] for n, (a, b) in enumerate(pairs)
    }
    options = {"input_names": list(axes), "dynamo": dynamo, "opset_version": opset, "verbose": False}
    if dynamo:
        options["dynamic_shapes"] = [
            dict.fromkeys(found, torch.export.Dim.DYNAMIC) for found in axes.values()
        ]
    else:
        options["dynamic_axes"] = {name: {i: f"{name}_{i}" for i in found} for name, found in axes.items()}
    arguments = then_using_sizes(as_module(first)), tuple(first.tensors()), path
    with rtkernels.onnx.export_as(form):
        if first.function not in WITH_A_FORM:
            with pytest.raises(Exception, match=f"{first.function} has no ONNX form"):
                torch.onnx.export(*arguments, **options)
            return None
        if opset and opset < (oldest := OLDEST_OPSETS.get(first.function, 0)):
            with pytest.raises(ValueError, match=f"{first.function} needs ONNX opset {oldest}"):
                torch.onnx.export(*arguments, **options)
            return None
        torch.onnx.export(*arguments, **options)
    onnx.checker.check_model(path, full_check=True)
    return onnx.load(path)


def with_our_library(path):
    options = onnxruntime.SessionOptions()
    options.register_custom_ops_library(rtkernels.onnx.get_onnxruntime_op_path())
    session = onnxruntime.InferenceSession(path, options)
    return lambda feeds: session.run(None, feeds)


def assert_runs(runtime, path, *calls):
    run, names = runtime(path), [x.name for x in onnx.load(path).graph.input]
    for call in calls:
        found = run({name: call.tensors()[int(name[1:])].numpy() for name in names})
        assert_close([torch.tensor(x) for x in found], listed(verifier.oracle(call)))


def all_nodes(graph):
    for node in graph.node:
        yield node
        for attribute in node.attribute:
            yield from all_nodes(attribute.g)


@every_example
@pytest.mark.parametrize(("dynamo", "opset"), [(True, None), (False, 17)])
def test_standard_nodes_in_stock_runtimes(case, dynamo, opset, tmp_path):
    first, other, empty = sizes(case, (0,))
    if model := export(first, other, path := tmp_path / "model.onnx", dynamo=dynamo, opset=opset):
        assert not any(node.domain for node in all_nodes(model.graph))
        assert_runs(RUNTIMES["onnxruntime"], path, other, empty)
        assert_runs(RUNTIMES["openvino"], path, other)


@every_example
@pytest.mark.parametrize(("form", "opset"), [("mmcv", 11), ("mmdeploy", 19)])
def test_custom_nodes_run_in_our_library_and_convert(case, form, opset, tmp_path):
    first, other = sizes(case)
    if export(first, other, path := tmp_path / "model.onnx", form, opset=opset):
        assert_runs(with_our_library, path, other)
        rtkernels.onnx.convert(path, path)
        assert_runs(RUNTIMES["onnxruntime"], path, other)


def inputs_that_decide_sizes(graph):
    """TensorRT's shape tensors: as a network's inputs they must be integers, of a small, fixed shape."""
    needed = set()
    for node in reversed(list(all_nodes(graph))):
        needed.update(node.input[i] for i in (SIZE_INPUTS | {"Loop": (0,)}).get(node.op_type, ()))
        if needed.intersection(node.output) and node.op_type not in ("Shape", "Size", "NonZero"):
            needed.update(node.input)
    return [x for x in graph.input if x.name in needed]


@every_example
def test_tensorrts_form_has_only_what_its_parser_takes(case, tmp_path):
    first, other = sizes(case)
    if not (model := export(first, other, path := tmp_path / "model.onnx", "tensorrt", opset=19)):
        return
    nodes = list(all_nodes(model.graph))
    assert {node.op_type for node in nodes} <= {*TENSORRT_TAKES.split(), PLUGIN}
    assert not any(
        node.op_type == "Cast" and node.attribute[0].i == onnx.TensorProto.DOUBLE for node in nodes
    )
    assert not inputs_that_decide_sizes(model.graph)
    for loop in (node for node in nodes if node.op_type == "Loop"):
        assert len(loop.output) == len(loop.input) - 2  # it stacks nothing
        assert "NonZero" not in {node.op_type for node in all_nodes(loop.attribute[0].g)}
    assert_runs(with_our_library, path, other)


def assert_survives_float16(case, tmp_path, form, dynamo=False, opset=None):
    first, other = sizes(case)
    if not (model := export(first, other, path := tmp_path / "model.onnx", form, dynamo, opset)):
        return
    # ONNX Runtime, which stands in for TensorRT here, cannot add halves in a scatter.
    kept = (
        [*DEFAULT_OP_BLOCK_LIST, "ScatterElements"]
        if (form, first.function) == ("tensorrt", "splat")
        else None
    )
    onnx.save(convert_float_to_float16(model, keep_io_types=True, op_block_list=kept), path)
    rounded = other.map(lambda x: x.half().to(x.dtype))
    feeds = {x.name: rounded.tensors()[int(x.name[1:])].numpy() for x in model.graph.input}
    for found, right in zip(with_our_library(path)(feeds), listed(verifier.oracle(rounded)), strict=True):
        # Coordinates of these sizes are off by up to a hundredth of a pixel, on maps of white noise.
        bound = 0.02 * right.abs().max().item() if right.is_floating_point() else 0
        torch.testing.assert_close(torch.tensor(found).to(right.dtype), right, rtol=0, atol=bound)


@every_example
@pytest.mark.parametrize(
    ("form", "opset"), [("standard", 11), ("no-loop", 17), ("mmdeploy", 17), ("tensorrt", 19)]
)
def test_every_form_survives_a_conversion_to_float16(case, form, opset, tmp_path):
    assert_survives_float16(case, tmp_path, form, opset=opset)


@one_per_operator
def test_the_default_exporters_file_survives_it_too(case, tmp_path):
    assert_survives_float16(case, tmp_path, "standard", dynamo=True)


def one_of_each(name):
    """The record's float32 cases, one for each way to call the operator."""
    cases = [replace(case, misaligned=False) for case in records()[name].cases if case.dtype == torch.float32]
    return {str(case.call()) + case.placement: case for case in cases if case.adapt is None}.values()


@pytest.mark.parametrize("case", [*one_of_each("sample"), *one_of_each("deform_conv")], ids=str)
def test_the_gathers_reach_every_branch(case, tmp_path):
    call = forward_only(case.call())
    export(call, call, path := tmp_path / "model.onnx", opset=18)
    assert_runs(RUNTIMES["onnxruntime"], path, call)
