import copy
import io
import pickle
import types
from pathlib import Path

import pytest
import tiny_transformers
import torch
import transformers
from model_checks import assert_same_gradients, operator_calls
from tiny_transformers import FAMILIES, FORMS, attention_layer, outputs

from rtkernels.compat import patch


def outputs_and_gradients(model, family):
    results = outputs(model, family)
    generator = torch.Generator().manual_seed(2)
    sum(
        (result.tanh() * torch.randn(result.shape, generator=generator)).mean() for result in results
    ).backward()
    return results, {name: p.grad for name, p in model.named_parameters() if p.grad is not None}


def kernel_calls(model, family):
    with operator_calls() as calls, torch.no_grad():
        outputs(model, family)
    return calls["rtkernels::ms_deform_attn"]


def test_every_family_in_transformers_is_tested():
    files = Path(transformers.__file__).parent.glob("models/*/modeling_*.py")
    found = {file.parent.name for file in files if b"sampling_locations" in file.read_bytes()}
    assert found == {family.split("-")[0] for family in FAMILIES}


@pytest.mark.parametrize("family", FAMILIES)
def test_outputs_gradients_and_state_are_unchanged(family):
    model = tiny_transformers.build(family)
    original = copy.deepcopy(model)
    expected_outputs, expected_gradients = outputs_and_gradients(original, family)

    handle = patch(model)
    layers = FAMILIES[family][2]
    assert len(handle.replaced) == layers
    actual_outputs, actual_gradients = outputs_and_gradients(model, family)
    assert kernel_calls(model, family) == layers

    torch.testing.assert_close(actual_outputs, expected_outputs, rtol=1e-4, atol=1e-4)
    torch.testing.assert_close(model.state_dict(), original.state_dict(), rtol=0, atol=0)
    assert_same_gradients(actual_gradients, expected_gradients)
    sampled = [gradient for name, gradient in actual_gradients.items() if "attention_weights.weight" in name]
    assert len(sampled) == layers and all(gradient.any() for gradient in sampled)


@pytest.mark.parametrize("family", FORMS)
def test_only_that_model_changes_and_undo_restores_it(family):
    model, other = tiny_transformers.build(family), tiny_transformers.build(family)
    classes = [type(layer) for layer in model.modules()]
    with patch(model) as handle:
        assert handle
        assert all(name in repr(handle) and model.get_submodule(name) for name in handle.replaced)
        assert kernel_calls(other, family) == 0
        with pytest.warns(UserWarning, match="already runs on rtkernels"):
            patch(model).undo()
        assert kernel_calls(model, family) == FAMILIES[family][2]
    assert kernel_calls(model, family) == 0
    assert [type(layer) for layer in model.modules()] == classes
    assert not handle
    handle.undo()


