"""The registered operators under torch's own machinery."""

import io
import math
import sys
import types

import pytest
import torch
from commands import execute_python
from oracle import (
    LEVELS,
    assert_close,
    assert_identical,
    attend,
    attend_fused,
    attention_inputs,
    expected_from,
    fused_inputs,
    pool,
    roi_inputs,
    with_gradients,
)
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx

import rtkernels
import rtkernels.ext
import rtkernels.torch
from rtkernels.arrays.untraced import untraced
from rtkernels.torch.references import REFERENCES
from rtkernels.torch.shortcut import plain_layout

hardware = pytest.mark.parametrize(
    "backend", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)], indirect=True
)


class Everything(torch.nn.Module):
    def forward(self, fine, coarse, points, offsets, logits, rois):
        levels = [fine.shape[2:], coarse.shape[2:]]
        value = torch.cat([fine.flatten(2), coarse.flatten(2)], 2).transpose(1, 2).unflatten(2, (2, 32))
        results = [
            attend_fused(value, points, offsets, logits, levels=levels),
            attend(value, offsets.sigmoid(), logits.view(offsets.shape[:5]), levels),
            pool(fine, rois),
            rtkernels.multi_level_roi_align_rotated([fine, coarse], rois, 2, [1, 0.5], finest_scale=2),
        ]
        return torch.cat([result.flatten() for result in results])


def everything_inputs(device, images, levels, queries, boxes):
    maps = [torch.randn(images, 64, *size, device=device) for size in levels]
    return [
        *maps,
        *fused_inputs(device, images=images, queries=queries)[1:],
        roi_inputs(device, boxes, images=images)[1],
    ]


@hardware
def test_compile_whole_with_dynamic_shapes(device):
    compiled = torch.compile(Everything(), fullgraph=True, dynamic=True)
    first = everything_inputs(device, 3, [(7, 9), (5, 13)], 11, 10)
    assert_close(with_gradients(compiled, first), expected_from(Everything(), first))
    other = everything_inputs(device, 4, [(8, 6), (3, 5)], 14, 9)
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_close(with_gradients(compiled, other), expected_from(Everything(), other))


def test_a_compiled_function_follows_the_backend():
    routes = []

    def spy(graph, _):
        routes.extend(node.args[-1] for node in graph.graph.nodes if "rtkernels" in str(node.target))
        return graph

    compiled, inputs = torch.compile(attend, fullgraph=True, backend=spy), attention_inputs()
    compiled(*inputs)
    with rtkernels.backend("emulator"):
        compiled(*inputs)
    assert routes == ["auto", "emulator"]


def test_numpy_and_extension_calls_are_not_traced_into():
    def function(features, rois):
        out = features.new_empty(6, 8, 3, 2)
        rtkernels.ext.roi_align_rotated_forward(features * 2, rois, out, 3, 2, 1.0, 0, True, False)
        return out + torch.from_numpy(pool(features.numpy(), rois.numpy()))

    inputs, traced = roi_inputs(), []
    compiled = torch.compile(function, backend=lambda graph, _: traced.append(graph) or graph)
    assert_close([compiled(*inputs)], [3 * pool(*inputs)])
    assert not any(
        "rtkernels/ops" in (node.stack_trace or "") for graph in traced for node in graph.graph.nodes
    )


def test_compiling_around_a_numpy_call_does_not_walk_the_loaded_modules(monkeypatch):
    """Looking at a lazy module can import another, and so break the walk."""

    class Lazy(types.ModuleType):
        def __getattribute__(self, name):
            monkeypatch.setitem(sys.modules, f"loaded_late_{len(sys.modules)}", math)
            return super().__getattribute__(name)

    monkeypatch.setitem(sys.modules, "lazy_module", Lazy("lazy_module"))
    function = untraced(lambda x: x + 1)
    assert torch.compile(lambda x: function(x * 2), backend="eager")(torch.ones(1)) == 3


def test_the_shortcut_steps_aside_for_whatever_needs_the_dispatcher():
    value, *samples = attention_inputs()
    expected = attend(value, *samples)
    assert plain_layout("ms_deform_attn", [value, *samples])  # a second time, so that a guard now answers
    assert_identical([attend(torch._neg_view(-value), *samples)], [expected])
    assert not attend(torch._efficientzerotensor(value.shape), *samples).any()
    assert_identical(
        torch.vmap(lambda v: attend(v, *samples))(torch.stack([value, -value])), [expected, -expected]
    )
    assert "rtkernels.ms_deform_attn" in make_fx(lambda v: attend(v, *samples))(value).code
    with FakeTensorMode(allow_non_fake_inputs=True):
        assert isinstance(attend(value, *samples), FakeTensor)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        attend(value, *samples)
    assert "rtkernels::ms_deform_attn" in [event.name for event in profile.events()]


