"""`torch.onnx.export` of every form, by both exporters, run at sizes other than the traced ones."""

import subprocess
import sys

import numpy as np
import onnx
import pytest
import torch
from onnx_cases import all_nodes, assert_close, oracle, random_rois, session

import rtkernels
import rtkernels.onnx

pytestmark = pytest.mark.filterwarnings(
    "ignore::DeprecationWarning", "ignore::FutureWarning", "ignore::torch.jit.TracerWarning"
)

HEADS, CHANNELS, POINTS = 2, 4, 3


def make_inputs(batch=2, queries=5, boxes=6, fine=(9, 11), coarse=(4, 7)):
    rng = np.random.default_rng(queries)
    arrays = {
        "fine": rng.normal(size=(batch, HEADS * CHANNELS, *fine)),
        "coarse": rng.normal(size=(batch, HEADS * CHANNELS, *coarse)),
        "locations": rng.uniform(-0.3, 1.3, (batch, queries, HEADS, 2, POINTS, 2)),
        "weights": rng.random((batch, queries, HEADS, 2, POINTS)),
        "reference": rng.random((batch, queries, 2, 4)),
        "rois": random_rois(rng, boxes, batch, extent=24),
    }
    return {name: torch.tensor(array, dtype=torch.float32) for name, array in arrays.items()}


DYNAMIC_AXES = {
    **dict.fromkeys(["fine", "coarse"], (0, 2, 3)),
    **dict.fromkeys(["locations", "weights", "reference"], (0, 1)),
    "rois": (0,),
}
OTHER_SIZES = [
    {"batch": 3, "queries": 19, "boxes": 41, "fine": (14, 6), "coarse": (5, 2)},
    {"batch": 1, "queries": 1, "boxes": 1, "coarse": (1, 1)},
    {"queries": 0, "boxes": 0},
]


class Forms(torch.nn.Module):
    """The named calls, with level sizes taken from the maps as detectors take them."""

    def __init__(self, *names):
        super().__init__()
        self.names = names

    def forward(self, fine, coarse, locations, weights, reference, rois):
        maps = [fine, coarse]
        planes = [level.flatten(2).transpose(1, 2) for level in maps]
        value = torch.stack(torch.cat(planes, 1).split(CHANNELS, 2), 2)
        shapes = [(level.shape[2], level.shape[3]) for level in maps]

        def join(per_level):
            return torch.cat([per_level[:, :, :, 0], per_level[:, :, :, 1]], 3)

        def uneven(method):
            samples = join(locations), join(weights)
            return rtkernels.ms_deform_attn(value, shapes, *samples, points_per_level=[4, 2], method=method)

        def fused(size):
            return rtkernels.ms_deform_attn_fused(
                value, shapes, reference[..., :size], locations, join(weights)
            )

        calls = {
            "plain": lambda: rtkernels.ms_deform_attn(value, shapes, locations, weights),
            "uneven": lambda: uneven("bilinear"),
            "discrete": lambda: uneven("discrete"),
            "fused-points": lambda: fused(2),
            "fused-boxes": lambda: fused(4),
            "roi": lambda: rtkernels.roi_align_rotated(fine, rois, (2, 5), 0.5),
            "pyramid": lambda: rtkernels.multi_level_roi_align_rotated(
                maps, rois, (3, 2), [0.5, 0.25], 2, False, True, finest_scale=3
            ),
        }
        return [calls[name]() for name in self.names or calls]


def export(model, inputs, path, dynamic_axes, dynamo, **options):
    if dynamo:
        dynamic = torch.export.Dim.DYNAMIC
        options["dynamic_shapes"] = [dict.fromkeys(dynamic_axes.get(name, ()), dynamic) for name in inputs]
    else:
        options["dynamic_axes"] = {
            name: {i: f"{name}{i}" for i in axes} for name, axes in dynamic_axes.items()
        }
    arguments = tuple(inputs.values())
    torch.onnx.export(
        model.eval(), arguments, path, input_names=list(inputs), dynamo=dynamo, verbose=False, **options
    )
    onnx.checker.check_model(path, full_check=True)
    return {(node.domain, node.op_type) for node in all_nodes(onnx.load(path).graph)}


