"""`rtkernels convert` on whole files: where nodes and weights can be, and what can be wrong."""

import shutil

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper
from onnx_cases import all_nodes, assert_close, attention_case, roi_case, session

import rtkernels.onnx
from rtkernels.cli import main


@pytest.fixture
def source(tmp_path):
    (tmp_path / "in").mkdir()
    return tmp_path / "in" / "model.onnx"


@pytest.fixture
def target(tmp_path):
    (tmp_path / "out").mkdir()
    return tmp_path / "out" / "model.onnx"


@pytest.fixture
def refused(source, target, capsys):
    """Runs the command, which must fail in one line and leave the folder of OUT as it was."""

    def refused(*words):
        target.write_bytes(b"earlier")
        assert main(["convert", str(source), str(target)]) == 1
        assert [path.read_bytes() for path in target.parent.iterdir()] == [b"earlier"]
        message = capsys.readouterr().err
        assert message.count("\n") == 1
        for word in words:
            assert word in message

    return refused


def convert_and_run(model, source, target, feeds):
    onnx.save(model, source)
    rtkernels.onnx.convert(source, target)
    return session(target).run(None, feeds)[0]


def renamed(node, output, first_input=None):
    copy = onnx.NodeProto()
    copy.CopyFrom(node)
    copy.name = copy.output[0] = output
    copy.input[0] = first_input or copy.input[0]
    return copy


def branch(name, *nodes):
    return helper.make_graph(nodes, name, [], [helper.make_empty_tensor_value_info(nodes[-1].output[0])])


def constant(name, array):
    return helper.make_node("Constant", [], [name], value=numpy_helper.from_array(np.asarray(array)))


@pytest.mark.parametrize(("flags", "loops"), [([], True), (["--no-loop"], False)])
def test_command_keeps_the_opset_and_the_rest_of_the_model(source, target, capsys, flags, loops):
    case = roi_case()
    relu = helper.make_node("Relu", ["pooled"], ["out"], "mine")
    model = case.model(11, [renamed(case.node, "pooled"), relu])
    helper.set_model_props(model, {"classes": "ship,plane"})
    onnx.save(model, source)
    assert main(["convert", *flags, str(source), str(target)]) == 0
    assert "1 custom node replaced" in capsys.readouterr().out
    result = onnx.load(target)
    assert (result.graph.node[-1], result.graph.input) == (relu, model.graph.input)
    assert (result.metadata_props, result.opset_import[0].version) == (model.metadata_props, 11)
    assert any(node.op_type == "Loop" for node in all_nodes(result.graph)) == loops
    assert_close(session(target).run(None, case.feeds)[0], np.maximum(case.expected(), 0))


def test_a_model_without_custom_nodes_is_copied(source, target):
    model = roi_case().model(nodes=[helper.make_node("Relu", ["features"], ["out"])])
    onnx.save(model, source)
    assert rtkernels.onnx.convert(source, target) == 0
    assert onnx.load(target) == model


def test_opset_9_is_raised(source, target):
    case = roi_case()
    clip = helper.make_node("Clip", ["pooled"], ["out"], min=0.0, max=0.1)
    model = case.model(9, [renamed(case.node, "pooled"), clip])
    assert_close(convert_and_run(model, source, target, case.feeds), case.expected().clip(0, 0.1))


def test_nodes_in_nested_subgraphs(source, target):
    case, other = roi_case(dtype="float64"), roi_case(dtype="float64", clockwise=1)
    inner = helper.make_node(
        "If",
        ["no"],
        ["chosen"],
        then_branch=branch("a", renamed(case.node, "pooled")),
        else_branch=branch(
            "b", helper.make_node("Neg", ["features"], ["x"]), renamed(other.node, "pooled", "x")
        ),
    )
    outer = helper.make_node(
        "If",
        ["yes"],
        ["out"],
        then_branch=branch("c", inner),
        else_branch=branch("d", renamed(case.node, "p")),
    )
    model = case.model(11, [helper.make_node("Not", ["yes"], ["no"]), outer])
    model.graph.input.append(helper.make_tensor_value_info("yes", TensorProto.BOOL, []))
    feeds = case.feeds | {"yes": np.array(True)}
    assert_close(convert_and_run(model, source, target, feeds), -other.expected())


def test_a_node_in_a_function_takes_the_callers_attributes(source, target):
    case = roi_case(sampling_ratio=2)
    inner = roi_case(sampling_ratio=None).node
    inner.attribute.append(helper.make_attribute_ref("sampling_ratio", onnx.AttributeProto.INT))
    inner.attribute[-1].ref_attr_name = "ratio"
    model = case.model(nodes=[helper.make_node("Head", list(case.feeds), ["out"], domain="mine", ratio=2)])
    function = helper.make_function(
        "mine", "Head", inner.input, ["out"], [inner], model.opset_import, ["ratio"]
    )
    model.functions.append(function)
    model.opset_import.add(domain="mine", version=1)
    assert_close(convert_and_run(model, source, target, case.feeds), case.expected())