@pytest.mark.parametrize("family", FORMS)
def test_a_patched_model_copies_and_saves(family, tmp_path):
    model = tiny_transformers.build(family)
    handle = patch(model)
    stored = io.BytesIO()
    torch.save(model, stored)
    stored.seek(0)
    copies = [copy.deepcopy(model), torch.load(stored, weights_only=False)]
    model.save_pretrained(tmp_path)
    expected = outputs(model, family)

    handle.undo()
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.zero_()
    for clone in copies:
        assert kernel_calls(clone, family) == FAMILIES[family][2]
        torch.testing.assert_close(outputs(clone, family), expected, rtol=0, atol=0)
    reloaded = type(model).from_pretrained(tmp_path)
    assert kernel_calls(reloaded, family) == 0
    torch.testing.assert_close(outputs(reloaded, family), expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("family", FORMS)
def test_compiled_code_follows_patch_and_undo(family):
    layer, args, kwargs = attention_layer(family)
    expected = layer(*args, **kwargs)
    torch.compiler.reset()
    compiled = torch.compile(layer, backend="aot_eager", fullgraph=True)
    with patch(layer), operator_calls() as calls:
        torch.testing.assert_close(compiled(*args, **kwargs), expected)
    assert calls["rtkernels::ms_deform_attn"] > 0
    with operator_calls() as calls:
        torch.testing.assert_close(compiled(*args, **kwargs), expected)
    assert calls["rtkernels::ms_deform_attn"] == 0


def test_a_whole_patched_model_compiles():
    family = "deformable_detr"
    model = tiny_transformers.build(family)
    expected = outputs(model, family)
    patch(model)
    compiled = torch.compile(model, backend="eager")
    torch.testing.assert_close(outputs(compiled, family), expected, rtol=1e-4, atol=1e-4)
    with operator_calls() as calls:
        outputs(compiled, family)
    assert calls["rtkernels::ms_deform_attn"] == FAMILIES[family][2]


def test_a_subclass_keeps_its_own_forward():
    layer, args, kwargs = attention_layer("mask2former")

    class Doubled(type(layer)):
        def forward(self, *args, **kwargs):
            return 2 * super().forward(*args, **kwargs)[0]

    layer.__class__ = Doubled
    expected = layer(*args, **kwargs)
    with patch(layer), operator_calls() as calls:
        torch.testing.assert_close(layer(*args, **kwargs), expected)
    assert calls["rtkernels::ms_deform_attn"] == 1


@pytest.mark.parametrize("family", ["deformable_detr", "mask2former"])
def test_a_forward_wrapped_as_accelerate_does_is_reached(family):
    model = tiny_transformers.build(family)
    for layer in model.modules():
        layer._old_forward = layer.forward
        layer.forward = lambda *args, _layer=layer, **kwargs: _layer._old_forward(*args, **kwargs)
    with patch(model):
        assert kernel_calls(model, family) == FAMILIES[family][2]
    assert kernel_calls(model, family) == 0


@pytest.mark.parametrize("family", FORMS)
@pytest.mark.parametrize("name", ["forward", "_old_forward"])
@pytest.mark.parametrize("bound_first", [True, False])
def test_a_forward_bound_on_the_instance_pickles_and_is_undone(family, name, bound_first):
    """accelerate leaves `forward` so when it removes a hook."""

    def bind():
        for module in layer.modules():
            setattr(module, name, module.forward)

    def kernel_calls_of(candidate):
        for module in candidate.modules():
            assert getattr(module, name).__self__ is module
            module.forward = getattr(module, name)
        with operator_calls() as calls:
            torch.testing.assert_close(candidate(*args, **kwargs), expected)
        return calls["rtkernels::ms_deform_attn"]

    layer, args, kwargs = attention_layer(family)
    expected = layer(*args, **kwargs)
    if bound_first:
        bind()
    with patch(layer):
        bind()
        assert kernel_calls_of(pickle.loads(pickle.dumps(layer))) == 1
    assert kernel_calls_of(layer) == 0


def test_a_bound_forward_loads_under_the_name_that_the_first_release_pickled(monkeypatch):
    layer, args, kwargs = attention_layer("deformable_detr")
    expected = layer(*args, **kwargs)
    patch(layer)
    layer.attn.forward = layer.attn.forward
    monkeypatch.setattr(layer.attn.forward.__func__, "__name__", "_forward")
    torch.testing.assert_close(pickle.loads(pickle.dumps(layer))(*args, **kwargs), expected)


def test_a_hub_kernel_is_set_aside_until_undo():
    layer, args, kwargs = attention_layer("deformable_detr")
    expected = layer(*args, **kwargs)
    layer.attn.forward = hub_kernel = types.MethodType(lambda *_: pytest.fail("not patched"), layer.attn)
    with patch(layer):
        torch.testing.assert_close(layer(*args, **kwargs), expected)
    assert layer.attn.forward is hub_kernel


def test_an_optimiser_leaves_the_offsets_of_discrete_sampling_alone():
    layer, args, kwargs = attention_layer("rt_detr_v2-discrete")
    before = copy.deepcopy(layer.state_dict())
    patch(layer)
    layer(*args, **kwargs)[0].sum().backward()
    torch.optim.AdamW(layer.parameters()).step()
    moved = {name.partition(".")[0] for name, x in layer.state_dict().items() if not x.equal(before[name])}
    assert moved == {"attention_weights", "value_proj", "output_proj"}


def test_attentions_are_still_recorded():
    model = tiny_transformers.build("rt_detr_v2")
    batch = tiny_transformers.inputs("rt_detr_v2")
    expected = copy.deepcopy(model)(**batch, output_attentions=True).cross_attentions
    patch(model)
    assert len(expected) == 2
    torch.testing.assert_close(model(**batch, output_attentions=True).cross_attentions, expected)


@pytest.mark.parametrize("family", FORMS)
def test_autocast(family):
    layer, args, kwargs = attention_layer(family)
    expected = layer(*args, **kwargs)[0]
    with patch(layer), torch.autocast("cpu", torch.bfloat16):
        actual = layer(*args, **kwargs)[0]
    assert (actual - expected).norm() < 0.03 * expected.norm()


def test_nothing_to_replace_is_said():
    class MultiScaleDeformableAttention(torch.nn.Module):
        def forward(self, value):
            return value

    with pytest.warns(UserWarning, match="nothing to replace in Sequential"):
        handle = patch(torch.nn.Sequential(MultiScaleDeformableAttention()))
    assert not handle and handle.replaced == () and repr(handle) == "Patch(nothing replaced)"


def test_anything_but_a_module_is_refused():
    with pytest.raises(TypeError, match=r"torch.nn.Module.*got dict"):
        patch({})