def assert_same_results(runner, model, inputs):
    results = runner.run(None, {info.name: inputs[info.name].numpy() for info in runner.get_inputs()})
    wide = [x.double() if x.is_floating_point() else x for x in inputs.values()]
    with rtkernels.backend("reference"), torch.no_grad():
        expected = model.double()(*wide)
    for result, truth in zip(results, expected, strict=True):
        assert_close(result, truth.numpy())


def assert_dynamic(runner, model):
    for sizes in OTHER_SIZES:
        assert_same_results(runner, model, make_inputs(**sizes))


@pytest.mark.parametrize(("dynamo", "opset"), [(True, None), (False, None), (False, 11)])
def test_a_plain_export_is_standard_and_dynamic(tmp_path, capfd, dynamo, opset):
    path = tmp_path / "model.onnx"
    kinds = export(Forms(), make_inputs(), path, DYNAMIC_AXES, dynamo, opset_version=opset)
    assert {domain for domain, _ in kinds} == {""}
    assert ("", "Loop") in kinds
    assert_dynamic(session(path), Forms())
    assert "rtkernels" not in capfd.readouterr().err  # no warning about our nodes from exporter or runtime


@pytest.mark.parametrize(("dynamo", "names"), [(True, ("discrete", "pyramid")), (False, ())])
def test_without_loop(tmp_path, dynamo, names):
    path, model = tmp_path / "model.onnx", Forms(*names)
    with rtkernels.onnx.export_as("no-loop"):
        kinds = export(model, make_inputs(), path, DYNAMIC_AXES, dynamo)
    assert not {(domain, kind) for domain, kind in kinds if domain or kind in ("Loop", "If", "Scan")}
    assert_dynamic(session(path), model)


@pytest.mark.parametrize(("dynamo", "form"), [(True, "mmcv"), (False, "mmdeploy")])
def test_custom_nodes_run_natively_and_convert(tmp_path, dynamo, form):
    path = tmp_path / "model.onnx"
    with rtkernels.onnx.export_as(form):
        kinds = export(Forms(), make_inputs(), path, DYNAMIC_AXES, dynamo)
    custom = {(form, "MMCVRoIAlignRotated"), ("mmdeploy", "MMCVMultiScaleDeformableAttention")}
    assert {(domain, kind) for domain, kind in kinds if domain} == custom
    assert_dynamic(session(path, native=True), Forms())
    assert rtkernels.onnx.convert(path, path) == 7
    assert_dynamic(session(path), Forms())


@pytest.mark.parametrize("dynamo", [True, False])
def test_fixed_sizes_in_float64(tmp_path, dynamo):
    """With every size known, the exporters fold much of our graph into constants."""
    model, inputs = Forms("uneven", "fused-boxes", "roi"), {k: x.double() for k, x in make_inputs().items()}
    export(model, inputs, tmp_path / "model.onnx", {}, dynamo)
    assert_same_results(session(tmp_path / "model.onnx"), model, inputs)