def test_types_are_followed_through_a_chain_of_custom_nodes(source, target):
    case = attention_case(queries=26, dtype="float64")
    nodes = [
        renamed(case.node, "first"),
        helper.make_node("Shape", ["value"], ["shape"]),
        helper.make_node("Reshape", ["first", "shape"], ["again"]),
        renamed(case.node, "out", "again"),
    ]
    result = convert_and_run(case.model(11, nodes), source, target, case.feeds)
    case.feeds["value"] = case.expected().reshape(case.feeds["value"].shape)
    assert_close(result, case.expected())


def test_converting_twice_keeps_names_apart(source, target):
    case = roi_case()
    onnx.save(case.model(nodes=[renamed(case.node, "out")]), source)
    rtkernels.onnx.convert(source, source)
    model = onnx.load(source)
    model.graph.node.append(renamed(case.node, "second"))
    model.graph.output[0].name = "second"
    model.opset_import.add(domain="mmcv", version=1)
    assert_close(convert_and_run(model, source, target, case.feeds), case.expected())


def save_with_external_weights(source, factor=2.0):
    """Weights as an initializer and as a Constant; returns the feeds and the expected output."""
    case = roi_case()
    shape = case.feeds["features"].shape
    nodes = [
        constant("minus", np.full(shape, -1, "float32")),
        helper.make_node("Mul", ["features", "gain"], ["scaled"]),
        helper.make_node("Mul", ["scaled", "minus"], ["negated"]),
        renamed(case.node, "out", "negated"),
    ]
    model = case.model(11, nodes, [numpy_helper.from_array(np.full(shape, factor, "float32"), "gain")])
    (source.parent / "model.onnx.data").unlink(missing_ok=True)
    onnx.save(model, source, save_as_external_data=True, location="model.onnx.data", convert_attribute=True)
    return case.feeds, -factor * case.expected()


def test_external_weights_go_with_the_result(source, target):
    feeds, expected = save_with_external_weights(source)
    for _ in range(2):
        rtkernels.onnx.convert(source, target)
    shutil.rmtree(source.parent)
    assert sorted(path.name for path in target.parent.iterdir()) == ["model.onnx", "model.onnx.data"]
    assert_close(session(target).run(None, feeds)[0], expected)


def test_weights_of_another_model_are_not_overwritten(source, target):
    feeds, earlier = save_with_external_weights(source, 3.0)
    rtkernels.onnx.convert(source, target)
    kept = target.rename(target.with_name("kept.onnx"))
    _, later = save_with_external_weights(source, 5.0)
    rtkernels.onnx.convert(source, target)
    assert_close(session(kept).run(None, feeds)[0], earlier)
    assert_close(session(target).run(None, feeds)[0], later)


def test_in_place_with_external_weights(source):
    feeds, expected = save_with_external_weights(source)
    rtkernels.onnx.convert(source, source)
    assert_close(session(source).run(None, feeds)[0], expected)


@pytest.mark.parametrize("link", [None, pytest.param("symlink_to", marks=pytest.mark.posix), "hardlink_to"])
def test_the_sources_weights_are_refused_as_the_target(source, target, capsys, link):
    save_with_external_weights(source)
    weights = source.with_name("model.onnx.data")
    before = weights.read_bytes()
    if link:
        getattr(target, link)(weights)
    assert main(["convert", str(source), str(target if link else weights)]) == 1
    assert "would destroy the weights file 'model.onnx.data'" in capsys.readouterr().err
    assert weights.read_bytes() == before and len(list(source.parent.iterdir())) == 2


@pytest.mark.posix
def test_a_private_model_stays_private_and_so_do_its_weights(source, target):
    save_with_external_weights(source)
    target.touch(0o600)
    rtkernels.onnx.convert(source, target)
    rtkernels.onnx.convert(target, target)
    assert [path.stat().st_mode & 0o777 for path in target.parent.iterdir()] == [0o600] * 2


@pytest.mark.posix
@pytest.mark.parametrize("weights_beside_the_link", [False, True])
def test_a_link_is_converted_in_place_and_opens_by_both_names(source, target, weights_beside_the_link):
    feeds, expected = save_with_external_weights(source)
    target.symlink_to("../in/model.onnx")
    if weights_beside_the_link:
        source.with_name("model.onnx.data").rename(target.with_name("model.onnx.data"))
    assert rtkernels.onnx.convert(target, target) == 1
    assert target.is_symlink()
    for name in (source, target):
        assert_close(session(name).run(None, feeds)[0], expected)


