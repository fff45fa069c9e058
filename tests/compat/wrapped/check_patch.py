import copy
import io
import pickle

import pytest
import torch
from model_checks import assert_same_gradients, operator_calls
from rfdetr.models.ops.modules import MSDeformAttn
from tiny_wrappers import LAYERS, PACKAGES, PIXELS, build, network_of, on_rtkernels, predict
from torch.utils._pytree import tree_leaves

from rtkernels.compat import patch

pytestmark = pytest.mark.filterwarnings("error:rtkernels")
each_package = pytest.mark.parametrize("package", PACKAGES)


def outputs_and_gradients(network):
    results = [x for x in tree_leaves(network(PIXELS)) if torch.is_tensor(x) and x.requires_grad]
    network.zero_grad()
    sum(result.sin().sum() for result in results).backward()
    return results, {name: p.grad for name, p in network.named_parameters() if p.grad is not None}


@each_package
def test_results_and_gradients_are_the_packages_own(package):
    wrapper = build(package)
    expected, expected_gradients = outputs_and_gradients(network_of(wrapper))
    assert len(patch(wrapper).replaced) == LAYERS
    with operator_calls() as calls:
        found, gradients = outputs_and_gradients(network_of(wrapper))
    assert calls["rtkernels::ms_deform_attn"] == LAYERS and not calls["aten::grid_sampler"]
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)
    assert_same_gradients(gradients, expected_gradients)
    assert any(x.any() for name, x in gradients.items() if "sampling_offsets" in name)


@each_package
@pytest.mark.parametrize("predicted_first", [False, True])
def test_patch_and_undo_reach_what_predicts_and_no_other_model(package, predicted_first):
    wrapper, other = build(package), build(package)
    kind, expected = type(wrapper), predict(wrapper if predicted_first else other)
    with patch(wrapper):
        assert on_rtkernels(wrapper) and not on_rtkernels(other)
        torch.testing.assert_close(predict(wrapper), expected, rtol=1e-4, atol=1e-4)
        with pytest.warns(UserWarning, match="already runs on rtkernels"):
            patch(wrapper).undo()
        assert on_rtkernels(wrapper)
    assert not on_rtkernels(wrapper) and type(wrapper) is kind


@each_package
def test_copies_and_pickles_stay_patched(package):
    wrapper, file = build(package), io.BytesIO()
    with patch(wrapper):
        twin, patched = copy.deepcopy(wrapper), type(wrapper)
        torch.save(wrapper, file)
    for other in (twin, torch.load(io.BytesIO(file.getvalue()), weights_only=False)):
        assert on_rtkernels(other) and type(other) is patched
        torch.testing.assert_close(predict(other), predict(wrapper), rtol=1e-4, atol=1e-4)


def test_rfdetr_traces_a_patched_network_for_inference_and_a_late_patch_is_reported():
    wrapper = build("rfdetr")
    expected, traced_first = predict(wrapper), wrapper.inference()
    with pytest.warns(UserWarning, match="inference_model, which is traced: patch first"):
        patch(traced_first)
    patch(wrapper)
    traced = wrapper.inference()
    assert "rtkernels::ms_deform_attn" in str(traced._native_model.model.inference_model.inlined_graph)
    torch.testing.assert_close(predict(traced), expected, rtol=1e-4, atol=1e-4)


def test_rfdetrs_untraced_predictor_can_be_patched():
    predictor = build("rfdetr").inference(compile=False)
    with patch(predictor):
        assert on_rtkernels(predictor)
    assert not on_rtkernels(predictor)


def rfdetr_layer():
    shapes = [(4, 5), (2, 3)]
    inputs = torch.randn(2, 3, 32), torch.rand(2, 3, 2, 4), torch.randn(2, 26, 32), torch.tensor(shapes)
    return MSDeformAttn(32, 2, 2, 4), (*inputs, None, None, shapes)


def test_a_sampler_that_the_user_gave_rfdetr_is_used_and_reported():
    layer, inputs = rfdetr_layer()
    layer.grid_sample = lambda *args, **kwargs: 2 * MSDeformAttn.grid_sample(*args, **kwargs)
    expected = layer(*inputs)
    patch(layer)
    with pytest.warns(UserWarning, match="with this value of grid_sample"):
        assert torch.equal(layer(*inputs), expected)


def test_a_patched_rfdetr_layer_compiles_whole():
    layer, inputs = rfdetr_layer()
    expected = layer(*inputs)
    patch(layer)
    compiled = torch.compile(pickle.loads(pickle.dumps(layer)), backend="eager", fullgraph=True)
    with operator_calls() as calls:
        torch.testing.assert_close(compiled(*inputs), expected)
    assert calls["rtkernels::ms_deform_attn"] > 0