@pytest.mark.parametrize("strict", [False, True])
def test_export_keeps_sizes_dynamic_and_can_be_saved(strict):
    free, (images, queries, boxes) = torch.export.Dim.DYNAMIC, torch.export.dims("images", "queries", "boxes")
    shapes = [{0: images, 2: free, 3: free}] * 2 + [{0: images, 1: queries}] * 3 + [{0: boxes}]
    inputs = tuple(everything_inputs("cpu", 3, [(7, 9), (5, 13)], 11, 10))
    file = io.BytesIO()
    torch.export.save(torch.export.export(Everything(), inputs, dynamic_shapes=shapes, strict=strict), file)
    file.seek(0)
    other = everything_inputs("cpu", 2, [(8, 6), (3, 5)], 14, 0)
    assert_identical([torch.export.load(file).module()(*other)], [Everything()(*other)])


def test_output_size_may_change_under_fullgraph():
    features, rois = roi_inputs()
    compiled = torch.compile(rtkernels.roi_align_rotated, fullgraph=True, backend="aot_eager")
    for size, scale, ratio in [(7, 1.0, 1), (14, 0.5, 2), (3, 0.25, 3), ((2, 5), 1.0, 0), ((4, 3), 1.0, 0)]:
        settings = size, scale, ratio
        assert_identical([compiled(features, rois, *settings)], [pool(features, rois, *settings)])


@pytest.mark.parametrize("device_type", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_constants_made_in_inference_mode_can_be_trained_with(device_type):
    (features, rois), inputs = roi_inputs(device_type), attention_inputs(device_type)
    with torch.inference_mode():
        shapes, frozen_rois = torch.tensor(LEVELS, device=device_type), rois.clone()
    assert_close(with_gradients(lambda *x: attend(*x, shapes), inputs), expected_from(attend, inputs))
    assert_close(
        with_gradients(lambda x: pool(x, frozen_rois), [features]), expected_from(pool, [features, rois])[:2]
    )


def test_the_shortcut_steps_aside_for_a_registered_autocast_rule():
    execute_python("""
        import torch, rtkernels.torch
        samples = torch.rand(1, 3, 1, 1, 2, 2), torch.rand(1, 3, 1, 1, 2)
        inputs = torch.randn(1, 4, 1, 8).bfloat16(), [(2, 2)], *samples
        with torch.autocast("cpu"):
            assert {rtkernels.ms_deform_attn(*inputs).dtype for _ in range(3)} == {torch.bfloat16}
            torch.library.register_autocast("rtkernels::ms_deform_attn", "cpu", torch.float32)
            assert rtkernels.ms_deform_attn(*inputs).dtype == torch.float32
    """)


def test_rocm_tensors_get_the_reference(monkeypatch):
    monkeypatch.setattr(torch.version, "hip", "7.0")
    with FakeTensorMode():
        boxes = torch.empty(3, 5, device="cuda")
    monkeypatch.setitem(REFERENCES, "box_iou_rotated", lambda *_: "the reference")
    assert rtkernels.box_iou_rotated(boxes, boxes) == "the reference"
    monkeypatch.setattr(torch.version, "hip", None)
    assert rtkernels.box_iou_rotated(boxes, boxes).shape == (3, 3)


@pytest.mark.gpu
def test_cpu_level_sizes_are_not_frozen_in_a_cuda_graph():
    compiled, inputs = torch.compile(attend, mode="reduce-overhead", fullgraph=True), attention_inputs("cuda")
    for levels in [LEVELS] * 3 + [[(9, 7), (3, 4)]] * 2:
        assert_close([compiled(*inputs, torch.tensor(levels))], [attend(*inputs, levels)])


def test_compiling_with_an_old_torch_says_what_it_needs(monkeypatch):
    monkeypatch.setattr("rtkernels.torch.registration.CAN_COMPILE", False)
    with pytest.raises(RuntimeError, match=r"needs torch 2\.10"):
        torch.compile(lambda *x: pool(*x, (5, 1)), fullgraph=True, backend="eager")(*roi_inputs())
    assert pool(*[x.to("meta") for x in roi_inputs()]).shape == (6, 8, 3, 2)