def test_missing_or_short_weights(source, refused):
    save_with_external_weights(source)
    weights = source.with_name("model.onnx.data")
    weights.write_bytes(weights.read_bytes()[:-1])
    refused(str(source), "model.onnx.data", "cut short")
    weights.unlink()
    refused(str(source), "model.onnx.data", "missing")


def test_weights_outside_the_folder(source, refused):
    save_with_external_weights(source)
    model = onnx.load(source, load_external_data=False)
    model.graph.initializer[0].external_data[0].value = "../in/model.onnx.data"
    source.write_bytes(model.SerializeToString())
    refused("outside the model's folder")


@pytest.mark.parametrize("content", [b"", b"not a model", roi_case().model().SerializeToString()[:150]])
def test_a_damaged_file_is_named(source, refused, content):
    source.write_bytes(content)
    refused(str(source), "damaged")


def test_random_damage_is_converted_or_named(source, target):
    save_with_external_weights(source)
    whole, rng, messages = source.read_bytes(), np.random.default_rng(0), []
    for position in rng.integers(len(whole), size=100):
        source.write_bytes(whole[:position] + rng.bytes(1) + whole[position + 1 :])
        try:
            rtkernels.onnx.convert(source, target)
        except ValueError as error:
            messages.append(str(error))
    assert len(messages) > 50
    assert all(str(source) in message for message in messages)


def test_weights_of_the_wrong_length_are_named(source, refused):
    gain = numpy_helper.from_array(np.ones(1000, "float32"), "gain")
    gain.raw_data = gain.raw_data[:-4]
    onnx.save(roi_case().model(initializers=[gain]), source)
    refused("'gain' has 3996 bytes; expected 4000")


def test_a_missing_file_is_named(source, refused):
    refused(repr(str(source)), "No such file")


def test_a_graph_with_a_loose_end_is_named(source, refused):
    case = roi_case()
    onnx.save(case.model(nodes=[renamed(case.node, "out", "nowhere")]), source)
    refused(str(source), "damaged", "nowhere")


@pytest.mark.parametrize(
    ("attributes", "word"),
    [
        ({"aligned": None}, "aligned"),
        ({"output_width": "7"}, "output_width"),
        ({"output_height": -1}, "-1"),
        ({"spatial_scale": float("nan")}, "spatial_scale"),
    ],
)
def test_a_bad_attribute_is_named(source, refused, attributes, word):
    onnx.save(roi_case(**attributes).model(), source)
    refused("mmcv::MMCVRoIAlignRotated", "'pool'", word)


def test_a_missing_input_is_named(source, refused):
    case = attention_case()
    del case.node.input[2]
    onnx.save(case.model(), source)
    refused("'attend'", "5 inputs")


@pytest.mark.parametrize("domain", ["mmcv", ""])
def test_an_unknown_node_is_named_or_kept(source, target, refused, domain):
    case = roi_case()
    unknown = helper.make_node("MMCVCornerPool", ["pooled"], ["corner"], "corners", domain=domain)
    wrapped = helper.make_node(
        "If", ["yes"], ["out"], then_branch=branch("a", unknown), else_branch=branch("b", unknown)
    )
    onnx.save(case.model(nodes=[constant("yes", True), renamed(case.node, "pooled"), wrapped]), source)
    refused("MMCVCornerPool", "'corners'", "--keep-unknown")
    assert main(["convert", "--keep-unknown", str(source), str(target)]) == 0
    kinds = {node.op_type for node in all_nodes(onnx.load(target).graph)}
    assert {kind for kind in kinds if kind.startswith("MMCV")} == {"MMCVCornerPool"}


def test_a_full_disk_leaves_nothing_behind(source, refused, monkeypatch):
    save_with_external_weights(source)
    flushes = iter([None])

    def flush(_file):
        if next(flushes, "full"):
            raise OSError(28, "No space left on device")

    monkeypatch.setattr("os.fsync", flush)
    refused("No space left")


def test_a_target_that_cannot_be_a_file(source, target):
    onnx.save(roi_case().model(), source)
    with pytest.raises(ValueError, match="it is a folder"):
        rtkernels.onnx.convert(source, target.parent)
    with pytest.raises(ValueError, match="folder does not exist"):
        rtkernels.onnx.convert(source, target / "deeper.onnx")


def test_integer_features_are_refused(source, refused):
    model = roi_case().model()
    model.graph.input[0].type.tensor_type.elem_type = TensorProto.INT32
    onnx.save(model, source)
    refused("'pool'", "int32")