class Layers(torch.nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.attention = rtkernels.MultiScaleDeformableAttention(8, HEADS, 2, POINTS, batch_first=True)
        for weight in self.attention.parameters():
            torch.nn.init.normal_(weight, std=0.3)
        self.pool = rtkernels.RoIAlignRotated((2, 3), 0.5, 2)
        self.head = torch.nn.Linear(3, 2)

    def forward(self, query, value, reference, shapes, fine, rois):
        attended = self.attention(query, value=value, reference_points=reference, spatial_shapes=shapes)
        return attended, self.head(self.pool(fine, rois))


def layer_inputs(**sizes):
    given = make_inputs(**sizes)
    maps = given["fine"], given["coarse"]
    return {
        "query": given["reference"].flatten(2) - 0.5,
        "value": torch.cat([level.flatten(2) for level in maps], 2).transpose(1, 2).contiguous(),
        "reference": given["reference"],
        "shapes": torch.tensor([level.shape[2:] for level in maps]),
        "fine": given["fine"],
        "rois": given["rois"],
    }


@pytest.mark.parametrize("dynamo", [True, False])
def test_modules_with_level_sizes_as_an_input(tmp_path, dynamo):
    path = tmp_path / "model.onnx"
    axes = {**dict.fromkeys(["query", "value", "reference"], (0, 1)), "fine": (0, 2, 3), "rois": (0,)}
    export(Layers(), layer_inputs(), path, axes, dynamo)
    runner = session(path)
    for sizes in OTHER_SIZES:
        assert_same_results(runner, Layers().eval(), layer_inputs(**sizes))
    with pytest.raises(Exception, match="Gather"):
        runner.run(None, {name: x.numpy() + (name == "shapes") for name, x in layer_inputs().items()})


class Sampler(torch.nn.Module):
    def __init__(self, method="bilinear"):
        super().__init__()
        self.method = method

    def forward(self, value, locations, weights):
        return rtkernels.ms_deform_attn(value, [(300, 2), (2, 1)], locations, weights, method=self.method)


def sampler_inputs(dtype=torch.float32):
    given = make_inputs()
    value = torch.randn(2, 602, HEADS, CHANNELS, generator=torch.Generator().manual_seed(0))
    return {"value": value.to(dtype), "locations": given["locations"], "weights": given["weights"]}


def test_a_ready_made_program_with_half_values_keeps_its_coordinates_wide(tmp_path):
    inputs = sampler_inputs(torch.float16)
    program = torch.export.export(Sampler(), tuple(inputs.values()))
    torch.onnx.export(program, (), tmp_path / "model.onnx", verbose=False, optimize=False, opset_version=21)
    (result,) = session(tmp_path / "model.onnx").run(None, {name: x.numpy() for name, x in inputs.items()})
    assert result.dtype == np.float16
    assert_close(result, oracle(Sampler(), *inputs.values()))


def test_discrete_locations_that_are_not_finite_are_outside(tmp_path):
    inputs, model = sampler_inputs(), Sampler("discrete")
    export(model, inputs, tmp_path / "model.onnx", {}, dynamo=False)
    inputs["locations"].view(-1)[::9][:5] = torch.tensor([np.nan, np.inf, -np.inf, 3e38, -1e20])
    (result,) = session(tmp_path / "model.onnx").run(None, {name: x.numpy() for name, x in inputs.items()})
    assert_close(result, oracle(model, *inputs.values()))


class Convolution(torch.nn.Module):
    def forward(self, input, offset, weight):
        return [rtkernels.deform_conv2d(input, offset, weight, padding=1)]


@pytest.mark.parametrize("opset", [18, 19])
def test_offsets_that_are_not_finite_read_nothing(tmp_path, opset):
    torch.manual_seed(0)
    inputs = {
        "input": torch.randn(1, 2, 5, 6),
        "offset": torch.randn(1, 18, 5, 6),
        "weight": torch.randn(3, 2, 3, 3),
    }
    export(Convolution(), inputs, tmp_path / "model.onnx", {}, dynamo=False, opset_version=opset)
    inputs["offset"].view(-1)[::37][:5] = torch.tensor([np.nan, np.inf, -np.inf, 3e38, -1e20])
    assert_same_results(session(tmp_path / "model.onnx"), Convolution(), inputs)


class AtAThird(torch.nn.Module):
    def forward(self, fine, rois):
        return [
            rtkernels.multi_level_roi_align_rotated(
                [fine, fine], rois, 2, [1 / 3, 1 / 7], 2, finest_scale=3.3
            )
        ]


@pytest.mark.parametrize("dynamo", [True, False])
def test_a_float64_model_keeps_its_scales_unrounded(tmp_path, dynamo):
    inputs = {name: make_inputs()[name].double() for name in ("fine", "rois")}
    export(AtAThird(), inputs, tmp_path / "model.onnx", {}, dynamo)
    assert_same_results(session(tmp_path / "model.onnx"), AtAThird(), inputs)


class OneLevel(torch.nn.Module):
    def forward(self, fine, locations, weights):
        value = torch.stack(fine.flatten(2).transpose(1, 2).split(CHANNELS, 2), 2)
        return [rtkernels.ms_deform_attn(value, [(fine.shape[2], fine.shape[3])], locations, weights)]


def one_level_inputs(**sizes):
    given = make_inputs(**sizes)
    return {"fine": given["fine"]} | {
        name: given[name][:, :, :, :1].clone() for name in ("locations", "weights")
    }


@pytest.mark.parametrize("dynamo", [True, False])
def test_one_level_with_few_points_takes_grid_sample(tmp_path, dynamo):
    path, inputs = tmp_path / "model.onnx", one_level_inputs()
    assert ("", "GridSample") in export(
        OneLevel(), inputs, path, {x: DYNAMIC_AXES[x] for x in inputs}, dynamo
    )
    inputs["locations"].view(-1)[::9][:5] = torch.tensor([np.nan, np.inf, -np.inf, 3e38, -1e20])
    inputs["fine"][0, 0, 0, 0] = np.nan
    runner = session(path)
    for given in (inputs, *(one_level_inputs(**sizes) for sizes in OTHER_SIZES)):
        assert_same_results(runner, OneLevel(), given)


def test_tensorrts_plugin_gets_the_types_and_shapes_that_its_source_asserts(tmp_path):
    path, inputs = tmp_path / "model.onnx", sampler_inputs(torch.float16)
    with rtkernels.onnx.export_as("tensorrt"):
        export(Sampler(), inputs, path, {}, dynamo=True)
    model = onnx.load(path)
    (node,) = (node for node in model.graph.node if node.domain)
    assert node.op_type == "MultiscaleDeformableAttnPlugin_TRT"
    assert {a.name: a.s for a in node.attribute} == {"plugin_version": b"2", "plugin_namespace": b""}
    model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in (*node.input, *node.output))
    result, *around = session(model, native=True).run(None, {name: x.numpy() for name, x in inputs.items()})
    assert_close(result, oracle(Sampler(), *inputs.values()))
    assert [(x.dtype.name, x.shape) for x in around] == [
        ("float32", (2, 602, HEADS, CHANNELS)),
        ("int32", (2, 2)),
        ("int32", (2,)),
        ("float32", (2, 5, HEADS, 2, POINTS, 2)),
        ("float32", (2, 5, HEADS, 2, POINTS)),
        ("float32", (2, 5, HEADS, CHANNELS)),
    ]


