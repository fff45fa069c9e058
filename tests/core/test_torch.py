"""The registered operators and modules under torch's own machinery."""

import copy
import importlib.util
import io
import math
import sys
import types
from pathlib import Path
from unittest import mock

import pytest
import torch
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
from rtkernels._untraced import untraced
from rtkernels.torch.shortcut import untracked_layout

operators = torch.ops.rtkernels
SIZES = [side for level in LEVELS for side in level]
POOLING = 3, 2, [1.0], 0, True, False, 56.0
hardware = pytest.mark.parametrize(
    "backend", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)], indirect=True
)


def mmcv_attention_module():
    """The class from mmcv-lite, without the rest of `mmcv.ops`, which needs the extension."""
    import mmcv

    with (
        mock.patch("mmcv.utils.ext_loader.load_ext"),
        mock.patch("mmengine.registry.MODELS.register_module", lambda: lambda c: c),
    ):
        path = Path(mmcv.__file__).parent / "ops" / "multi_scale_deform_attn.py"
        spec = importlib.util.spec_from_file_location("mmcv.ops.multi_scale_deform_attn", path)
        module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
    return module.MultiScaleDeformableAttention


def leaves(tensors):
    return [x.requires_grad_() for x in tensors]


@hardware
@pytest.mark.parametrize("case", ["plain", "shapes tensor", "fused", "roi", "roi channels-last"])
def test_opcheck(device, case):
    value, *samples = leaves(attention_inputs(device))
    features, rois = leaves(roi_inputs(device, channels_last="last" in case))
    operator, arguments = {
        "plain": (operators.ms_deform_attn, (value, None, SIZES, *samples, [], "bilinear")),
        "shapes tensor": (
            operators.ms_deform_attn,
            (value, torch.tensor(LEVELS, device=device), [], *samples, [], "bilinear"),
        ),
        "fused": (operators.ms_deform_attn_fused, (value, None, SIZES, *leaves(fused_inputs(device)[1:]))),
    }.get(case, (operators.roi_align_rotated, ([features], rois, *POOLING, True)))
    assert set(torch.library.opcheck(operator.default, (*arguments, "auto")).values()) == {"SUCCESS"}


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
    assert untracked_layout(value, *samples)  # a second time, so that a guard now answers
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


def test_attention_module_starts_as_mmcvs():
    module = rtkernels.MultiScaleDeformableAttention(64, 8, 2, 3, value_proj_ratio=0.5)
    assert {name: tuple(x.shape) for name, x in module.state_dict().items()} == {
        "sampling_offsets.weight": (96, 64),
        "sampling_offsets.bias": (96,),
        "attention_weights.weight": (48, 64),
        "attention_weights.bias": (48,),
        "value_proj.weight": (32, 64),
        "value_proj.bias": (32,),
        "output_proj.weight": (64, 32),
        "output_proj.bias": (64,),
    }
    compass = torch.tensor([(1.0, 0), (1, 1), (0, 1), (-1, 1), (-1, 0), (-1, -1), (0, -1), (1, -1)])
    rings = torch.stack([compass, 2 * compass, 3 * compass], 1)
    torch.testing.assert_close(module.sampling_offsets.bias.view(8, 2, 3, 2), torch.stack([rings, rings], 1))
    for name, parameter in module.named_parameters():
        if name.endswith("proj.weight"):
            assert 0.95 < parameter.abs().max() / math.sqrt(6 / 96) <= 1
        elif name != "sampling_offsets.bias":
            assert not parameter.any()


@pytest.mark.parametrize(("batch_first", "reference"), [(False, 2), (True, 4)])
def test_attention_module_is_mmcvs(batch_first, reference):
    """Against the real class. It samples with `grid_sample` on the CPU, so it needs no extension."""
    theirs = mmcv_attention_module()(64, 2, 2, 4, batch_first=batch_first).eval()
    for parameter in theirs.parameters():
        parameter.data += torch.randn_like(parameter) * 0.1
    ours = rtkernels.MultiScaleDeformableAttention(64, 2, 2, 4, batch_first=batch_first).eval()
    ours.load_state_dict(theirs.state_dict())
    query, value, position = (torch.randn((2, n, 64) if batch_first else (n, 2, 64)) for n in (5, 75, 5))
    options = {
        "key_padding_mask": torch.rand(2, 75) < 0.2,
        "spatial_shapes": torch.tensor(LEVELS),
        "query_pos": position,
    }
    inputs = [query, value, torch.rand(2, 5, 2, reference)]
    results = [
        with_gradients(lambda q, v, r, m=m: m(q, None, v, reference_points=r, **options), inputs)
        for m in (ours, theirs)
    ]
    assert_close(*results)


def test_modules_train_under_autocast_and_survive_saving():
    attention = rtkernels.MultiScaleDeformableAttention(64, 2, 2, dropout=0, batch_first=True)
    with torch.autocast("cpu", torch.bfloat16):
        attention(
            torch.randn(2, 75, 64), reference_points=torch.rand(1, 75, 1, 2), spatial_shapes=LEVELS
        ).square().sum().backward()
    assert all(p.grad.isfinite().all() and p.grad.any() for p in attention.parameters())

    features, rois = roi_inputs()
    single = rtkernels.RoIAlignRotated(out_size=(3, 2), spatial_scale=0.5, sample_num=2, clockwise=True)
    multiple = rtkernels.MultiLevelRoIAlignRotated((3, 2), [0.5], 2, clockwise=True)
    file = io.BytesIO()
    torch.save([single, copy.deepcopy(multiple)], file)
    file.seek(0)
    single, multiple = torch.load(file, weights_only=False)
    assert_identical(
        [single(features, rois), multiple([features], rois)],
        [pool(features, rois, (3, 2), 0.5, 2, clockwise=True)] * 2,
    )
    assert "sampling_ratio=2" in repr(single) and not single.state_dict()