FIRST_CALL_IS_THE_EXPORT = """
import sys
import torch, rtkernels

class Pool(torch.nn.Module):
    def forward(self, features, rois):
        return rtkernels.roi_align_rotated(features, rois, 2, sampling_ratio=1)

torch.onnx.export(Pool().eval(), (torch.ones(1, 1, 4, 4), torch.zeros(1, 6)), sys.argv[1], verbose=False)
"""


def test_export_in_a_fresh_process_needs_no_preparation(tmp_path):
    subprocess.run([sys.executable, "-c", FIRST_CALL_IS_THE_EXPORT, tmp_path / "model.onnx"], check=True)
    feeds = {
        "features": np.arange(16, dtype="float32").reshape(1, 1, 4, 4),
        "rois": np.float32([[0, 2, 2, 2, 2, 0]]),
    }
    assert session(tmp_path / "model.onnx").run(None, feeds)[0].ravel().tolist() == [5, 6, 9, 10]


class CopyThenWriteThroughAView(torch.nn.Module):
    def forward(self, x):
        y = torch.empty_like(x)
        y.copy_(x)
        y.view(-1).mul_(2)
        return y


def test_a_model_without_our_operators_is_refused_as_torch_refuses_it(tmp_path):
    """With a rule for `aten::copy`, the file would be written, and would lack the doubling."""
    export(Sampler(), sampler_inputs(), tmp_path / "ours.onnx", {}, dynamo=False)
    with pytest.raises(RuntimeError, match="aten::copy"):
        export(
            CopyThenWriteThroughAView(), {"x": torch.ones(3, 4)}, tmp_path / "other.onnx", {}, dynamo=False
        )


def test_an_unknown_form_is_refused():
    with pytest.raises(ValueError, match=r"'coreml'.*'no-loop'"), rtkernels.onnx.export_as("coreml"):
        pass
    with pytest.raises(ValueError, match=r"'mmcv'.*'no-loop'"):
        rtkernels.onnx.convert("in.onnx", "out.onnx", form="mmcv")
